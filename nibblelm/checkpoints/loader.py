"""From what the user named to a checkpoint, whichever layout it has."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.nn import Module

from nibblelm.artifact.manifest import Source
from nibblelm.checkpoints import download, huggingface, meta
from nibblelm.checkpoints.checkpoint import Checkpoint, StoredTensors
from nibblelm.checkpoints.config import read_config
from nibblelm.checkpoints.foreign_formats import exported_already, refuse_other_formats
from nibblelm.checkpoints.gguf.parts import find_gguf, has_gguf_name, part_names
from nibblelm.checkpoints.live_model import LiveModel
from nibblelm.checkpoints.lora import Adapter, TunedFiles
from nibblelm.checkpoints.model_card import read_license
from nibblelm.checkpoints.params import Params, parse_params
from nibblelm.checkpoints.source import (
    HUB_ALIASES,
    HUB_PREFIX,
    STORIES,
    STORIES_REPOSITORY,
    ModelSource,
    find_alias,
    find_pickles,
    split_hub_name,
    weight_files,
)
from nibblelm.checkpoints.tensor_names import tower_notes, under_own_names
from nibblelm.checkpoints.text_files import read_huggingface_text, read_llama2c_text, read_meta_text
from nibblelm.errors import NibbleError
from nibblelm.extras import import_extra
from nibblelm.files import read_json
from nibblelm.models.families.llama import Config

TORCHCHAT_FAMILIES = ("llama", "mistral", "granite")


def open_checkpoint(source: ModelSource, *, newest: bool = False) -> Checkpoint:
    """Find the model, downloading what is needed, and check its tensors' names and shapes.

    With `newest`, it is an error if the Hub cannot say that the cached version is the newest.
    """
    for path in (source.checkpoint_path, source.tokenizer_path, source.params_path, source.lora):
        if path is not None and not path.exists():
            raise NibbleError(f"{path} does not exist.")
    for path in (source.tokenizer_path, source.params_path):
        if path is not None and path.is_dir():
            raise NibbleError(f"{path} is a folder. Name the tokenizer's or params' file itself.")
    if source.checkpoint_path is not None:
        return _open_path(source.checkpoint_path, source)
    if not source.model:
        raise NibbleError("Name a model, or give --checkpoint-path.")
    if source.model.startswith(HUB_PREFIX):
        return _open_hub_file(source.model, source, newest)
    if Path(source.model).exists():
        return _open_path(Path(source.model), source)
    if has_gguf_name(source.model):
        raise NibbleError(
            f"{source.model} does not exist. For a file on Hugging Face, name hf:OWNER/REPO/FILE."
        )
    alias = find_alias(source.model)
    if alias in STORIES:
        tokenizer = source.tokenizer_path or download.download_stories_tokenizer(source)
        with download.Repository(STORIES_REPOSITORY, source, newest) as files:
            path = files.require(f"{alias}.pt")
            stories = _open_pickles([path], replace(source, tokenizer_path=tokenizer))
            return _with_source(stories, files)
    repo_id = HUB_ALIASES[alias] if alias else source.model
    if "/" not in repo_id:
        raise download.unknown_model(repo_id)
    with download.Repository(repo_id, source, newest) as files:
        checkpoint = _open_huggingface(files, source)
        if newest:  # only --tokenizer-path may need it, and the Hub may be out of reach by then
            files.find("added_tokens.json")
        return _with_source(checkpoint, files)


def open_live_model(
    model: Module, tokenizer: object, folder: Path, source: ModelSource
) -> Checkpoint:
    """A model in memory. `folder` is made for its small files, and `source` has any flags."""
    files = LiveModel(model, tokenizer, folder)
    return files.annotate(_open_huggingface(files, source))


def _open_path(path: Path, source: ModelSource) -> Checkpoint:
    source.refuse_revision(path)
    refuse_other_formats(path)
    if parts := find_gguf(path):
        return _open_gguf(parts, source)
    files = download.Folder(path if path.is_dir() else path.parent)
    if shards := find_pickles(path):
        return _with_source(_open_pickles(shards, source), files)
    has_model = any(not file.name.startswith("adapter_") for file in weight_files(path))
    if not has_model and files.find("adapter_config.json"):
        raise NibbleError(f"{path} is an adapter. Name the model that it tunes, and give --lora.")
    return _with_source(_open_huggingface(files, source), files)


def _open_hub_file(name: str, source: ModelSource, newest: bool) -> Checkpoint:
    if not has_gguf_name(name):
        raise exported_already(name)
    repo_id, filename = split_hub_name(name)
    with download.Repository(repo_id, source, newest) as files:
        parts = [files.require(part) for part in part_names(filename)]
    checkpoint = _open_gguf(parts, source)
    return replace(checkpoint, source=replace(checkpoint.source, model=name, commit=files.commit))


def _open_gguf(parts: list[Path], source: ModelSource) -> Checkpoint:
    import_extra("reading a GGUF file", "export", "gguf")

    from nibblelm.checkpoints.gguf.reader import open_gguf

    return open_gguf(parts, source)


def _with_source(checkpoint: Checkpoint, files: download.ModelFiles) -> Checkpoint:
    source = Source(files.commit and checkpoint.name, files.commit, read_license(files))
    return replace(checkpoint, source=source).read_from(*files.found)


def _open_huggingface(files: download.ModelFiles, source: ModelSource) -> Checkpoint:
    if source.params_path is not None:
        raise NibbleError(f"{files.name} is described by its config.json. Drop --params-path.")
    # The small files come first, so that a model is refused before its weights are downloaded.
    config = read_config(files.require("config.json"))
    spec, layout, notes = config.spec(), config.layout(), config.notes
    adapter = _open_adapter(files, source.lora)
    if adapter and adapter.files is files:
        notes += (
            f"{files.name} holds an adapter beside its weights, and it is merged into them, as in "
            "transformers. If they have it already, remove adapter_config.json.",
        )
    text_files = TunedFiles(files, adapter.files) if adapter else files
    vocab_size = adapter.vocab_size(layout, spec.vocab_size) if adapter else spec.vocab_size
    text, tokenizer, remarks = read_huggingface_text(text_files, source.tokenizer_path, vocab_size)
    text = replace(text, reasoning_tags=config.REASONING_TAGS)
    stored = files.tensors() if isinstance(files, LiveModel) else huggingface.open_tensors(files)
    notes += remarks + tower_notes(files.name, stored)
    if "norm.weight" in stored.shapes and files.find("modules.json"):
        raise NibbleError(
            f"{files.name} has the modules.json of sentence-transformers, so it is an embedding "
            "model. nibblelm runs models that generate text."
        )
    tensors = under_own_names(stored, layout, spec.tied)
    checkpoint = Checkpoint(files.name, spec, text, tokenizer, layout, tensors, notes=notes)
    checkpoint = checkpoint.checked().read_from(*files.found, source.tokenizer_path)
    return adapter.merged_into(checkpoint).checked() if adapter else checkpoint


def _open_adapter(files: download.ModelFiles, lora: Path | None) -> Adapter | None:
    """The one that was given, or else the one that lies among the model's files."""
    if lora is None:
        return Adapter(files) if files.find_unless_offline("adapter_config.json") else None
    if not lora.is_dir():
        raise NibbleError(f"{lora} is a file. --lora takes the folder that PEFT saved.")
    return Adapter(download.Folder(lora))


