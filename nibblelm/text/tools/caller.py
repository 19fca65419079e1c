"""From a chat with tools to what the runtime needs: a prompt, a grammar and a reader."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nibblelm.errors import OptionError
from nibblelm.host import native_section
from nibblelm.options import CONSTRAINTS, Options
from nibblelm.text.prompts import Prompt, is_chat
from nibblelm.text.tools.offer import offer_of
from nibblelm.text.tools.reader import CallReader


@dataclass(frozen=True)
class Turn:
    """A prompt and its options, with the tools worked into them."""

    prompt: Prompt
    options: Options
    reader: Callable[[], CallReader] | None = None


class _HeldToCalls(Options):
    """Its `grammar` was made from the tools, so they get the blame for it."""

    constraint = "tools"


class ToolCaller:
    def turn(self, prompt: Prompt, options: Options) -> Turn:
        if (offer := offer_of(options)) is None:
            return Turn(prompt, options)
        if not is_chat(prompt):
            raise OptionError("tools need messages: a raw prompt has no place to show them.")
        if options.choices is not None:
            raise OptionError("choices cannot go with tools: the reply would always be a label.")
        with native_section():
            from nibblelm.text.tools.grammar import call_grammar

        tools = [function.as_tool() for function in offer.shown]
        options = replace(options, template_args={**(options.template_args or {}), "tools": tools})
        if grammar := call_grammar(offer, options):
            if options.ignore_eos:
                raise OptionError("ignore_eos cannot go with these tools, which end a reply.")
            fields: dict[str, Any] = vars(options) | dict.fromkeys(CONSTRAINTS)
            options = _HeldToCalls(**{**fields, "grammar": grammar})
        return Turn(prompt, options, partial(CallReader, {it.name for it in offer.callable}))
