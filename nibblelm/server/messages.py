"""The conversation of a chat or of the Responses API, as chat templates expect it."""

from itertools import groupby
from typing import Any

from nibblelm.server.limits import check_json_values
from nibblelm.server.schemas import Call, Content, Item, Message, ResponsesRequest, ToolCall

Json = dict[str, Any]

_ROLE_OF = {"developer": "system", "function": "tool"}


def template_messages(messages: list[Message]) -> list[Json]:
    arguments = (call.function.arguments for message in messages for call in _calls(message))
    check_json_values("".join(it for it in arguments if isinstance(it, str)).encode(), "messages")
    return list(map(_message, messages))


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
    given = request.input
    items = [Item(role="user", content=given)] if isinstance(given, str) else given
    for is_turn, group in groupby(items, _is_assistants):
        if is_turn:
            messages += _turn(list(group))
        else:
            messages += (
                Message(it.role or "tool", it.content or it.output or "", tool_call_id=it.call_id)
                for it in group
            )
    return messages


def _is_assistants(item: Item) -> bool:
    return item.role == "assistant" or item.type in ("function_call", "reasoning")


def _turn(items: list[Item]) -> list[Message]:
    """One message, or none if all that there is of the turn is a summary of a thought."""
    thoughts = [_text(it.content) for it in items if it.type == "reasoning" and it.content]
    texts = [_text(it.content) for it in items if it.role]
    calls = [
        ToolCall(Call(it.name, it.arguments), id=it.call_id)
        for it in items
        if it.type == "function_call" and it.name is not None
    ]
    text, thought = "\n".join(filter(None, texts)), "\n".join(thoughts)
    message = Message("assistant", text, reasoning_content=thought, tool_calls=calls)
    return [message] if thoughts or texts or calls else []


def _message(message: Message) -> Json:
    role = _ROLE_OF.get(message.role, message.role)
    said = {"role": role, "content": _text(message.content or message.refusal)}
    if role == "assistant":
        thought = message.reasoning if isinstance(message.reasoning, str) else None
        calls = list(map(_call, _calls(message)))
        said |= _present(reasoning_content=message.reasoning_content or thought, tool_calls=calls)
    elif role == "tool":
        said |= _present(tool_call_id=message.tool_call_id)
    return said | _present(name=message.name)


def _text(content: Content | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(it if isinstance(it, str) else it.text or it.refusal or "" for it in content)


def _calls(message: Message) -> list[ToolCall]:
    return message.tool_calls or ([ToolCall(it)] if (it := message.function_call) else [])


def _call(call: ToolCall) -> Json:
    arguments = call.function.arguments
    is_empty = isinstance(arguments, str) and arguments.strip() in ("", "null")
    function = {"name": call.function.name, "arguments": {} if is_empty else arguments}
    return {"type": "function", "function": function, **_present(id=call.id)}


def _present(**fields: Any) -> Json:
    """Templates ask whether a field is defined, so an empty value would not do."""
    return {name: value for name, value in fields.items() if value}
