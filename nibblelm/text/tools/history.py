"""A chat with tools, calls and results, rewritten into one that its template can render."""

import json
import re
import reprlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import groupby
from operator import itemgetter

from nibblelm.errors import NibbleError
from nibblelm.text.messages import SYSTEM_ROLES, Marked, Message, text_of
from nibblelm.text.roles import alternating, without_system
from nibblelm.text.tools.calls import ToolCall, assistant_message
from nibblelm.text.tools.dialect import Dialect, Listing
from nibblelm.text.tools.formats import GENERIC
from nibblelm.text.tools.formats.format import WritableFormat
from nibblelm.text.tools.offer import Function

# Small models hang on these words: with others, they call a function for "Hello", or call the same
# one again when they get its result.
_INSTRUCTIONS = (
    "You are a helpful assistant. You answer in plain text, unless the user asks for something "
    "that one of these functions does:\n<tools>{}</tools>\n\nOnly then, call it by writing "
)
_AFTER_RESULTS = "Tell me the answer in your own words."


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
            messages = alternating(list(_results_as_text(messages)))
    if tools and dialect.listing is not Listing.VARIABLE:
        messages = _with_tools(messages, tools, is_generic)
    return messages if dialect.keeps_system else without_system(messages)


def _with_plain_calls(chat: Sequence[Message], dialect: Dialect) -> list[Message]:
    """Calls in OpenAI's form but with their arguments parsed, and results that name them."""
    messages: list[Message] = []
    calls: list[ToolCall] = []
    for are_results, run in groupby(chat, key=_is_result):
        if are_results:
            messages += _results(run, calls, dialect)
            continue
        for message in run:
            given = message.get("tool_calls") or []
            listed = enumerate(given if isinstance(given, list | tuple) else [given])
            calls = [_call(it, len(messages), place, dialect) for place, it in listed]
            messages.append(_with_calls(message, calls, dialect))
    return messages


def _with_calls(given: Message, calls: list[ToolCall], dialect: Dialect) -> Message:
    message = {key: value for key, value in given.items() if key != "tool_calls"}
    if not calls:
        return message
    text, thought = text_of(given.get("content") or ""), given.get("reasoning_content")
    if dialect.misplaces_remarks and text:
        text, thought = "", f"{thought}\n{text}" if thought else text
    return message | assistant_message(text, calls, thought)


def _results(results: Iterable[Message], calls: list[ToolCall], dialect: Dialect) -> list[Message]:
    """In the order of their calls, which is all that pairs them in most templates."""
    places = {call.id: place for place, call in enumerate(calls)}
    placed = []
    for place, message in enumerate(results):
        if (call_id := message.get("tool_call_id")) is not None:
            message = {**message, "tool_call_id": _fitted_id(call_id, dialect)}
            if len(places) == len(calls):  # some clients give all calls one id
                place = places.get(message["tool_call_id"], len(calls))
        if place < len(calls):
            message = {**message, "tool_call_id": calls[place].id, "name": calls[place].name}
        placed.append((place, message))
    return [message for _, message in sorted(placed, key=itemgetter(0))]


def _call(given: object, number: int, place: int, dialect: Dialect) -> ToolCall:
    fields = given if isinstance(given, Mapping) else {}
    try:
        match fields.get("function", fields):
            case {"name": str(name), **rest}:
                arguments = _parsed(rest.get("arguments") or {})
                if isinstance(arguments, dict):
                    call_id = _fitted_id(fields.get("id") or f"call_{number}_{place}", dialect)
                    return ToolCall(name, arguments, call_id)
    except (TypeError, ValueError, RecursionError):
        pass
    raise NibbleError(
        f"Each tool call of message {number} needs a function's name, and arguments that are a "
        f"JSON object, unlike {reprlib.repr(given)}."
    )


def _parsed(arguments: object) -> object:
    """Agents send a malformed call back, with an error as its result. Templates need an object."""
    if not isinstance(arguments, str):
        return json.loads(json.dumps(arguments))
    with suppress(ValueError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return {"arguments": arguments}


def _fitted_id(given: object, dialect: Dialect) -> str:
    if not dialect.needs_short_ids or re.fullmatch("[a-zA-Z0-9]{9}", str(given)):
        return str(given)
    return sha256(str(given).encode(errors="replace")).hexdigest()[:9]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each of a message's calls gets a message of its own, just before its result."""
    waiting: deque[Message] = deque()
    for message in messages:
        if not _is_result(message):
            yield from waiting
            waiting.clear()
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            yield {**message, "tool_calls": [first]}
            waiting += ({"role": "assistant", "content": "", "tool_calls": [it]} for it in others)
        else:
            yield message
            if waiting:
                yield waiting.popleft()
    yield from waiting


def _with_calls_as_text(message: Message, call_format: WritableFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = Marked(call_format.write([ToolCall(**it["function"]) for it in message["tool_calls"]]))
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": Marked.joined("\n", [message["content"], calls])}


def _results_as_text(messages: list[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, key=_is_result):
        if not are_results:
            yield from run
            continue
        said = [
            f"The function {it.get('name') or 'call'} returned: {text_of(it['content'])}"
            for it in run
        ]
        yield {"role": "user", "content": "\n\n".join([*said, _AFTER_RESULTS])}


def _is_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def _with_tools(messages: list[Message], tools: list[Function], is_generic: bool) -> list[Message]:
    has_system = messages[0]["role"] in SYSTEM_ROLES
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
    return Marked([_INSTRUCTIONS.format(functions), *example[1:]])
