"""Other clients' forms of a message or a tool. What is not recognized is left for schemas.py."""

import json
import re
from typing import Any

from nibblelm.server.errors import ApiError

Json = dict[str, Any]

_MESSAGE_SYNONYMS = {
    "toolCalls": "tool_calls",
    "toolCallId": "tool_call_id",
    "functionCall": "function_call",
}
_TOOL_SYNONYMS = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's, MCP's
_RESULT_SCHEMA = re.compile("output|response|result|return")
# Where a part has what it says. Those that are not text are refused later, and never spelt as JSON.
_PAYLOADS = {"text", "json", "image_url", "input_audio", "file", "file_id", "source", "base64"}
_PART_TYPE = re.compile("((in|out)put_)?(text|json|image|image_url|audio|video|file|document)")


def plain_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    message = _renamed(message, _MESSAGE_SYNONYMS)
    match message:
        case {"role": "tool" | "function", "content": result}:
            return message | {"content": _plain_result(result)}
        case {"role": "assistant", "content": list(parts)}:
            thoughts = list(map(_thought, parts))
            said = [part for part, it in zip(parts, thoughts, strict=True) if it is None]
            thought = message.get("reasoning_content") or "\n".join(filter(None, thoughts))
            return message | {"content": said, "reasoning_content": thought}
    return message


def plain_item(item: Any) -> Any:
    """One of the Responses API's input."""
    match item:
        case {"type": "function_call_output", "output": result}:
            return item | {"output": _plain_result(result)}
    return item


def plain_tool(tool: Any) -> Any:
    """The chat API puts a function's fields under `function`, and others beside `type`."""
    if not isinstance(tool, dict):
        return tool
    function = dict(tool)
    if isinstance(inner := function.pop("function", None), dict):
        function |= {name: it for name, it in inner.items() if it is not None and name != "type"}
    function = _renamed(function, _TOOL_SYNONYMS)
    if function.get("parameters") is None:
        for name, value in function.items():
            is_schema = isinstance(value, dict) and "properties" in (name, *value)
            if is_schema and not _RESULT_SCHEMA.match(name):
                raise ApiError(f"tools takes a schema as 'parameters', not {name[:80]!r}.", "tools")
    return function


def _renamed(fields: Json, synonyms: dict[str, str]) -> Json:
    spelt = {meant: fields[name] for name, meant in synonyms.items() if name in fields}
    return fields | {name: value for name, value in spelt.items() if fields.get(name) is None}


def _plain_result(result: Any) -> Any:
    """LangChain sends on whatever a function has returned."""
    if isinstance(result, str | None):
        return result
    if isinstance(result, list) and result and all(map(_is_part, result)):
        return [_as_json(it["json"]) if _is_json_part(it) else it for it in result]
    return _as_json(result)


def _is_part(item: Any) -> bool:
    match item:
        case {"type": str(kind)}:
            return bool(_PART_TYPE.fullmatch(kind) and item.keys() & _PAYLOADS)
    return isinstance(item, str)


def _is_json_part(part: Any) -> bool:
    return isinstance(part, dict) and part["type"] == "json" and "json" in part


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _thought(part: Any) -> str | None:
    """None for a part that is no thought, or one in a form that is not known."""
    match part:
        case {"type": "redacted_thinking"}:
            return ""
        case {"type": "thinking" | "reasoning" as kind}:
            match part.get(kind) or part.get("text") or part.get("content") or "":
                case str(text):
                    return text
                case list(pieces) if all(isinstance(it, dict) and "text" in it for it in pieces):
                    return "\n".join(it["text"] for it in pieces)
    return None
