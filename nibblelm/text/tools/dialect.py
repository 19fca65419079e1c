"""How a chat template deals with tools, found by having it render a trial call."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from nibblelm.errors import RefusedMessagesError
from nibblelm.text.messages import Message
from nibblelm.text.template import ChatTemplate
from nibblelm.text.tools.calls import ToolCall, assistant_message
from nibblelm.text.tools.formats import BY_HINT, FORMATS, GENERIC
from nibblelm.text.tools.formats.format import Format
from nibblelm.text.tools.offer import Function
from nibblelm.text.tools.parameters import Schema
from nibblelm.text.tools.reader import CallReader

# Each is a word that no template has of its own accord.
_SYSTEM, _QUESTION, _REMARK, _RESULT, _DESCRIPTION, _ARGUMENT = (f"zq{n}qz" for n in range(6))
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text"}}}
_FUNCTION = Function("trial", _DESCRIPTION, {**_PARAMETERS, "required": ["text"]})
_CALL = ToolCall("trial", {"text": _ARGUMENT + r"\n"}, id="trial1234")  # is "\" escaped?


class Listing(Enum):
    """Where the model is shown its tools."""

    VARIABLE = auto()  # the template reads `tools`
    SYSTEM_FIELD = auto()  # it reads JSON from the system message's "tools", as Phi-4-mini's does
    INSTRUCTIONS = auto()  # it knows no tools, or none in a format that can be read


@dataclass(frozen=True)
class Dialect:
    format: Format
    listing: Listing
    writes_calls: bool  # in some format. Otherwise it leaves them out.
    keeps_results: bool
    keeps_system: bool  # even in a chat that ends with a result
    takes_one_call: bool  # in a message
    needs_short_ids: bool  # of nine letters and digits, as Mistral's do
    misplaces_remarks: bool  # it puts the text beside a call after the call's result


def dialect_of(template: ChatTemplate) -> Dialect:
    def render(*messages: Message) -> str:
        with suppress(RefusedMessagesError):
            return template.render(messages, {"tools": [_FUNCTION.as_tool()]})
        return ""

    system = {"role": "system", "content": _SYSTEM}
    question = {"role": "user", "content": _QUESTION}
    asked, answered = render(question), render(question, *_exchange([_CALL]))
    with_field = render({**system, "tools": _DESCRIPTION}, question)
    listing = Listing.VARIABLE if _DESCRIPTION in asked else Listing.SYSTEM_FIELD
    shown = asked if listing is Listing.VARIABLE else with_field
    writes_calls = _ARGUMENT in answered
    if writes_calls:
        reply = answered[len(asked) :] if answered.startswith(asked) else answered
        found = next((it for it in FORMATS if _reads_back(it, reply)), None)
    else:
        found = next((it for hint, it in BY_HINT.items() if hint in shown), None)
    if found is None or _DESCRIPTION not in shown:
        found, listing = GENERIC, Listing.INSTRUCTIONS

    keeps_results = _RESULT in answered and listing is not Listing.INSTRUCTIONS
    remarked = render(question, *_exchange([_CALL], _REMARK))
    return Dialect(
        found,
        listing,
        writes_calls,
        keeps_results,
        _SYSTEM in render(system, question, *(_exchange([_CALL]) if keeps_results else ())),
        takes_one_call=writes_calls
        and render(question, *_exchange([_CALL] * 2)).count(_ARGUMENT) < 2,
        needs_short_ids=writes_calls and not render(question, *_exchange([ToolCall("trial", {})])),
        misplaces_remarks=writes_calls and remarked.find(_REMARK) > remarked.find(_RESULT) > 0,
    )


def _exchange(calls: Sequence[ToolCall], remark: str = "") -> list[dict[str, Any]]:
    return [assistant_message(remark, calls), *(call.result(_RESULT) for call in calls)]


def _reads_back(call_format: Format, text: str) -> bool:
    reader = CallReader(call_format, {_FUNCTION.name: Schema.of_arguments(_FUNCTION.parameters)})
    return _CALL in reader.push(text) + reader.finish(has_ended=False)
