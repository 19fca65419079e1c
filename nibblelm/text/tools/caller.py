"""From a chat with tools to what the runtime needs: a prompt, a constraint and a reader."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from nibblelm.artifact.manifest import TextConfig
from nibblelm.errors import OptionError
from nibblelm.host import native_section
from nibblelm.options import Options
from nibblelm.text.prompts import Prompt, PromptEncoder, is_chat
from nibblelm.text.tokenizer import Tokenizer
from nibblelm.text.tools.offer import offer_of
from nibblelm.text.tools.turn import Turn

if TYPE_CHECKING:
    from nibblelm.text.tools.tool_turn import ToolTemplate


class ToolCaller:
    def __init__(self, prompts: PromptEncoder, tokenizer: Tokenizer, config: TextConfig) -> None:
        self._prompts, self._tokenizer, self._config = prompts, tokenizer, config
        self._templates: dict[bool, ToolTemplate] = {}  # for chats without tools, and with them

    def turn(self, prompt: Prompt, options: Options) -> Turn:
        offer = offer_of(options)
        if offer is None and not self._has_calls_to_fit(prompt, options):
            return Turn(prompt, options, self._prompts)
        if not is_chat(prompt):
            raise OptionError("tools need messages: a raw prompt has no place to show them.")
        if offer and options.choices is not None:
            raise OptionError("choices cannot go with tools: the reply would always be a label.")
        with native_section():
            from nibblelm.text.tools.tool_turn import ToolTemplate

            if (with_tools := offer is not None) not in self._templates:
                parts = self._prompts, self._tokenizer, self._config
                self._templates[with_tools] = ToolTemplate(*parts, with_tools)
        return self._templates[with_tools].turn(prompt, options, offer)

    def _has_calls_to_fit(self, prompt: Prompt, options: Options) -> bool:
        """Whoever hands `tools` to the template itself gets the chat as that renders it."""
        if {**self._config.template_args, **(options.template_args or {})}.get("tools") is not None:
            return False
        return is_chat(prompt) and any(
            isinstance(it, Mapping) and it.get("tool_calls") for it in prompt
        )
