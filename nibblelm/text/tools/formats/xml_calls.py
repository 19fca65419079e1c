"""Qwen3.5's calls, whose strings have no quotes, so that only the schema tells a value's type."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from nibblelm.text.tools.calls import ToolCall
from nibblelm.text.tools.cursor import Cursor
from nibblelm.text.tools.formats.format import NAME, Format, Functions
from nibblelm.text.tools.parameters import Property, Schema, type_of

if TYPE_CHECKING:
    from nibblelm.text.tools.lark import Lark

_KEY, _END = r"<parameter=([^>\n]*)>", "</parameter>"
_BRACKETS = {"array": r"\[", "object": r"\{"}


@dataclass(frozen=True)
class XmlCalls(Format):
    """<function=weather><parameter=city>Oslo</parameter></function>, on five lines."""

    def read_call(self, cursor: Cursor, functions: Functions) -> ToolCall:
        name = cursor.expect(f"<function=({NAME})>")[1]
        arguments = cursor.json() if cursor.take(r"(?=\{)") else {}
        # Nothing is escaped, so a value ends only where the call can go on.
        follows = rf"\s*(?:{_KEY}|</function>\s*(?:{re.escape(self.closing)}|\Z))"
        while found := cursor.take(rf"{_KEY}\n?(.*?)\n?{_END}(?={follows})"):
            arguments[found[1]] = _typed(found[2], functions[name].member(found[1]))
        cursor.expect("</function>")
        return ToolCall(name, arguments)

    def call_grammar(self, lark: Lark, name: str, arguments: Schema) -> str:
        if (properties := arguments.properties()) is None:
            members = rf'"\n" {lark.json(arguments)}'
        else:
            members = lark.members(properties, partial(_member_grammar, lark), "")
        return rf'{lark.text(f"<function={name}>")} {members} "\n</function>"'


def _member_grammar(lark: Lark, member: Property) -> str:
    def value(schema: Schema) -> str:
        if schema.is_text:
            return _text_grammar(lark, member.schema)
        written = lark.literal(schema) if schema.word is None else lark.text(schema.word)
        return rf'{written} "\n{_END}"'

    values = lark.either(map(value, member.schema.alternatives()))
    return rf'"\n<parameter={member.name}>\n" {values}'


def _text_grammar(lark: Lark, schema: Schema) -> str:
    """Free text, unless it could be read as an array or an object that its schema has not held."""
    if brackets := "".join(it for name, it in _BRACKETS.items() if name in schema.types()):
        return lark.until(_END, lark.text_unless(rf"/\s*[{brackets}](?s:.*)/"))
    return lark.until(_END)


def _typed(text: str, schema: Schema) -> Any:
    branches, types = schema.alternatives(), schema.types()
    if any(text == it.word for it in branches):
        return text
    with suppress(ValueError):
        cursor = Cursor(text)
        value = cursor.literal()
        cursor.expect(r"\Z")
        if isinstance(value, str):
            return value if schema.quotes_strings else text
        if isinstance(value, int | float) and {"type": "string"} in (it.rules for it in branches):
            return value if any(it.surely_allows(value) for it in branches) else text
        if type_of(value) in types or "string" not in types:
            return value
    return text
