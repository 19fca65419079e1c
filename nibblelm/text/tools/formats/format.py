"""What all formats share: a marker, one call or a list of them, and perhaps a closing marker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nibblelm.text.tools.calls import ToolCall
from nibblelm.text.tools.cursor import Cursor
from nibblelm.text.tools.parameters import Schema

if TYPE_CHECKING:
    from nibblelm.text.tools.lark import Lark

Functions = Mapping[str, Schema]  # the schemas of their arguments, by name
NAME = r"[\w.-]+"


@dataclass(frozen=True)
class Format(ABC):
    opening: str
    closing: str = ""
    padding: str = ""  # inside the markers, and between one call's markers and the next's
    is_list: bool = False  # several calls share one pair of markers, as [a, b]
    is_bare: bool = False  # a reply that starts with "{" is a call, even without the opening
    other_openings: tuple[str, ...] = ()
    endings: tuple[str, ...] = ()  # tokens that end a reply after its calls

    @property
    def openings(self) -> tuple[str, ...]:
        return self.opening, *self.other_openings

    @property
    def markers(self) -> tuple[str, ...]:
        """All that may be a token of its own."""
        return tuple(filter(None, (*self.openings, self.closing)))

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        """The calls between one pair of markers."""
        if cursor.take(r"\["):
            return cursor.items(lambda: self.read_call(cursor, functions), "]")
        return [self.read_call(cursor, functions)]

    def grammar(self, lark: Lark, functions: Functions, may_repeat: bool) -> str:
        """For all that follows a reply's first opening."""
        call = lark.either(self.call_grammar(lark, *function) for function in functions.items())
        if self.is_list:
            more = f'(", " {call})*' if may_repeat else ""
            return f'{lark.text(self.padding)}? "[" {call} {more} "]" {lark.text(self.closing)}'
        block = f"{lark.text(self.padding)} {call} {lark.text(self.padding + self.closing)}"
        more = f"({lark.text(self.padding + self.opening)} {block})*"
        return f"{block} {more}" if may_repeat and not self.is_bare else block

    @abstractmethod
    def read_call(self, cursor: Cursor, functions: Functions) -> ToolCall:
        """Raises ValueError for what is no call, and may raise KeyError for an unknown name."""

    @abstractmethod
    def call_grammar(self, lark: Lark, name: str, arguments: Schema) -> str: ...


@dataclass(frozen=True)
class WritableFormat(Format):
    """One whose templates may leave calls out, and expect them in a message's text."""

    def write(self, calls: list[ToolCall]) -> list[str]:
        """Text and markers by turns, starting and ending with text."""
        bodies = list(map(self.write_call, calls))
        parts = []
        for body in [f"[{', '.join(bodies)}]"] if self.is_list else bodies:
            parts += [self.padding, self.opening, self.padding + body + self.padding, self.closing]
        return ["", *parts[1:], ""]

    @abstractmethod
    def write_call(self, call: ToolCall) -> str: ...
