"""Reading tool calls in the `<tool_call>` convention."""

import re
from collections.abc import Container
from typing import Any

import msgspec

from nibblelm.text.stops import partial_match
from nibblelm.text.tools.calls import ToolCall

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

# From an opening tag to the next tag that no string quotes. A string left open ends with its line.
_STRING = r'"(?:[^"\\\n]|\\.)*+["\n]'
_BLOCK = re.compile(
    rf'\s*{CALL_OPEN}(?P<inside>(?:{_STRING}|[^"])*?)(?:(?P<close>{CALL_CLOSE})|(?={CALL_OPEN}))',
    re.DOTALL,
)


class _Written(msgspec.Struct, forbid_unknown_fields=True):  # or misnamed arguments would vanish
    name: str
    arguments: dict[str, Any] = {}


class CallReader:
    """Picks whole calls out of text that arrives piece by piece. What is no call stays text."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self._held = ""  # spaces, then as much as has come of what may be a call
        self._has_called = False

    def push(self, piece: str, is_last: bool = False) -> list[str | ToolCall]:
        found: list[str | ToolCall] = []
        self._held += piece
        while True:
            start = self._held.find(CALL_OPEN)
            if start < 0:
                start = partial_match(self._held, CALL_OPEN)
            if text := self._held[:start].rstrip():
                found.append(text)
            self._held = self._held[len(text) :]
            if not (block := _BLOCK.match(self._held)):
                return [*found, self._rest()] if is_last else found
            found.append(self._call(block) or block[0])
            self._held = self._held[block.end() :]

    def _rest(self) -> str:
        return "" if self._has_called and self._held.isspace() else self._held

    def _call(self, block: re.Match[str]) -> ToolCall | None:
        try:
            written = msgspec.json.decode(block["inside"], type=_Written)
        except (msgspec.DecodeError, RecursionError):
            return None
        if not (block["close"] and written.name in self._names):
            return None
        self._has_called = True
        return ToolCall(written.name, written.arguments)
