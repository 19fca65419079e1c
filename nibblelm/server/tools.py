"""Tool calls in the `<tool_call>` convention: the grammar that forces them, and their reader."""

import json
import re
import secrets
from collections.abc import Container
from typing import Any

import msgspec

from nibblelm.server.errors import ApiError
from nibblelm.server.schemas import Call, ChatRequest, Function, Tool, ToolCall
from nibblelm.text.constraints.grammar import JSON_LAYOUT
from nibblelm.text.stops import partial_match
from nibblelm.text.tokenizer import CALL_CLOSE, CALL_OPEN

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# From an opening tag to the next tag that no string quotes. A string left open ends with its line.
_STRING = r'"(?:[^"\\\n]|\\.)*+["\n]'
_BLOCK = re.compile(
    rf'\s*{CALL_OPEN}(?P<inside>(?:{_STRING}|[^"])*?)(?:(?P<close>{CALL_CLOSE})|(?={CALL_OPEN}))',
    re.DOTALL,
)


def callable_functions(request: ChatRequest) -> list[Function]:
    """Those that `tool_choice` leaves open."""
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return [] if choice == "none" else functions


def call_grammar(request: ChatRequest, answer_schema: dict[str, Any] | None) -> str | None:
    """What the reply must match, or None if the model may write as it likes."""
    functions, choice = callable_functions(request), request.tool_choice
    is_forced = choice != "auto"
    may_repeat = request.parallel_tool_calls and not isinstance(choice, Tool)
    calls = "call" + (rf' ("\n{CALL_OPEN}" call)*' if may_repeat else "")
    if is_forced:
        rules = [f'start: "{CALL_OPEN}" {calls}']
    elif answer_schema is not None:
        rules = [f'start: answer | "{CALL_OPEN}" {calls}', f"answer: {_json(answer_schema)}"]
    elif any(function.strict for function in functions) or not may_repeat:
        # A lazy rule ends at the first tag, and so leaves the text before it free.
        rules = [
            f"start: TEXT | lead {calls}",
            f'lead[lazy]: TEXT "{CALL_OPEN}"',
            "TEXT: /(?s:.*)/",
        ]
    else:
        return None
    options = []
    for number, function in enumerate(functions):
        opening = f'\n{{"name": "{function.name}", "arguments": '
        options.append(f"{json.dumps(opening, ensure_ascii=False)} arguments_{number}")
        schema = _NO_PARAMETERS if function.parameters is None else function.parameters
        if not (is_forced or function.strict):
            schema = {}
        rules.append(f"arguments_{number}: {_json({**schema, 'type': 'object'})}")
    return "\n".join([*rules, rf'call: ({" | ".join(options)}) "}}\n{CALL_CLOSE}"'])


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_LAYOUT})}"


class _Written(msgspec.Struct, forbid_unknown_fields=True):  # or misnamed arguments would vanish
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


class CallReader:
    """Picks whole calls out of text that arrives piece by piece. What is no call stays text."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self._held = ""  # spaces, then as much as has come of what may be a call
        self._has_called = False

    def push(self, piece: str) -> list[str | ToolCall]:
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
                return found
            found.append(self._call(block) or block[0])
            self._held = self._held[block.end() :]

    def flush(self) -> str:
        return "" if self._has_called and self._held.isspace() else self._held

    def _call(self, block: re.Match[str]) -> ToolCall | None:
        try:
            written = msgspec.json.decode(block["inside"], type=_Written)
        except (msgspec.DecodeError, RecursionError):
            return None
        arguments = bytes(written.arguments).decode()
        if not (block["close"] and written.name in self._names and arguments.startswith("{")):
            return None
        self._has_called = True
        return ToolCall(f"call_{secrets.token_hex(12)}", Call(written.name, arguments))
