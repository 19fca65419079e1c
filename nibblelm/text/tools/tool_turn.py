"""A turn in which the model may call tools."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from nibblelm.artifact.manifest import TextConfig
from nibblelm.errors import OptionError
from nibblelm.host import native_section
from nibblelm.options import CONSTRAINTS, Options
from nibblelm.text.constraints.schema.budget import Budget
from nibblelm.text.constraints.schema.keywords import remove_null_keywords
from nibblelm.text.constraints.schema.narrowing import prepared_schema
from nibblelm.text.messages import Message
from nibblelm.text.prompts import PromptEncoder, check_messages
from nibblelm.text.reasoning import Tags, reasoning_tags
from nibblelm.text.tokenizer import Tokenizer, reply_bytes
from nibblelm.text.tools.dialect import Dialect, Listing, dialect_of
from nibblelm.text.tools.history import fitted_chat
from nibblelm.text.tools.offer import Function, Offer
from nibblelm.text.tools.parameters import Schema
from nibblelm.text.tools.reader import CallReader
from nibblelm.text.tools.turn import Turn

T = TypeVar("T")


class ToolTemplate:
    """What is found out once about a model's template and the tokens of its format."""

    def __init__(
        self,
        prompts: PromptEncoder,
        tokenizer: Tokenizer,
        config: TextConfig,
        with_tools: bool,
    ) -> None:
        self._dialect = dialect_of(prompts.template(with_tools))
        self._tags = reasoning_tags(config)
        call_format, ids = self._dialect.format, tokenizer.added_ids
        self._encoder = prompts.reserving(call_format.markers + call_format.endings)
        self._endings = tuple(ids[it] for it in call_format.endings if it in ids)
        self._hidden = {
            marker: ids[marker]
            for marker in call_format.markers
            if marker in ids
            and (ids[marker] in config.stop_ids or not reply_bytes(tokenizer, ids[marker]))
        }

    def turn(self, chat: Sequence[Message], options: Options, offer: Offer | None) -> Turn:
        check_messages(chat)
        shown = offer.shown if offer else []
        for function in shown:
            remove_null_keywords(function.parameters or {})
        messages = fitted_chat(chat, shown, self._dialect)
        if offer is None:
            return Turn(messages, options, self._encoder)
        if self._dialect.listing is Listing.VARIABLE:
            tools = {"tools": [function.as_tool() for function in shown]}
            options = replace(options, template_args={**(options.template_args or {}), **tools})
        parts = messages, options, self._encoder, self._hidden, self._endings
        return ToolTurn(*parts, dialect=self._dialect, offer=offer, tags=self._tags)


class _HeldToCalls(Options):
    """Its `grammar` was made from the tools, so they get the blame for it."""

    constraint = "tools"


@dataclass(frozen=True, kw_only=True)
class ToolTurn(Turn):
    dialect: Dialect
    offer: Offer
    tags: Tags

    @property
    def has_own_end(self) -> bool:
        return self.offer.is_forced or super().has_own_end

    def reader(self) -> CallReader:
        functions = {it.name: Schema.of_arguments(it.parameters) for it in self.offer.callable}
        return CallReader(self.dialect.format, functions)

    def constraint(self, compile_options: Callable[[Options], T]) -> T | None:
        if not self._needs_grammar:
            return super().constraint(compile_options)
        if self.options.ignore_eos:
            raise OptionError("ignore_eos cannot go with these tools, whose calls end a reply.")
        try:
            return compile_options(self._held(free=set()))
        except OptionError:
            if self.offer.is_forced:
                raise
        lenient = [function for function in self.offer.callable if not function.strict]
        with suppress(OptionError):
            return compile_options(self._held(free=_out_of_reach(lenient)))
        super().constraint(compile_options)  # which may be the one at fault
        return compile_options(self._held(free={it.name for it in lenient}))

    @property
    def _needs_grammar(self) -> bool:
        offer, own = self.offer, self.options.constraint
        if offer.is_forced or not offer.may_repeat or any(it.strict for it in offer.callable):
            return True
        # A pattern can describe calls as well as text, and a schema cannot.
        return own == "json_schema" if own else self.dialect.listing is Listing.INSTRUCTIONS

    def _held(self, free: set[str]) -> Options:
        with native_section():
            from nibblelm.text.tools.grammar import call_grammar  # which loads llguidance

        parts = self.dialect.format, self.offer, self.options, self.hidden_markers, self.tags
        try:
            grammar = call_grammar(*parts, free)
        except (TypeError, ValueError, RecursionError) as error:
            raise OptionError(f"tools cannot be used: {error}") from None
        fields: dict[str, Any] = vars(self.options) | dict.fromkeys(CONSTRAINTS)
        return _HeldToCalls(**{**fields, "grammar": grammar})


def _out_of_reach(functions: list[Function]) -> set[str]:
    """The names of those whose schemas cannot be rewritten for llguidance."""
    names, budget = set(), Budget()
    for function in functions:
        try:
            prepared_schema(Schema.of_arguments(function.parameters).root, budget)
        except (TypeError, ValueError, RecursionError):
            names.add(function.name)
    return names
