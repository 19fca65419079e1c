"""The rows of an input as they are stored, and the fields that each holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from nibblelm.batch.input_format import Format
from nibblelm.errors import NibbleError

MAX_LINE_CHARACTERS = 16_000_000

Row = dict[str, Any]


class NotJsonError(NibbleError):
    """A line that cannot be read as a row at all."""


@dataclass(frozen=True)
class Line:
    row: int  # from 0; blank lines are not rows
    number: int  # from 1, as an editor counts; a table's row may go on over further lines
    content: str | dict[str, str]  # a line's text, or a table's cells by their columns

    def fields(self, format: Format) -> Row:
        if isinstance(self.content, dict):
            return self.content
        if format == "text":
            return {"prompt": self.content}
        try:
            return msgspec.json.decode(self.content, type=Row)
        except UnicodeError:
            raise NotJsonError("It is not UTF-8 text.") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise NotJsonError(f"A row is one JSON object on one line. {error}.") from None

    def fields_if_any(self, format: Format) -> Row:
        try:
            return self.fields(format)
        except NotJsonError:
            return {}


def as_text(value: object) -> str:
    """A field as a cell would hold it."""
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def read_lines(path: Path) -> Iterator[Line]:
    """Each line that is not blank, as a row."""
    rows = count()
    for number, line in enumerate(raw_lines(path), 1):
        if line.strip():
            yield Line(next(rows), number, line.rstrip("\r\n"))


def raw_lines(path: Path) -> Iterator[str]:
    """Every line, with the ending that it has."""
    # A byte that is not UTF-8 is kept, so that it can be blamed on its own line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        lines = iter(partial(file.readline, MAX_LINE_CHARACTERS + len("\r\n")), "")
        for number, line in enumerate(lines, 1):
            if len(line.rstrip("\r\n")) > MAX_LINE_CHARACTERS:
                raise NibbleError(
                    f"Line {number:,} of the input is over the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters. Put each row on a line of its own."
                )
            yield line
