"""Which functions a request may call, and the grammar that holds a reply to them."""

import json
from typing import Any

from nibblelm.server.errors import ApiError
from nibblelm.server.schemas import ChatRequest, Function, Tool
from nibblelm.text.constraints.grammar import JSON_LAYOUT
from nibblelm.text.tool_calls import CALL_CLOSE, CALL_OPEN

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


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
