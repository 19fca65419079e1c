"""The input of a batch: a table, or a file with a row on each line. It is never held in memory."""

import codecs
import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from nibblelm.batch.columns import check_count
from nibblelm.batch.input_format import HEAD_ROWS, TABLES, Format, guess_format, other_layout
from nibblelm.batch.lines import Line, read_lines
from nibblelm.batch.table import Table, open_table
from nibblelm.errors import NibbleError
from nibblelm.files import regular_status, work_folder

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Source:
    path: Path  # a private copy, which cannot change during the run
    format: Format
    sha256: str
    table: Table | None

    def lines(self) -> Iterator[Line]:
        return self.table.lines() if self.table else read_lines(self.path)

    @cached_property
    def header(self) -> list[str]:
        """The names of the columns. In JSON Lines, they are the keys that any row has."""
        if self.table:
            return self.table.header
        names: dict[str, None] = {}
        for line in self.lines():
            names |= dict.fromkeys(line.fields_if_any(self.format))
            check_count(len(names))
        return list(names)


@contextmanager
def open_source(
    path: Path, format: Format | None = None, columns: Sequence[str] = ()
) -> Iterator[Source]:
    """Copy a file, or with "-" standard input.

    Its name or its first rows tell the format, as do the `columns` that a template wants of it.
    """
    is_stdin = str(path) == "-"
    name = "Standard input" if is_stdin else str(path)
    with work_folder() as folder:
        copy = folder / "rows"
        with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as file:
            sha256 = _copy_text(file, copy, name)
        if format in (None, "jsonl"):
            head = [str(line.content) for line in islice(read_lines(copy), HEAD_ROWS)]
            format = format or guess_format(path, head, has_columns=bool(columns))
            if layout := other_layout(head, format):
                raise NibbleError(
                    f"{name} looks like {layout}. Convert it to JSON Lines, with one object such "
                    'as {"prompt": "..."} on each line. If it is a table, add --format csv, and if '
                    "its lines are prompts as they stand, --format text."
                )
        table = open_table(copy, columns or ["prompt"]) if format in TABLES else None
        yield Source(copy, format, sha256, table)


def _copy_text(file: BinaryIO, copy: Path, name: str) -> str:
    """Returns the checksum of the copy."""
    version, digest, lines = _version(file), hashlib.sha256(), 1
    with copy.open("wb") as target:
        for chunk in _as_utf8(file):
            if b"\0" in chunk:  # much of UTF-16 would pass for UTF-8, of other characters
                line = lines + chunk.count(b"\n", 0, chunk.index(0))
                raise NibbleError(
                    f"{name} is not UTF-8 text, at line {line:,}. It is in another encoding, or a "
                    "binary file such as an Excel workbook (.xlsx), Parquet or gzip. Save it as "
                    '"CSV UTF-8", or as JSON Lines.'
                )
            lines += chunk.count(b"\n")
            digest.update(chunk)
            target.write(chunk)
    if _version(file) != version:
        raise NibbleError(f"{name} changed while it was being read. Run again once it is complete.")
    return digest.hexdigest()


def _as_utf8(file: BinaryIO) -> Iterator[bytes]:
    """Excel's "Unicode Text" is UTF-16, and says so in its first two bytes."""
    start = file.read(2)
    chunks = chain([start], iter(partial(file.read, _CHUNK_BYTES), b""))
    if start not in (codecs.BOM_LE, codecs.BOM_BE):
        yield from chunks
        return
    try:
        yield from map(str.encode, codecs.iterdecode(chunks, "utf-16"))
    except UnicodeError as error:
        raise NibbleError(f"The input starts as UTF-16, but is damaged: {error}.") from None


def _version(file: BinaryIO) -> tuple[int, int] | None:
    """What a write to a file changes. A pipe has no versions."""
    status = regular_status(file)
    return status and (status.st_size, status.st_mtime_ns)
