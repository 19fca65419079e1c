"""The parts behind a `Model`, which the server and the command line also drive directly."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from nibblelm.artifact.manifest import Manifest
from nibblelm.host import native_section
from nibblelm.options import Options
from nibblelm.runtime.engine.loop import Engine
from nibblelm.runtime.engine.prefix_cache import BLOCK_TOKENS, CacheScope, common_length
from nibblelm.runtime.engine.requests import Generation
from nibblelm.runtime.engine.sampler import Sampler
from nibblelm.runtime.programs.program import Logits
from nibblelm.runtime.reply import Reply, SampledReply
from nibblelm.text.messages import check_no_json_begun
from nibblelm.text.prompts import Prompt, PromptEncoder, is_chat
from nibblelm.text.reasoning import Phase, ReasoningSplitter, Tags, reasoning_tags
from nibblelm.text.stops import StopFilter, StopLookahead
from nibblelm.text.tokenizer import Detokenizer, Tokenizer, reply_bytes
from nibblelm.text.tools.caller import ToolCaller
from nibblelm.text.tools.turn import Turn

if TYPE_CHECKING:
    from nibblelm.text.constraints.masks import ConstraintCompiler
    from nibblelm.text.labels import LabelSpeller

_RAW_MARKS = (64, 256)  # tokens before the end


@dataclass(frozen=True)
class Responder:
    manifest: Manifest
    context: int
    tokenizer: Tokenizer
    prompts: PromptEncoder
    engine: Engine
    tools: ToolCaller
    _compiler: list[ConstraintCompiler] = field(default_factory=list, init=False, compare=False)
    _speller: list[LabelSpeller] = field(default_factory=list, init=False, compare=False)

    def make_reply(self, prompt: Prompt, options: Mapping[str, Any]) -> Reply:
        return self.make_replies(prompt, options, 1)[0]

    def make_replies(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        count: int,
        cache_scope: CacheScope | None = None,
    ) -> list[Reply]:
        """Check, tokenize and compile all that `count` replies need, without starting them.

        Reply i uses the seed plus i. `Sequence.cache_scope` says whose prefixes they may reuse.
        """
        turn = self.tools.turn(prompt, Options.from_keywords(options))
        prompt, settings = turn.prompt, turn.options
        if "max_new_tokens" not in options and (is_chat(prompt) or settings.constraint):
            settings = replace(settings, max_new_tokens=None)  # these have an end to wait for
        if settings.choices is not None:
            return self._chosen_replies(turn, count, cache_scope)
        ids = turn.encoder.encode(prompt, settings.template_args, settings.continue_final_message)
        if is_chat(prompt) and settings.continue_final_message and settings.json_schema is not None:
            check_no_json_begun(prompt[-1])
        phase = Phase.THOUGHT if self._opens_thought(ids) else Phase.START
        starts_turn = is_chat(prompt) and not settings.continue_final_message
        starts_text = starts_turn or not any(map(self.tokenizer.token_bytes, ids))
        salt = cache_scope.salt if cache_scope else None
        constraint = turn.constraint(
            lambda held: self.constraints().compile(held, phase, starts_text, salt)
        )
        phase = constraint.phase if constraint else phase
        limit = self.context if settings.max_new_tokens is None else int(settings.max_new_tokens)
        text, stops = self.manifest.text, settings.stop_strings
        if not (settings.ignore_eos or turn.has_own_end):
            stops += text.stop_strings
        stop_ids = text.stop_ids if constraint else text.stop_ids + turn.stop_ids
        hidden = self._hidden_tokens() if stops else {}
        lookahead = StopLookahead(stops, hidden, self.tokenizer.token_bytes) if stops else None
        marks = self._marks(turn, ids, cache_scope)
        suppress = partial(_suppress, text.suppressed_ids) if text.suppressed_ids else None
        generation: Callable[..., Generation] = Generation
        if settings.prompt_logprobs:
            with native_section():
                from nibblelm.runtime.engine.scoring import ScoredGeneration  # which loads NumPy

            generation = partial(ScoredGeneration, top_count=int(settings.logprobs or 0))

        def reply(number: int) -> Reply:
            seed = None if settings.seed is None else settings.seed + number
            mask = constraint.masker(len(ids)) if constraint else suppress
            request = generation(
                ids,
                Sampler(replace(settings, seed=seed), len(ids), self.manifest.vocab_size, mask),
                max_length=min(len(ids) + limit, self.context),
                stop_ids=frozenset(() if settings.ignore_eos else stop_ids),
            )
            request.cache_scope, request.lookahead = cache_scope, lookahead
            request.marks = marks.copy()
            return SampledReply(
                self.engine,
                request,
                Detokenizer(self.tokenizer, starts_text, turn.hidden_markers),
                ReasoningSplitter(phase, self._tags),
                StopFilter(stops, hidden),
                turn.reader(),
            )

        return [reply(number) for number in range(count)]

    def _chosen_replies(self, turn: Turn, count: int, scope: CacheScope | None) -> list[Reply]:
        with native_section():
            from nibblelm.runtime.chosen_reply import ChosenReply
            from nibblelm.text.labels import LabelSpeller

        # A label is scored at once, so a reasoning model is told not to think, or has its say cut.
        prompt, settings = turn.prompt, turn.options
        if is_chat(prompt):
            arguments = {"enable_thinking": False, **(settings.template_args or {})}
            settings = replace(settings, template_args=arguments)
        ids = turn.encoder.encode(prompt, settings.template_args, settings.continue_final_message)
        if self._opens_thought(ids):
            ids += self.tokenizer.encode(f"\n{self._tags.closing}\n\n")
        elif len(ids) > 1 and self.tokenizer.token_bytes(ids[-1]) == b" ":
            ids.pop()  # models know a space as the start of the next word, and not on its own
        if not self._speller:
            self._speller[:] = [LabelSpeller(self.tokenizer, self.manifest.vocab_size)]
        labels = (speller := self._speller[0]).spellings(settings.choices or ())
        self.prompts.check_ids(ids, reserve=max(map(len, labels)))
        marks = self._marks(replace(turn, options=settings), ids, scope)
        return [ChosenReply(self.engine, speller, ids, labels, marks, scope) for _ in range(count)]

    @property
    def _tags(self) -> Tags:
        return reasoning_tags(self.manifest.text)

    def _marks(self, turn: Turn, ids: list[int], scope: CacheScope | None) -> set[int]:
        """Where a later prompt is likely to part from this one."""
        marks = [len(ids) - 1]
        if self.engine.saves_states:  # raw text does not show where its question starts
            marks += [len(ids) - back for back in _RAW_MARKS if back < len(ids)]
        if self.engine.takes_snapshots and is_chat(turn.prompt):
            others = turn.encoder.likely_followers(turn.prompt, turn.options.template_args)
            marks = [common_length(ids[:-1], other) for other in others] or marks
        if scope or self.engine.saves_states:  # other requests and processes reuse whole blocks
            return {mark - mark % BLOCK_TOKENS for mark in marks}
        return set(marks)

    def _hidden_tokens(self) -> dict[str, int]:
        controls = self.tokenizer.control_ids.items()
        return {it: token for it, token in controls if not reply_bytes(self.tokenizer, token)}

    def _opens_thought(self, ids: list[int]) -> bool:
        """Some templates write the opening tag themselves, and a line break after it."""
        tag = self._tags.opening
        ending = map(Detokenizer(self.tokenizer, starts_text=False).push, ids[-len(tag) - 2 :])
        return "".join(ending).rstrip().endswith(tag.rstrip())

    def constraints(self) -> ConstraintCompiler:
        """Made at first use. Python 3.11's cached_property holds a lock, which a fork may copy."""
        if not self._compiler:
            with native_section():
                from nibblelm.text.constraints.masks import ConstraintCompiler

            vocab_size, stop_ids = self.manifest.vocab_size, self.manifest.text.stop_ids
            self._compiler[:] = [
                ConstraintCompiler(self.tokenizer, vocab_size, stop_ids, self._tags)
            ]
        return self._compiler[0]


def _suppress(ids: tuple[int, ...], logits: Logits, tokens: list[int]) -> None:
    for token in ids:
        logits[token] = -math.inf
