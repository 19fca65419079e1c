"""The input of a batch: a file with a row on each line, never held in memory."""

import codecs
import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import BinaryIO

from nibblelm.batch.input_format import HEAD_ROWS, Format, guess_format, other_layout
from nibblelm.errors import NibbleError
from nibblelm.files import regular_status, work_folder

MAX_LINE_CHARACTERS = 16_000_000
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Line:
    row: int  # from 0; blank lines are not rows
    number: int  # from 1, as an editor counts
    text: str


@dataclass(frozen=True)
class Source:
    path: Path  # a private copy, which cannot change during the run
    format: Format
    rows: int
    sha256: str


@contextmanager
def open_source(path: Path, format: Format | None = None) -> Iterator[Source]:
    """Survey a file, or with "-" standard input. Its name or first rows tell the format."""
    is_stdin = str(path) == "-"
    name = "Standard input" if is_stdin else str(path)
    with work_folder() as folder:
        copy = folder / "rows"
        with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as file:
            sha256 = _copy_text(file, copy, name)
        rows = sum(1 for _ in read_lines(copy))
        if format != "text":
            head = [line.text for line in islice(read_lines(copy), HEAD_ROWS)]
            format = format or guess_format(path, head)
            if layout := other_layout(path, head, format):
                raise NibbleError(
                    f"{name} looks like {layout}. Convert it to JSON Lines, with one object such "
                    'as {"prompt": "..."} on each line. If its lines are prompts as they stand, '
                    "add --format text."
                )
        yield Source(copy, format, rows, sha256)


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


def _copy_text(file: BinaryIO, copy: Path, name: str) -> str:
    """Returns the checksum of what was copied."""
    version, digest, lines = _version(file), hashlib.sha256(), 1
    with copy.open("wb") as target:
        for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
            # Much of UTF-16 would pass for UTF-8, of other characters.
            marked = not target.tell() and chunk[:2] in (codecs.BOM_LE, codecs.BOM_BE)
            if marked or b"\0" in chunk:
                line = 1 if marked else lines + chunk.count(b"\n", 0, chunk.index(0))
                raise NibbleError(
                    f"{name} is not UTF-8 text, at line {line:,}. It is UTF-16, UTF-32 or a binary "
                    "file, such as an Excel workbook, Parquet or gzip. Save it as UTF-8 JSON Lines."
                )
            lines += chunk.count(b"\n")
            digest.update(chunk)
            target.write(chunk)
    if _version(file) != version:
        raise NibbleError(f"{name} changed while it was being read. Run again once it is complete.")
    return digest.hexdigest()


def _version(file: BinaryIO) -> tuple[int, int] | None:
    """What a write to a file changes. A pipe has no versions."""
    status = regular_status(file)
    return status and (status.st_size, status.st_mtime_ns)
