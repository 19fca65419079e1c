"""Where a model comes from, as the user named it. Light enough for the command line to import."""

from dataclasses import dataclass, field
from pathlib import Path

HUB_ALIASES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
STORIES = ("stories15M", "stories42M", "stories110M")
STORIES_REPOSITORY = "karpathy/tinyllamas"
ALIASES = (*HUB_ALIASES, *STORIES)

# All that is read of a Hugging Face model, beside its weights. Cached exports are keyed on these.
HUGGINGFACE_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class ModelSource:
    model: str | None = None  # an alias, a Hugging Face id or a folder
    checkpoint_path: Path | None = None  # stands in for `model`, and wins over it
    tokenizer_path: Path | None = None
    params_path: Path | None = None
    hf_token: str | None = field(default=None, repr=False)
    model_directory: Path | None = None  # holds downloads, in place of the Hugging Face cache


def find_alias(model: str) -> str | None:
    """The alias that `model` spells, in any letter case."""
    return next((alias for alias in ALIASES if alias.lower() == model.lower()), None)
