"""The options `tools`, `tool_choice` and `parallel_tool_calls`, checked and in one spelling."""

import json
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from nibblelm.errors import OptionError
from nibblelm.options import Options


class Function(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[\w.-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_tool(self) -> dict[str, Any]:
        """As chat templates expect it. They ask whether a field is defined, so None is left out."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


@dataclass(frozen=True)
class Offer:
    shown: list[Function]  # in the prompt
    callable: list[Function]
    is_forced: bool  # the reply must be a call
    may_repeat: bool


def offer_of(options: Options) -> Offer | None:
    """None if the reply is to call nothing."""
    shown = [_function(tool, number) for number, tool in enumerate(options.tools or ())]
    for name, count in Counter(function.name for function in shown).items():
        if count > 1:
            raise OptionError(f"tools has {count} functions named {name!r}. Rename all but one.")
    choice = "auto" if options.tool_choice is None else options.tool_choice
    if choice == "none" or (choice == "auto" and not shown):
        return None
    chosen, may_repeat = shown, options.parallel_tool_calls
    if choice not in ("auto", "required"):
        name = _chosen_name(choice)
        chosen, may_repeat = [function for function in shown if function.name == name], False
    if not chosen:
        raise OptionError("tool_choice asks for a function that is not in tools.")
    return Offer(shown, chosen, choice != "auto", may_repeat)


def _function(tool: object, number: int) -> Function:
    try:
        plain = json.loads(json.dumps(tool, allow_nan=False))
        return msgspec.convert(_unwrapped(plain), Function)
    except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise OptionError(
            "tools must be functions, each with a name and perhaps a description and parameters. "
            f"Tool {number} is not: {error}."
        ) from None


def _chosen_name(choice: object) -> str:
    match _unwrapped(choice):
        case {"name": str(name)}:
            return name
    raise OptionError(
        "tool_choice must be 'auto', 'none', 'required' or a function such as {'name': 'weather'}, "
        f"not {reprlib.repr(choice)}."
    )


def _unwrapped(tool: object) -> object:
    """OpenAI's chat API puts a function under "function", and its Responses API beside "type"."""
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        return tool
    fields = {key: value for key, value in tool.items() if key != "type"}
    return fields["function"] if fields.keys() == {"function"} else fields
