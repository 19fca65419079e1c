"""Gemma 4's calls: like JSON, but keys have no quotes, and a marker encloses a raw string."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nibblelm.text.tools.calls import ToolCall
from nibblelm.text.tools.cursor import Cursor
from nibblelm.text.tools.formats.format import NAME, Format, Functions
from nibblelm.text.tools.parameters import Property, Schema

if TYPE_CHECKING:
    from nibblelm.text.tools.lark import Lark

_WORD = r"(?:-?\d[\d.eE+-]*|[tT]rue|[fF]alse|null|None)\s*[,}]"


@dataclass(frozen=True)
class GemmaCalls(Format):
    """call:weather{city:<|"|>Oslo<|"|>}"""

    quote: str = '<|"|>'

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, self.quote

    def read_call(self, cursor: Cursor, functions: Functions) -> ToolCall:
        name = cursor.expect(rf"call:({NAME})\s*(?=\{{)")[1]
        return ToolCall(name, self._read_value(cursor))

    def _read_value(self, cursor: Cursor) -> Any:
        quote = re.escape(self.quote)
        if cursor.take(rf"(?={quote})"):  # it ends only where the call can go on
            return cursor.expect(rf"{quote}(.*?){quote}(?=\s*[,}}\]])")[1]
        if cursor.take(r"\["):
            return cursor.items(lambda: self._read_value(cursor), "]")
        if cursor.take(r"\{"):
            members = cursor.items(lambda: (self._read_key(cursor), self._read_value(cursor)), "}")
            return dict(members)
        return cursor.literal()

    def _read_key(self, cursor: Cursor) -> str:
        quote = re.escape(self.quote)
        if cursor.take('(?=")'):
            key: str = cursor.json()
            cursor.expect(":")
            return key
        value = rf"""\s*(?:{quote}|[\[{{"']|{_WORD})"""
        name = r"[^,{}]*?|[^:{}]*?"  # with both marks, it would be a value that lacks its quotes
        return cursor.expect(rf"(?:{quote})?({name})(?:{quote})?:(?={value})")[1]

    def call_grammar(self, lark: Lark, name: str, arguments: Schema) -> str:
        return f"{lark.text('call:' + name)} {self._alternative_grammar(lark, arguments)}"

    def _value_grammar(self, lark: Lark, schema: Schema) -> str:
        def build() -> str:
            return " | ".join(self._alternative_grammar(lark, it) for it in schema.alternatives())

        return lark.rule(id(schema.target), build)

    def _alternative_grammar(self, lark: Lark, schema: Schema) -> str:
        def member(it: Property) -> str:
            return f"{lark.text(it.name + ':')} {self._value_grammar(lark, it.schema)}"

        if schema.is_text:
            text = f"{lark.text(self.quote)} {lark.until(self.quote)}"
            return text if schema.rules else lark.either([text, lark.json(schema)])
        if schema.word is not None:
            return lark.text(self.quote + schema.word + self.quote)
        if (properties := schema.properties()) is not None:
            properties.sort(key=lambda it: it.name.lower())  # as the template does
            return f'"{{" {lark.members(properties, member, ",")} "}}"'
        if schema.rules.keys() == {"type", "items"} and schema.rules["type"] == "array":
            item = self._value_grammar(lark, Schema(schema.rules["items"], schema.root))
            return f'"[" ({item} ("," {item})*)? "]"'
        return lark.literal(schema)
