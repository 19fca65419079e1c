"""A chat with tools, calls and results, rewritten into one that its template can render."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

from nibblelm.errors import NibbleError
from nibblelm.text.messages import Marked, Message, text_of
from nibblelm.text.tools.calls import ToolCall, assistant_message
from nibblelm.text.tools.dialect import Dialect, Listing
from nibblelm.text.tools.formats import GENERIC
from nibblelm.text.tools.formats.format import WritableFormat
from nibblelm.text.tools.offer import Function

_SYSTEM_ROLES = ("system", "developer")


def fitted_chat(chat: Sequence[Message], tools: list[Function], dialect: Dialect) -> list[Message]:
    is_generic = dialect.listing is Listing.INSTRUCTIONS
    # A format that cannot be read may stand in a chat, so long as no new call is to follow.
    writes_calls = dialect.writes_calls and not (is_generic and tools)
    messages = _with_plain_calls(chat, dialect)
    if writes_calls and dialect.takes_one_call:
        messages = list(_one_call_each(messages))
    if not writes_calls:
        assert isinstance(dialect.format, WritableFormat)
        messages = [_with_calls_as_text(message, dialect.format) for message in messages]
        if not dialect.keeps_results:
            messages = _alternating(list(map(_with_result_as_text, messages)))
    if tools and dialect.listing is not Listing.VARIABLE:
        messages = _with_tools(messages, tools, is_generic)
    if not dialect.keeps_system and messages[0]["role"] in _SYSTEM_ROLES:
        messages[:2] = _alternating([{**messages[0], "role": "user"}, *messages[1:2]])
    return messages


def _with_plain_calls(chat: Sequence[Message], dialect: Dialect) -> list[Message]:
    """Calls in OpenAI's form but with their arguments parsed, and results that name them."""
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for number, given in enumerate(chat):
        message = {key: value for key, value in given.items() if key != "tool_calls"}
        if calls := given.get("tool_calls"):
            unanswered = [
                _call(it, number, place, dialect) for place, it in enumerate(_listed(calls))
            ]
            message |= assistant_message(text_of(given.get("content") or ""), unanswered)
            if dialect.misplaces_remarks and message["content"]:
                thoughts = filter(None, (message.get("reasoning_content"), message["content"]))
                message |= {"content": "", "reasoning_content": "\n".join(map(str, thoughts))}
        elif message["role"] == "tool":
            # A result without an id answers the first call that has none yet.
            if (call_id := message.get("tool_call_id")) is not None:
                call_id = message["tool_call_id"] = _fitted_id(call_id, dialect)
            if call := next((it for it in unanswered if call_id in (None, it.id)), None):
                unanswered = [it for it in unanswered if it is not call]
                message |= {"tool_call_id": call.id, "name": call.name}
        messages.append(message)
    return messages


def _listed(calls: object) -> Sequence[object]:
    return calls if isinstance(calls, list | tuple) else [calls]


def _call(given: object, number: int, place: int, dialect: Dialect) -> ToolCall:
    fields = given if isinstance(given, Mapping) else {}
    try:
        match fields.get("function", fields):
            case {"name": str(name), **rest}:
                written = rest.get("arguments") or {}
                arguments = json.loads(written if isinstance(written, str) else json.dumps(written))
                if isinstance(arguments, dict):
                    call_id = _fitted_id(fields.get("id") or f"call_{number}_{place}", dialect)
                    return ToolCall(name, arguments, call_id)
    except (TypeError, ValueError, RecursionError):
        pass
    raise NibbleError(
        f"Each tool call of message {number} needs a function's name, and arguments that are a "
        f"JSON object, unlike {reprlib.repr(given)}."
    )


def _fitted_id(given: object, dialect: Dialect) -> str:
    if not dialect.needs_short_ids or re.fullmatch("[a-zA-Z0-9]{9}", str(given)):
        return str(given)
    return sha256(str(given).encode(errors="replace")).hexdigest()[:9]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each of a message's calls gets a message of its own, just before its result."""
    waiting: list[Any] = []
    for message in messages:
        is_result = message["role"] == "tool"
        due = [it for it in waiting if not is_result or it["id"] == message.get("tool_call_id")]
        yield from ({"role": "assistant", "content": "", "tool_calls": [it]} for it in due)
        waiting = [it for it in waiting if it not in due]
        if "tool_calls" in message:
            first, *waiting = message["tool_calls"]
            message = {**message, "tool_calls": [first]}
        yield message
    yield from ({"role": "assistant", "content": "", "tool_calls": [it]} for it in waiting)


def _with_calls_as_text(message: Message, call_format: WritableFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = Marked(call_format.write([ToolCall(**it["function"]) for it in message["tool_calls"]]))
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": Marked.joined("\n", [message["content"], calls])}


def _with_result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    source = f"The function {message['name']}" if message.get("name") else "The function"
    return {"role": "user", "content": f"{source} returned: {text_of(message['content'])}"}


def _alternating(messages: list[Message]) -> list[Message]:
    """Many templates refuse two messages in a row from one speaker."""
    merged: list[Message] = []
    for _, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        content = Marked.joined("\n\n", [text_of(message["content"]) for message in run])
        merged.append({**run[-1], "content": content})
    return merged


def _with_tools(messages: list[Message], tools: list[Function], is_generic: bool) -> list[Message]:
    has_system = messages[0]["role"] in _SYSTEM_ROLES
    system = messages[0] if has_system else {"role": "system", "content": ""}
    text = text_of(system["content"])
    functions = json.dumps([it.as_tool()["function"] for it in tools], ensure_ascii=False)
    if is_generic:
        system = {**system, "content": Marked.joined("\n\n", [text, _instructions(functions)])}
    else:
        text = text or "You are an assistant who can call tools."
        system = {**system, "role": "system", "content": text, "tools": functions}
    return [system, *messages[has_system:]]


def _instructions(functions: str) -> Marked:
    example = GENERIC.write([ToolCall("function_name", {"argument_name": "value"})])
    before = (
        f"You are a helpful assistant who can call these functions:\n<tools>{functions}</tools>\n\n"
        "If a function would help with the user's request, reply with nothing but a list of calls, "
        "in this format:\n"
    )
    after = (
        "\nYou will then be given the results. If no function is needed, or you have the results, "
        "answer in plain text."
    )
    return Marked([before, *example[1:-1], after])