def _open_pickles(shards: list[Path], source: ModelSource) -> Checkpoint:
    path, folder = shards[0], download.Folder(shards[0].parent)
    if source.lora is not None:
        raise NibbleError(
            f"A PEFT adapter fits a model as transformers saves it, and {path.name} is not one. "
            "Give the Hugging Face id or folder that it was trained on."
        )
    tensors, model_args = meta.open_tensors(shards)
    config, params = _describe(path, folder, tensors, model_args, source.params_path)
    spec = config.spec()
    attention = config.attention(0)
    heads = tensors.shapes["layers.0.attention.wo.weight"][1] // attention.head_dim
    if heads < attention.heads and path.name.startswith("consolidated"):
        raise NibbleError(
            f"{path.parent} holds {heads} of the model's {attention.heads} heads, in {len(shards)} "
            "shard(s). Put every consolidated.NN.pth in that folder."
        )

    is_llama2c = model_args is not None
    beside = ["tokenizer.model"] if is_llama2c else ["tokenizer.json", "tokenizer.model"]
    found = source.tokenizer_path or next(filter(None, map(folder.find, beside)), None)
    if found is None:
        raise NibbleError(f"There is no tokenizer.model beside {path}. Give --tokenizer-path.")
    text_files, notes = download.Folder(found.parent), config.notes
    if is_llama2c:
        text, tokenizer = read_llama2c_text(found, spec.vocab_size)
    elif found.suffix.lower() == ".json":
        text, tokenizer, remarks = read_huggingface_text(text_files, found, spec.vocab_size)
        notes += remarks
    else:
        text, tokenizer = read_meta_text(found, spec.vocab_size)
    text = text if params.tokenizer_prepend_bos else replace(text, bos_id=None)
    # The other layouts' files are all named alike.
    name = download.printable(path.stem) if is_llama2c else folder.name
    layout = meta.layout(config, params.interleaved)
    checkpoint = Checkpoint(name, spec, text, tokenizer, layout, tensors, notes=notes)
    return checkpoint.checked().read_from(
        *shards, *folder.found, source.params_path, found, *text_files.found
    )


def _describe(
    path: Path,
    folder: download.Folder,
    tensors: StoredTensors,
    model_args: dict[str, Any] | None,
    params_path: Path | None,
) -> tuple[Config, Params]:
    """A pickled model's config, and the params, which say some things that a config cannot."""
    if model_args is None and params_path is None:
        params_path = folder.find("params.json")
        if params_path is None:
            # torchchat's downloads have only a config.json. Another family was converted by
            # ExecuTorch, and only its params tell the order of q and k.
            config = read_config(found) if (found := folder.find("config.json")) else None
            if config and config.model_type in TORCHCHAT_FAMILIES:
                return config, Params(config.num_attention_heads)
            raise NibbleError(f"There is no params.json beside {path}. Give --params-path.")
    saved = {} if model_args is None else {"tie_word_embeddings": True, **model_args}
    given = read_json(params_path, dict[str, Any]) if params_path else {}
    where = str(params_path or f"model_args of {path}")
    params = parse_params(saved, given, where=where)
    return params.config(tensors.shapes, where), params
