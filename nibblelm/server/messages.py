"""OpenAI's messages, as chat templates expect them."""

from typing import Any

import msgspec

from nibblelm.server.errors import ApiError
from nibblelm.server.limits import check_json_values
from nibblelm.server.schemas import (
    AnyMessage,
    AssistantMessage,
    Content,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
)


def template_messages(messages: list[AnyMessage]) -> list[dict[str, Any]]:
    said = [message for message in messages if isinstance(message, AssistantMessage)]
    arguments = [call.function.arguments for it in said for call in it.tool_calls or ()]
    check_json_values("".join(arguments).encode(), "messages")  # JSON within the body's strings
    return [_message(message) for message in messages]


def _message(message: AnyMessage) -> dict[str, Any]:
    if isinstance(message, AssistantMessage):
        return _present(
            role="assistant",
            content=_text(message.content or message.refusal or ""),
            name=message.name,
            reasoning_content=message.reasoning_content,
            tool_calls=[_call(call) for call in message.tool_calls or ()] or None,
        )
    said = _present(content=_text(message.content), name=message.name)
    if isinstance(message, ToolMessage):
        return {"role": "tool", "tool_call_id": message.tool_call_id, **said}
    return {"role": "system" if isinstance(message, SystemMessage) else "user", **said}


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text if isinstance(part, TextPart) else part.refusal for part in content)


def _call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(call.function.arguments or "{}", type=dict)
    except msgspec.DecodeError as error:
        message = f"The arguments of tool call {call.id!r} must be a JSON object. {error}."
        raise ApiError(message, "messages") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _present(**fields: Any) -> dict[str, Any]:
    """Templates ask whether a field is defined, so None would not do."""
    return {name: value for name, value in fields.items() if value is not None}
