"""The input of a batch: a file with a row on each line, never held in memory."""

import hashlib
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal

from nibblelm.errors import NibbleError
from nibblelm.files import JSON_SUFFIXES, not_utf8, work_folder

Format = Literal["jsonl", "text"]

MAX_LINE_CHARACTERS = 16_000_000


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
            raise not_utf8(path, line=1)
        if format is None:
            named = path.suffix.lower() in JSON_SUFFIXES
            format = "jsonl" if named or re.match(r'\s*\{\s*"', first) else "text"
        with file.open("rb") as content:
            sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        yield Source(file, format, rows, sha256)


def read_lines(path: Path) -> Iterator[Line]:
    # A byte that is not UTF-8 is kept, so that it fails its own row and no other.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), "")
        rows = count()
        for number, line in enumerate(lines, 1):
            if len(text := line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                raise NibbleError(
                    f"Line {number:,} of the input is over the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters. Put each row on a line of its own."
                )
            if text.strip():
                yield Line(next(rows), number, text)


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """The file itself, or a copy of what comes through a pipe."""
    is_stdin = str(path) == "-"
    if path.is_file() and not is_stdin:
        yield path
        return
    with work_folder() as folder:
        pipe = nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb")
        with pipe as rows, (folder / "rows").open("wb") as copy:
            shutil.copyfileobj(rows, copy)
        yield folder / "rows"
