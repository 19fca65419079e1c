"""Which files make up a GGUF model, judged without reading more than their first bytes."""

import re
from pathlib import Path

from nibblelm.checkpoints.source import GGUF_MAGIC, weight_files
from nibblelm.errors import NibbleError

GGUF_SUFFIX = ".gguf"

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def has_gguf_name(name: str) -> bool:
    return name.lower().endswith(GGUF_SUFFIX)


def part_names(name: str) -> list[str]:
    """The names of all parts of a split model, given any of them. Another name stands alone."""
    part = _PART.fullmatch(name)
    if part is None or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{GGUF_SUFFIX}" for number in numbers]


def model_name(path: Path) -> str:
    return part["stem"] if (part := _PART.fullmatch(path.name)) else path.stem


def find_gguf(path: Path) -> list[Path]:
    """The parts of the model that a file or a folder stands for, whether or not they all exist."""
    if path.is_dir():
        return _only_model_in(path)
    if not is_gguf(path):
        return []
    return [path.with_name(name) for name in part_names(path.name)]


def is_gguf(path: Path) -> bool:
    if has_gguf_name(path.name):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def _only_model_in(folder: Path) -> list[Path]:
    """A checkpoint of another kind comes first, since GGUF files are often made beside one."""
    if weight_files(folder) or any(folder.glob("*.pth")):
        return []
    names = (path.name for path in folder.iterdir() if has_gguf_name(path.name))
    models = sorted({part_names(name)[0] for name in names if not _is_companion(name)})
    if len(models) > 1:
        raise NibbleError(f"{folder} holds several GGUF models: {', '.join(models)}. Name one.")
    return [folder / part for model in models for part in part_names(model)]


def _is_companion(name: str) -> bool:
    """A vision projector, an importance matrix or a hidden file, by the names that they get."""
    return re.search(r"^\.|mmproj|^imatrix", name, re.IGNORECASE) is not None
