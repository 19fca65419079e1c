"""The conversation of a chat or of the Responses API, as chat templates expect it."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from nibblelm.server.errors import ApiError
from nibblelm.server.limits import check_json_values
from nibblelm.server.schemas import Call, Content, Item, Message, ResponsesRequest, ToolCall

Json = dict[str, Any]

_ROLE_OF = {"developer": "system", "function": "tool"}


def template_messages(messages: list[Message]) -> list[Json]:
    arguments = (call.function.arguments for message in messages for call in _calls(message))
    check_json_values("".join(it for it in arguments if isinstance(it, str)).encode(), "messages")
    return list(_converted(messages))


def with_speakers_in_text(messages: list[Json]) -> list[Json]:
    """For a template with no place for `name`. Names matter only if they tell speakers apart."""
    speakers = {
        role: {it.get("name") for it in messages if it["role"] == role} - {None}
        for role in ("user", "assistant")
    }
    return [
        it | {"content": f"{it['name']}: {it['content']}"}
        if "name" in it and it["content"] and len(speakers.get(it["role"], ())) > 1
        else it
        for it in messages
    ]


def input_messages(request: ResponsesRequest) -> list[Message]:
    """The Responses API lists a turn's thought, text and calls apart. A template wants them one."""
    messages = [Message("system", request.instructions)] if request.instructions else []
    items = request.input
    for item in [Item(role="user", content=items)] if isinstance(items, str) else items:
        if item.type == "function_call_output":
            messages.append(Message("tool", item.output, tool_call_id=item.call_id))
        elif item.role in ("system", "developer", "user"):
            messages.append(Message(item.role, item.content))
        elif item.type != "reasoning" or item.content:  # a summary or a cipher is no thought
            turn = messages.pop() if messages and _goes_on(messages[-1], item) else None
            messages.append(_with_item(turn or Message("assistant", tool_calls=[]), item))
    return messages


def _goes_on(last: Message, item: Item) -> bool:
    is_second_text = item.role is not None and last.content is not None and not last.tool_calls
    return last.role == "assistant" and item.type != "reasoning" and not is_second_text


def _with_item(turn: Message, item: Item) -> Message:
    if item.type == "reasoning":
        return replace(turn, reasoning_content=_text(item.content))
    if item.type == "function_call" and turn.tool_calls is not None:
        turn.tool_calls.append(ToolCall(Call(item.name or "", item.arguments), id=item.call_id))
        return turn
    return replace(turn, content=_text(turn.content) + _text(item.content))


def _converted(messages: list[Message]) -> Iterator[Json]:
    """Some clients give calls no ids. Their results come in the order of the calls."""
    unanswered: deque[str] = deque()
    for number, message in enumerate(messages):
        role = _ROLE_OF.get(message.role, message.role)
        said = {"role": role, "content": _text(message.content or message.refusal)}
        if role == "assistant":
            calls = [_call(it, f"call_{number}_{at}") for at, it in enumerate(_calls(message))]
            unanswered = deque(call["id"] for call in calls)
            thought = message.reasoning if isinstance(message.reasoning, str) else None
            said |= _present(
                reasoning_content=message.reasoning_content or thought, tool_calls=calls
            )
        elif role == "tool":
            next_id = unanswered.popleft() if unanswered else f"call_{number}"
            said["tool_call_id"] = message.tool_call_id or next_id
        yield said | _present(name=message.name)


def _text(content: Content | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(it if isinstance(it, str) else it.text or it.refusal or "" for it in content)


def _calls(message: Message) -> list[ToolCall]:
    return message.tool_calls or ([ToolCall(it)] if (it := message.function_call) else [])


def _call(call: ToolCall, spare_id: str) -> Json:
    call_id, arguments = call.id or spare_id, call.function.arguments
    try:
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments.strip() or "{}", type=Json | None)
    except msgspec.DecodeError as error:
        message = f"The arguments of tool call {call_id!r} must be a JSON object. {error}."
        raise ApiError(message, "messages") from None
    function = {"name": call.function.name, "arguments": arguments or {}}
    return {"id": call_id, "type": "function", "function": function}


def _present(**fields: Any) -> Json:
    """Templates ask whether a field is defined, so an empty value would not do."""
    return {name: value for name, value in fields.items() if value}
