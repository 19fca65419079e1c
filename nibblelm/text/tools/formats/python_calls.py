"""LFM2's calls, which are written as in Python."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from nibblelm.text.tools.calls import ToolCall
from nibblelm.text.tools.cursor import Cursor
from nibblelm.text.tools.formats.format import NAME, Functions, WritableFormat
from nibblelm.text.tools.parameters import Property, Schema

if TYPE_CHECKING:
    from nibblelm.text.tools.lark import Lark

_KEY = r"""([^\s=(),'"][^\n=(),'"]*?)\s*="""
_QUOTES = "\"'"


@dataclass(frozen=True)
class PythonCalls(WritableFormat):
    """weather(city="Oslo")"""

    raw_quote: str = ""  # between two of these, the template writes a string with no escapes

    def read_call(self, cursor: Cursor, functions: Functions) -> ToolCall:
        name = cursor.expect(rf"({NAME})\(")[1]
        if cursor.take(r"\*\*(?=\{)"):
            call = ToolCall(name, cursor.json())
            cursor.expect(r"\)")
            return call
        read = partial(self._read_member, cursor, functions[name])
        return ToolCall(name, dict(cursor.items(read, ")")))

    def _read_member(self, cursor: Cursor, arguments: Schema) -> tuple[str, Any]:
        key, quote = cursor.expect(_KEY)[1], self.raw_quote
        is_json = quote == '"' and arguments.member(key).quotes_strings
        if not quote or is_json or not cursor.take(f"(?={quote})"):
            return key, cursor.literal()
        # A raw string ends only where the call can go on.
        ending = rf"\]\s*(?:{re.escape(self.closing)}|\Z)"
        follows = rf"\s*(?:,\s*[\w$.-]+\s*=|\)\s*(?:,\s*{NAME}\(|{ending}))"
        return key, cursor.expect(f"{quote}(.*?){quote}(?={follows})")[1]

    def call_grammar(self, lark: Lark, name: str, arguments: Schema) -> str:
        if (properties := arguments.properties()) is None:
            members = f'"**" {lark.json(arguments)}'
        else:
            members = lark.members(properties, partial(self._member_grammar, lark), ", ")
        return f'{lark.text(name + "(")} {members} ")"'

    def _member_grammar(self, lark: Lark, member: Property) -> str:
        def value(schema: Schema) -> str:
            if schema.word is not None:
                return lark.either(lark.text(it + schema.word + it) for it in _QUOTES)
            if schema.rules == {"type": "string"}:
                return lark.either(map(self._string_grammar, _QUOTES))
            return lark.literal(schema)

        values = lark.either(map(value, member.schema.alternatives()))
        return f"{lark.text(member.name + '=')} {values}"

    def _string_grammar(self, quote: str) -> str:
        escaped = rf"""[^{quote}\\\n]|\\[\\'"nrt]"""
        return f"/{quote}({f'[^{quote}]' if quote == self.raw_quote else escaped})*{quote}/"

    def write_call(self, call: ToolCall) -> str:
        def written(value: object) -> str:
            return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

        members = (f"{key}={written(value)}" for key, value in call.arguments.items())
        return f"{call.name}({', '.join(members)})"
