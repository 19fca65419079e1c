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
_PART_TYPE = re.compile("text|json|image|audio|video|file|document")


def plain_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    message = _renamed(message, _MESSAGE_SYNONYMS)
    match message:
        case {"role": "tool" | "function", "content": result}:
            return message | {"content": _plain_result(result)}
        case {"type": "function_call_output", "output": result}:
            return message | {"output": _plain_result(result)}
        case {"role": "assistant", "content": list(parts)}:
            thoughts = list(map(_thought, parts))
            said = [part for part, it in zip(parts, thoughts, strict=True) if it is None]
            thought = message.get("reasoning_content") or "\n".join(filter(None, thoughts))
            return message | {"content": said, "reasoning_content": thought}
    return message


def plain_tool(tool: Any) -> Any:
    """The chat API puts a function's fields under `function`, and others beside `type`."""
    if not isinstance(tool, dict):
        return tool
    inner = tool["function"] if isinstance(tool.get("function"), dict) else {}
    given = {name: it for fields in (tool, inner) for name, it in fields.items() if it is not None}
    flat = _renamed(given, _TOOL_SYNONYMS)
    if "parameters" not in flat:
        for name, value in flat.items():
            if isinstance(value, dict) and "properties" in value:
                raise ApiError(f"tools takes a schema as 'parameters', not {name[:80]!r}.", "tools")
    return flat


def _renamed(fields: Json, synonyms: dict[str, str]) -> Json:
    return {synonyms[name]: fields[name] for name in fields.keys() & synonyms.keys()} | fields


def _plain_result(result: Any) -> Any:
    """LangChain sends on whatever a function has returned."""
    if isinstance(result, str | None):
        return result
    if not (isinstance(result, list) and any(map(_is_part, result))):
        return json.dumps(result, ensure_ascii=False)
    return [
        json.dumps(part["json"], ensure_ascii=False) if _is_json_part(part) else part
        for part in result
    ]


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return isinstance(item, str)
    return bool(_PART_TYPE.search(str(item.get("type")))) or item.keys() == {"text"}


def _is_json_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "json" and "json" in part


def _thought(part: Any) -> str | None:
    """None for a part that is no thought."""
    match part:
        case {"type": "thinking" | "reasoning" | "redacted_thinking" as kind}:
            text = part.get(kind, part.get("text"))
            return text if isinstance(text, str) else ""
    return None
