"""Where a model comes from, as the user named it. Light enough for the command line to import."""

import re
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from nibblelm.errors import NibbleError

# Each model's aliases, the usual one first. Those from Llama 2 on are torchchat's.
HUB_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm2",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "smollm2-360m",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "smollm2-1.7b",
    "google/gemma-3-270m-it": "gemma3-270m",
    "google/gemma-3-1b-it": "gemma3 gemma3-1b",
    "google/gemma-3-4b-it": "gemma3-4b",
    "google/gemma-4-E2B-it": "gemma4 gemma4-e2b",
    "google/gemma-4-E4B-it": "gemma4-e4b",
    "LiquidAI/LFM2-350M": "lfm2 lfm2-350m",
    "LiquidAI/LFM2-700M": "lfm2-700m",
    "LiquidAI/LFM2-1.2B": "lfm2-1.2b",
    "LiquidAI/LFM2.5-1.2B-Instruct": "lfm2.5 lfm2.5-1.2b",
    "microsoft/Phi-3-mini-4k-instruct": "phi3 phi3-mini",
    "microsoft/Phi-3.5-mini-instruct": "phi3.5 phi3.5-mini",
    "microsoft/Phi-4-mini-instruct": "phi4-mini",
    "Qwen/Qwen3-0.6B": "qwen3 qwen3-0.6b",
    "Qwen/Qwen3-1.7B": "qwen3-1.7b",
    "Qwen/Qwen3-4B": "qwen3-4b",
    "Qwen/Qwen3.5-0.8B": "qwen3.5 qwen3.5-0.8b",
    "Qwen/Qwen3.5-2B": "qwen3.5-2b",
    "Qwen/Qwen3.5-4B": "qwen3.5-4b",
    "meta-llama/Llama-2-7b-hf": "llama2-base llama2-7b",
    "meta-llama/Llama-2-7b-chat-hf": "llama2 llama2-chat llama2-7b-chat",
    "meta-llama/Llama-2-13b-chat-hf": "llama2-13b-chat",
    "meta-llama/Llama-2-70b-chat-hf": "llama2-70b-chat",
    "meta-llama/Meta-Llama-3-8B": "llama3-base",
    "meta-llama/Meta-Llama-3-8B-Instruct": "llama3 llama3-chat llama3-instruct",
    "meta-llama/Meta-Llama-3-70B-Instruct": "llama3-70b",
    "meta-llama/Meta-Llama-3.1-8B": "llama3.1-base",
    "meta-llama/Meta-Llama-3.1-8B-Instruct": (
        "llama3.1 llama3.1-chat llama3.1-instruct llama3.1-tune llama3.1-chat-tune "
        "llama3.1-instruct-tune meta-llama/Meta-Llama-3.1-8B-Instruct-Tune"
    ),
    "meta-llama/Meta-Llama-3.1-70B-Instruct": (
        "llama3.1-70b llama3.1-70b-tune meta-llama/Meta-Llama-3.1-70B-Instruct-Tune"
    ),
    "meta-llama/Llama-3.2-1B": "llama3.2-1b-base meta-llama/Meta-Llama-3.2-1B",
    "meta-llama/Llama-3.2-1B-Instruct": (
        "llama3.2-1b llama3.2-1b-chat llama3.2-1b-instruct meta-llama/Meta-Llama-3.2-1B-Instruct"
    ),
    "meta-llama/Llama-3.2-3B": "llama3.2-3b-base meta-llama/Meta-Llama-3.2-3B",
    "meta-llama/Llama-3.2-3B-Instruct": (
        "llama3.2-3b llama3.2-3b-chat llama3.2-3b-instruct meta-llama/Meta-Llama-3.2-3B-Instruct"
    ),
    "meta-llama/Llama-Guard-3-1B": "llama3-1b-guard llama3.2-1b-guard",
    "meta-llama/CodeLlama-7b-Python-hf": "codellama codellama-7b",
    "meta-llama/CodeLlama-34b-Python-hf": "codellama-34b",
    "deepseek-ai/DeepSeek-R1-Distill-Llama-8B": "deepseek-r1:8b",
    "mistralai/Mistral-7B-v0.1": "mistral-7b-v01-base",
    "mistralai/Mistral-7B-Instruct-v0.1": "mistral-7b-v01-instruct",
    "mistralai/Mistral-7B-Instruct-v0.2": "mistral mistral-7b mistral-7b-instruct",
    "openlm-research/open_llama_7b": "open-llama open-llama-7b",
    "ibm-granite/granite-3b-code-instruct-128k": "granite-code granite-code-3b",
    "ibm-granite/granite-8b-code-instruct-128k": "granite-code-8b",
    "ibm-granite/granite-3.0-2b-instruct": "granite3 granite3-2b",
    "ibm-granite/granite-3.0-8b-instruct": "granite3-8b",
    "ibm-granite/granite-3.1-2b-instruct": "granite3.1 granite3.1-2b",
    "ibm-granite/granite-3.1-8b-instruct": "granite3.1-8b",
}
HUB_ALIASES = {alias: model for model, aliases in HUB_MODELS.items() for alias in aliases.split()}
REFUSED_ALIASES = {
    "llama3.2-11b llama3.2-11b-base llama-3.2-11b-vision llama-3.2-11b-vision-base llama-3.2-mm": (
        "reads images, and nibblelm runs only text models. For text, use llama3.1, the model that "
        "it is built on."
    ),
}
STORIES = ("stories15M", "stories42M", "stories110M")
STORIES_REPOSITORY = "karpathy/tinyllamas"
ALIASES = (*HUB_ALIASES, *STORIES)

