"""The files on this machine that a model stands for, found without torch or the network."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nibblelm.checkpoints.gguf.parts import find_gguf
from nibblelm.checkpoints.source import HUGGINGFACE_FILES, ModelSource, find_pickles, weight_files
from nibblelm.errors import NibbleError
from nibblelm.store.names import OnHub, is_artifact, locate_model


def local_files(source: ModelSource) -> list[Path]:
    """Those that exist. What is wrong with the source is left for opening it to say."""
    given = filter(None, (source.tokenizer_path, source.params_path, source.lora))
    files: list[Path] = []
    with suppress(NibbleError, OSError):
        files += [file for path in given for file in read_with(path) if file.is_file()]
    with suppress(NibbleError, OSError):
        origin = locate_model(source)
        if isinstance(origin, OnHub):
            files += _downloaded(origin, source.model_directory)
        elif source.checkpoint_path or (source.model and not is_artifact(source.model)):
            files += checkpoint_files(origin)
    return files


def checkpoint_files(checkpoint: Path) -> list[Path]:
    """Only what export reads: logs and saved chats may lie in the same folder."""
    if parts := find_gguf(checkpoint):
        return [part for part in parts if part.is_file()]
    if pickles := find_pickles(checkpoint):
        return pickles + _present(pickles[0].parent, "params.json", *HUGGINGFACE_FILES)
    shards = (path.name for path in weight_files(checkpoint))
    return _present(checkpoint, *HUGGINGFACE_FILES) + _present(checkpoint, *shards)


def read_with(given: Path) -> list[Path]:
    """An adapter's folder stands for its files, and a tokenizer.json brings those beside it."""
    if given.is_dir():
        return _present(given, "adapter_model.safetensors", *HUGGINGFACE_FILES)
    beside = _present(given.parent, *HUGGINGFACE_FILES) if given.name == "tokenizer.json" else []
    return [given, *beside]


def _downloaded(origin: OnHub, cache: Path | None) -> Iterator[Path]:
    from nibblelm.checkpoints.hub_cache import CachedRepository  # the Hub's client is slow to load

    names = origin.filenames
    for snapshot in CachedRepository(origin.repo_id, cache).snapshots.iterdir():
        yield from _present(snapshot, *names) if names else checkpoint_files(snapshot)


def _present(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]
