"""Keeping a reply within a JSON schema, a regular expression or a grammar, through llguidance."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from nibblelm.errors import NibbleError, OptionError
from nibblelm.host import blaming, native_section
from nibblelm.options import Options
from nibblelm.text.constraints import grammar_trial
from nibblelm.text.constraints.grammar import source_of, spaced_grammar
from nibblelm.text.constraints.large_stack import call_in_thread
from nibblelm.text.constraints.matchers import STACK_BYTES, CompiledGrammar, TokenSet, Vocabulary
from nibblelm.text.constraints.repeats import JsonTokens, RepeatWatch
from nibblelm.text.reasoning import THINK, Phase, Tags
from nibblelm.text.tokenizer import Tokenizer, reply_bytes

T = TypeVar("T")

MAX_GAP_TOKENS = 4  # of whitespace after a thought, or a small model may write nothing else
_CACHED_GRAMMARS = 8


class Constraint:
    """What the replies to one prompt may write, given how their text will be read."""

    def __init__(
        self,
        grammar: CompiledGrammar,
        vocabulary: Vocabulary,
        phase: Phase,
        drops_space: bool,
        continues_text: bool,
        json_tokens: JsonTokens | None,
    ) -> None:
        self.grammar, self.vocabulary, self.json_tokens = grammar, vocabulary, json_tokens
        first = grammar.first_tokens
        # The text must be all that matched, unless a grammar lets it open with a thought.
        may_open_thought = (first & (vocabulary.starts_tag | vocabulary.starts_blank)).any()
        is_lark = grammar.option in ("grammar", "tools")
        if phase is Phase.START and not (is_lark and may_open_thought):
            # After "Answer:" a model says " yes". If no match has that space, the reader drops it.
            has_gap = continues_text and not (first & vocabulary.starts_blank).any()
            phase = Phase.GAP if has_gap else Phase.ANSWER
        self.phase = phase  # the one that a reply's reader must start in
        self.drops_space = drops_space or phase in (Phase.THOUGHT, Phase.GAP)
        if self.drops_space:
            first = np.where(vocabulary.spaced, grammar.spaced_first_tokens, first)
        if phase is Phase.THOUGHT:
            first &= ~(vocabulary.blank | vocabulary.indented)
            if not first.any():
                raise grammar.refusal("whitespace at its start is dropped after a thought.")
        self.first_tokens: TokenSet = first

    def masker(self, prompt_tokens: int) -> Callable[[memoryview[Any], list[int]], None]:
        return _Masker(self, prompt_tokens).mask


class _Masker:
    """Masks one sequence's logits. Like a sampler, it may be asked twice about one position."""

    def __init__(self, constraint: Constraint, prompt_tokens: int) -> None:
        self._constraint = constraint
        self._start = prompt_tokens  # where the constrained text begins, as far as is known
        has_thought = constraint.phase is Phase.THOUGHT
        self._thought_end = b"" if has_thought else None  # its last bytes, while it is open
        self._gap_left = MAX_GAP_TOKENS if has_thought else 0
        grammar, json_tokens = constraint.grammar, constraint.json_tokens
        in_grammar = grammar.option != "json_schema"
        self._watch = json_tokens and RepeatWatch(grammar.watched, in_grammar, json_tokens)

    def mask(self, row: memoryview[Any], tokens: list[int]) -> None:
        logits = np.asarray(row)
        constraint, vocabulary = self._constraint, self._constraint.vocabulary
        self._skip_thought_and_gap(tokens)
        if self._thought_end is not None:
            for tag_start, overrunning in vocabulary.overrunning.items():
                if self._thought_end.endswith(tag_start):
                    logits[overrunning] = -np.inf  # what they add after the tag would be unchecked
            return
        if written := tokens[self._start :]:
            if not (constraint.drops_space and vocabulary.spaced[written[0]]):
                written.insert(0, vocabulary.space)
            allowed = constraint.grammar.next_tokens(self, written)
        elif self._gap_left:
            allowed = constraint.first_tokens | vocabulary.blank
        else:
            allowed = constraint.first_tokens
        if self._watch:
            allowed = self._watch.without_repeats(allowed, tokens[self._start :])
            if not allowed.any():
                raise constraint.grammar.refusal("the reply can go on only by repeating an item.")
        np.putmask(logits, ~allowed, -np.inf)

    def _skip_thought_and_gap(self, tokens: list[int]) -> None:
        vocabulary, close = self._constraint.vocabulary, self._constraint.vocabulary.closing
        while self._start < len(tokens):
            token = tokens[self._start]
            if self._thought_end is not None:
                text = self._thought_end + vocabulary.pieces[token]
                end = None if close in text else text[-len(close) :]
                self._thought_end, self._start = end, self._start + 1
            elif self._gap_left and vocabulary.blank[token]:
                self._gap_left, self._start = self._gap_left - 1, self._start + 1
            else:
                return


class ConstraintCompiler:
    """Indexes a vocabulary once, for all of a model's constraints."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, stop_ids: tuple[int, ...], tags: Tags = THINK
    ) -> None:
        if not stop_ids:
            raise OptionError("This model has no stop token to end a constrained reply with.")
        pieces = [reply_bytes(tokenizer, token) for token in range(vocab_size)]
        self._adds_first_space = tokenizer.adds_first_space
        self._vocabulary = _off_thread(lambda: Vocabulary(pieces, stop_ids, tags.closing))
        self._json_tokens = cache(partial(JsonTokens, self._vocabulary.pieces))
        self._compiled = lru_cache(_CACHED_GRAMMARS)(partial(_compile, self._vocabulary))

    def compile(
        self, options: Options, phase: Phase, starts_text: bool, cache_scope: Hashable = None
    ) -> Constraint:
        """Scopes share no compilations, or a quick answer would tell what another had asked."""

        def grammar_or_refusal() -> CompiledGrammar | str:
            try:
                return self._compiled(options.constraint, source_of(options), cache_scope)
            except (TypeError, ValueError, RecursionError) as error:
                return f"{options.constraint} cannot be used: {error}"

        grammar = _off_thread(grammar_or_refusal)
        if isinstance(grammar, str):
            raise OptionError(grammar)
        grammar.wasted_seconds = 0
        drops_space = starts_text and self._adds_first_space
        json_tokens = self._json_tokens() if grammar.watched else None
        return Constraint(
            grammar, self._vocabulary, phase, drops_space, not starts_text, json_tokens
        )


def _compile(
    vocabulary: Vocabulary, option: str, source: str, _cache_scope: Hashable
) -> CompiledGrammar | str:
    """A refusal is returned, so that it is cached too: it may have taken seconds."""
    try:
        grammar, watched = spaced_grammar(option, source)
    except ValueError as error:
        return f"{option} cannot be used: {error}"
    if not grammar_trial.fits_limits(grammar, len(vocabulary.pieces)):
        return (
            f"{option} cannot be used: compiling it is over the limit of "
            f"{grammar_trial.MAX_SECONDS} seconds or {grammar_trial.MAX_HEAP_BYTES >> 20} MiB. "
            "Use fewer optional parts in a row, and fewer nested alternatives."
        )
    try:
        with native_section():
            return CompiledGrammar(option, grammar, watched, vocabulary)
    except OptionError as error:
        return str(error)


def _off_thread(function: Callable[[], T]) -> T:
    return call_in_thread(blaming(_no_trial, OSError)(function), STACK_BYTES)


def _no_trial(cause: str) -> NibbleError:
    return NibbleError(
        f"The process that tries out a constraint cannot be started ({cause}). Check that "
        "the system has memory and processes to spare, and that sys.executable is Python."
    )
