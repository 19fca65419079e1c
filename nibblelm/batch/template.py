"""A prompt with places for a row's cells, such as "Review: {text}"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nibblelm.batch.columns import listed, matching
from nibblelm.batch.lines import Row, as_text
from nibblelm.errors import NibbleError

# Not str.format, to which the dots, colons and brackets in a column's name mean something.
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_LINE_BREAK = re.compile(r"\r\n?")


class MissingColumnError(NibbleError):
    """A template names a column that the input lacks."""


@dataclass(frozen=True)
class Template:
    texts: tuple[str, ...]  # before, between and after the columns
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, source: str) -> "Template":
        texts, columns = [""], []
        for piece in _BRACES.split(source):
            if piece in ("{", "}"):
                raise NibbleError(f"The template has a lone {piece}. For a brace, write it twice.")
            if piece in ("{{", "}}"):
                texts[-1] += piece[0]
            elif piece.startswith("{"):
                columns.append(piece[1:-1])
                texts.append("")
            else:
                texts[-1] += piece
        if not columns or "" in columns:
            raise NibbleError('The template must name a column in braces, as in "Review: {text}".')
        return cls(tuple(texts), tuple(columns))

    def for_header(self, header: Sequence[str]) -> "Template":
        """With each column spelt as the input spells it."""
        return replace(self, columns=tuple(_column(name, header) for name in self.columns))

    def cells(self, row: Row) -> list[str]:
        """What goes in its places. Line breaks are the same whichever system saved the file."""
        for column in self.columns:
            if column not in row:
                raise NibbleError(f"The row has no {column!r}. It has {listed(row)}.")
        return [_LINE_BREAK.sub("\n", as_text(row[column])) for column in self.columns]

    def fill(self, row: Row) -> str:
        pairs = zip(self.texts, [*self.cells(row), ""], strict=True)
        return "".join(text + cell for text, cell in pairs)


def _column(name: str, header: Sequence[str]) -> str:
    found = matching(name, header)
    if not found:
        raise MissingColumnError(
            f"The input has no column {name!r}. Its columns are {listed(header)}."
        )
    if len(found) > 1:
        raise NibbleError(
            f"The input has {len(found)} columns that {{{name}}} could mean: {listed(found)}. "
            "Give each a name of its own."
        )
    return found[0]
