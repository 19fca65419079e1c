"""Saying what a file is, when it is not a checkpoint that can be read."""

import errno
import os
import zipfile
from pathlib import Path

from nibblelm.checkpoints.source import GGUF_MAGIC, holds_weights
from nibblelm.errors import NibbleError

# What MLX, GPTQ, AWQ, bitsandbytes and others store beside their packed weights.
QUANTIZED_PARTS = (
    *(".scales", ".qweight", ".absmax", ".SCB"),
    *(".weight_packed", ".weight_scale", ".weight_scale_inv"),
)
REMEDY = "Name the float model that it was made from, by its Hugging Face id or folder."

_SYSTEM_FAILURES = (errno.ENOMEM, errno.EACCES, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENODEV)


def refuse_other_formats(path: Path) -> None:
    """Judged by the content, since any file may bear any name."""
    if path.is_dir():
        return
    if not path.is_file():
        raise NibbleError(f"{path} is neither a file nor a folder.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(GGUF_MAGIC):
        return
    if start[4:8] == b"ET12" or _is_pt2(path):
        raise exported_already(path)
    if start.startswith(b"version https://git-lfs"):
        raise NibbleError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if path.suffix.lower() in (".safetensors", ".json") or holds_weights(path.name):
        raise NibbleError(f"{path} is only a part of a model. Give the folder that holds it.")
    if path.suffix.lower() == ".onnx":
        raise NibbleError(f"{path} is an ONNX file, which nibblelm does not read. {REMEDY}")


def exported_already(name: Path | str) -> NibbleError:
    return NibbleError(f"{name} is an exported file, and this takes a checkpoint. {REMEDY}")


def already_quantized(evidence: str) -> NibbleError:
    return NibbleError(
        f"{evidence}, so the model is already quantized in a way that nibblelm cannot keep: export "
        "the float model that it was made from, or one that torchao has quantized to symmetric "
        "int4 or int8."
    )


def unreadable(path: Path, error: Exception, kind: str) -> NibbleError:
    """Why a library failed to read the file. They give the system's errors only as text."""
    if isinstance(error, UnicodeError):
        return NibbleError(f"{path} cannot be opened by a path that is not UTF-8. Rename it.")
    for reason in map(os.strerror, _SYSTEM_FAILURES):
        if reason in str(error):
            return NibbleError(f"Cannot read {path}: {reason}.")
    if "bad_alloc" in str(error):
        return NibbleError(f"Cannot read {path}: {os.strerror(errno.ENOMEM)}.")
    if "_use_new_zipfile_serialization" in str(error) and _is_old_pickle(path):
        return NibbleError(f"{path} has the format of PyTorch 1.5. Load it and save it again.")
    return NibbleError(f"{path} is truncated or is not {kind}. Download it again.")


def _is_pt2(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/archive_format") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def _is_old_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == b"\x80"
