"""Calls whose arguments are a JSON object."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nibblelm.text.tools.calls import ToolCall
from nibblelm.text.tools.cursor import Cursor
from nibblelm.text.tools.formats.format import NAME, Format, Functions, WritableFormat
from nibblelm.text.tools.parameters import Schema

if TYPE_CHECKING:
    from nibblelm.text.tools.lark import Lark

_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"


@dataclass(frozen=True)
class JsonCalls(WritableFormat):
    """{"name": "weather", "arguments": {"city": "Oslo"}}"""

    key: str = "arguments"

    def read_call(self, cursor: Cursor, functions: Functions) -> ToolCall:
        match cursor.json():
            # With any other key, misnamed arguments would vanish.
            case {"name": str(name), **rest} if rest.keys() <= {self.key, "id", "type"}:
                if isinstance(arguments := rest.get(self.key, {}), dict):
                    return ToolCall(name, arguments)
        raise ValueError("expected a name and arguments")

    def call_grammar(self, lark: Lark, name: str, arguments: Schema) -> str:
        # The lexer cannot go back, so these are cut as it would cut an answer in JSON.
        start = "{", '"name"', ": ", f'"{name}"', ", ", f'"{self.key}"', ": "
        return f'{" ".join(map(lark.text, start))} {lark.json(arguments)} "}}"'

    def write_call(self, call: ToolCall) -> str:
        return json.dumps({"name": call.name, self.key: call.arguments}, ensure_ascii=False)


@dataclass(frozen=True)
class NamedJsonCalls(Format):
    """weather[ARGS]{"city": "Oslo"}, or with [CALL_ID] and an id after the name."""

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, _ID, _ARGUMENTS

    def read_call(self, cursor: Cursor, functions: Functions) -> ToolCall:
        name = cursor.expect(rf"({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{{)")[1]
        return ToolCall(name, cursor.json())

    def call_grammar(self, lark: Lark, name: str, arguments: Schema) -> str:
        call_id = f"({lark.text(_ID)} /[a-zA-Z0-9]{{9}}/)?"
        return f"{lark.text(name)} {call_id} {lark.text(_ARGUMENTS)} {lark.json(arguments)}"
