"""The input of a batch: a file with a row on each line, never held in memory."""

import hashlib
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Literal

from nibblelm.errors import NibbleError

Format = Literal["jsonl", "text"]


@dataclass(frozen=True)
class Line:
    row: int  # from 0; blank lines are not rows
    number: int  # from 1, as an editor counts
    text: str


@dataclass(frozen=True)
class Source:
    path: Path
    format: Format
    rows: int
    sha256: str


@contextmanager
def open_source(path: Path, format: Format | None = None) -> Iterator[Source]:
    """Survey a file, or with "-" standard input. Its name or first row tells the format."""
    with _rereadable(path) as file:
        rows = sum(1 for _ in read_lines(file))
        first = next((line.text for line in read_lines(file)), "")
        if "\0" in first:  # UTF-16, whose later lines would pass for UTF-8
            raise NibbleError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        if format is None:
            named = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
            format = "jsonl" if named or re.match(r'\s*\{\s*"', first) else "text"
        with file.open("rb") as content:
            sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        yield Source(file, format, rows, sha256)


def read_lines(path: Path) -> Iterator[Line]:
    # A byte that is not UTF-8 is kept, so that it fails its own row and no other.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        filled = ((number, text) for number, text in enumerate(file, 1) if text.strip())
        for row, (number, text) in enumerate(filled):
            yield Line(row, number, text.removesuffix("\n"))


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """The file itself, or a copy of what comes through a pipe."""
    is_stdin = str(path) == "-"
    if path.is_file() and not is_stdin:
        yield path
        return
    with NamedTemporaryFile(prefix="nibblelm-") as copy:
        with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)
