"""From what the user named to a checkpoint, whichever layout it has."""

from dataclasses import replace
from pathlib import Path

from nibblelm.errors import NibbleError
from nibblelm.models import download, huggingface, llama2c
from nibblelm.models.checkpoint import Checkpoint
from nibblelm.models.config import read_config
from nibblelm.models.source import HUB_ALIASES, STORIES, STORIES_REPOSITORY, ModelSource, find_alias
from nibblelm.models.text import read_huggingface_text, read_llama2c_text


def open_checkpoint(source: ModelSource) -> Checkpoint:
    """Find the model, downloading what is needed, and check its tensors' names and shapes."""
    for path in (source.checkpoint_path, source.tokenizer_path, source.params_path):
        if path is not None and not path.exists():
            raise NibbleError(f"{path} does not exist.")
    return _open(source).checked()


def _open(source: ModelSource) -> Checkpoint:
    if source.checkpoint_path is not None:
        return _open_path(source.checkpoint_path, source)
    if not source.model:
        raise NibbleError("Name a model, or give --checkpoint-path.")
    alias = find_alias(source.model)
    if Path(source.model).exists():
        return _open_path(Path(source.model), source)
    if alias in STORIES:
        tokenizer = source.tokenizer_path or download.download_stories_tokenizer(source)
        path = download.Repository(STORIES_REPOSITORY, source).require(f"{alias}.pt")
        return _open_llama2c(path, replace(source, tokenizer_path=tokenizer))
    repo_id = HUB_ALIASES[alias] if alias else source.model
    if "/" not in repo_id:
        raise download.unknown_model(repo_id)
    return _open_huggingface(download.Repository(repo_id, source), source)


def _open_path(path: Path, source: ModelSource) -> Checkpoint:
    if path.is_dir():
        return _open_huggingface(download.Folder(path), source)
    if path.suffix.lower() == ".safetensors":
        raise NibbleError(f"{path} is only a part of a model. Give the folder that holds it.")
    return _open_llama2c(path, source)


def _open_huggingface(files: download.ModelFiles, source: ModelSource) -> Checkpoint:
    if source.params_path is not None:
        raise NibbleError(f"{files.name} is described by its config.json. Drop --params-path.")
    # The small files come first, so that a model is refused before its weights are downloaded.
    config = read_config(files.require("config.json"))
    spec = config.spec()
    text, tokenizer = read_huggingface_text(files, source.tokenizer_path, spec.vocab_size)
    tensors = huggingface.open_tensors(files)
    return Checkpoint(files.name, spec, text, tokenizer, huggingface.layout(config), tensors)


def _open_llama2c(path: Path, source: ModelSource) -> Checkpoint:
    spec, tensors = llama2c.open_tensors(path, source.params_path)
    tokenizer_path = source.tokenizer_path or path.with_name("tokenizer.model")
    if not tokenizer_path.exists():
        raise NibbleError(f"There is no tokenizer.model beside {path}. Give --tokenizer-path.")
    text, tokenizer = read_llama2c_text(tokenizer_path, spec.vocab_size)
    return Checkpoint(path.stem, spec, text, tokenizer, llama2c.LAYOUT, tensors)