# All that is read of a Hugging Face model, beside its weights. Cached exports are keyed on these.
HUGGINGFACE_FILES = (
    "README.md",
    "adapter_config.json",
    "adapter_model.bin",
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "modules.json",
    "pytorch_model.bin.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
GGUF_MAGIC = b"GGUF"
HUB_PREFIX = "hf:"
REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SHARD = re.compile(r"consolidated\.\d+\.pth")
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")


@dataclass(frozen=True)
class ModelSource:
    """A MODEL, and the flags that say where its files are."""

    model: str | None = None  # an alias, a Hugging Face id, a folder or a GGUF file
    _: KW_ONLY
    checkpoint_path: Path | None = None  # stands in for `model`, and wins over it
    tokenizer_path: Path | None = None
    params_path: Path | None = None
    hf_token: str | None = field(default=None, repr=False)
    model_directory: Path | None = None  # holds downloads, in place of the Hugging Face cache
    lora: Path | None = None  # the folder of a PEFT adapter to merge
    revision: str | None = None  # a branch, tag or commit of a model on the Hub

    def __post_init__(self) -> None:
        """Paths may be given as strings, and a folder as a Path."""
        for name, value in vars(self).items():
            if value is not None:
                kind = str if name in ("model", "hf_token", "revision") else Path
                object.__setattr__(self, name, kind(value))
        if self.revision is not None and not re.fullmatch(r"\w[\w./@+-]{0,199}", self.revision):
            raise NibbleError(f"--revision must be a branch, tag or commit, not {self.revision!r}.")

    def refuse_revision(self, path: Path) -> None:
        """For a model that turns out to be on this machine."""
        if self.revision is not None:
            raise NibbleError(
                f"--revision pins a model on Hugging Face, and {path} is on this machine. "
                "Leave it out."
            )


def find_alias(model: str) -> str | None:
    """The alias that `model` spells, in any letter case."""
    for aliases, reason in REFUSED_ALIASES.items():
        if model.lower() in aliases.split():
            raise NibbleError(f"{model} {reason}")
    return next((alias for alias in ALIASES if alias.lower() == model.lower()), None)


def split_hub_name(name: str) -> tuple[str, str]:
    """The repository and the file of hf:OWNER/REPO/FILE."""
    parts = name.removeprefix(HUB_PREFIX).split("/")
    repo_id, filename = "/".join(parts[:2]), "/".join(parts[2:])
    if not (filename and REPO_ID.fullmatch(repo_id)) or {"", ".", ".."} & set(parts):
        raise NibbleError(
            f"{name} is not of the form hf:OWNER/REPO/FILE. "
            "Name a model that is yet to be exported without `hf:`."
        )
    if not filename.isprintable():
        raise NibbleError(f"{name!r} has a character that no file's name on Hugging Face has.")
    return repo_id, filename


def holds_weights(filename: str) -> bool:
    """Whether transformers gives such a name to a file of weights."""
    return bool(_WEIGHTS.fullmatch(filename))


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if holds_weights(path.name))


def find_pickles(path: Path) -> list[Path]:
    """The PyTorch files that a path stands for, in order. A Hugging Face model has none."""
    if path.is_dir():
        if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
            return []
        return _shards_in(path) or list(path.glob("model.pth"))
    return _shards_in(path.parent) if _SHARD.fullmatch(path.name) else [path]


def _shards_in(folder: Path) -> list[Path]:
    shards = {int(p.name.split(".")[1]): p for p in folder.iterdir() if _SHARD.fullmatch(p.name)}
    if missing := set(range(len(shards))) - shards.keys():
        raise NibbleError(f"{folder} lacks consolidated.{min(missing):02}.pth. Download it again.")
    return [shards[number] for number in sorted(shards)]
