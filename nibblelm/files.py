"""Reading users' text files, and writing so that a reader never sees a part of a file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from nibblelm.errors import NibbleError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise NibbleError(f"{path} is not UTF-8 text (at byte {error.start:,}).") from None


def read_json_lines(path: Path, row_type: Any) -> Iterator[Any]:
    """The rows of a JSON Lines file, each checked against `row_type`."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                yield msgspec.json.decode(line, type=row_type)
            except msgspec.DecodeError as error:
                raise NibbleError(f"{path}, line {number}: {error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty draft beside `path`, which takes that name if the block succeeds."""
    if path.exists() and not path.is_file():  # renaming would destroy a device such as /dev/null
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
