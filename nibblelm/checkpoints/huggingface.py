"""Weights as transformers saves them: one safetensors file, or shards with an index."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nibblelm.checkpoints.checkpoint import Shape, StoredTensors
from nibblelm.checkpoints.download import ModelFiles
from nibblelm.checkpoints.foreign_formats import unreadable
from nibblelm.errors import NibbleError
from nibblelm.files import read_json


class _Index(msgspec.Struct, frozen=True):
    weight_map: dict[str, str]


def open_tensors(files: ModelFiles) -> StoredTensors:
    return open_safetensors(_shards(files))


def open_safetensors(paths: list[Path]) -> StoredTensors:
    shapes: dict[str, Shape] = {}
    homes: dict[str, Path] = {}
    for path in paths:
        with _open(path) as shard:
            for name in shard.offset_keys():
                if not name.endswith("rotary_emb.inv_freq"):  # old versions saved this constant
                    shapes[name] = tuple(shard.get_slice(name).get_shape())
                    homes[name] = path

    def read(name: str) -> Tensor:
        with _open(homes[name]) as shard:
            tensor: Tensor = shard.get_tensor(name)
        return tensor

    return StoredTensors(shapes, read)


def _shards(files: ModelFiles) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    index = files.find("model.safetensors.index.json")
    if index is None:
        raise NibbleError(
            f"{files.missing('model.safetensors or model.safetensors.index.json')} If its weights "
            "are pytorch_model.bin, load and save it with transformers, and name that folder."
        )
    names = set(read_json(index, _Index).weight_map.values())
    return [files.require(name) for name in sorted(names)]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    path.open("rb").close()  # safetensors reports a file that it may not read as absent
    try:
        # Read, not mapped: mapped pages would count as our memory long after their layer is done.
        with safe_open(path, framework="pt", backend="pread") as shard:
            yield shard
    except (SafetensorError, RuntimeError, OSError) as error:
        raise unreadable(path, error, "a safetensors file") from None
