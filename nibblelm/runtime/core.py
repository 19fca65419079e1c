"""The parts behind a `Model`, which the server and the command line also drive directly."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nibblelm.runtime.engine import Engine
from nibblelm.runtime.manifest import Manifest
from nibblelm.runtime.options import Options
from nibblelm.runtime.prompts import Prompt, PromptEncoder, is_chat
from nibblelm.runtime.reasoning import OPEN, Phase, ReasoningSplitter
from nibblelm.runtime.reply import Reply
from nibblelm.runtime.requests import Generation
from nibblelm.runtime.sampler import Sampler
from nibblelm.runtime.stops import StopFilter
from nibblelm.runtime.tokenizer import Detokenizer, Tokenizer

if TYPE_CHECKING:
    from nibblelm.runtime.constraint import ConstraintCompiler


@dataclass(frozen=True)
class Core:
    manifest: Manifest
    context: int
    tokenizer: Tokenizer
    prompts: PromptEncoder
    engine: Engine

    def make_reply(self, prompt: Prompt, options: Mapping[str, Any]) -> Reply:
        """Check, tokenize and compile all that a reply needs, without starting it."""
        settings = Options.from_keywords(options)
        ids = self.prompts.encode(prompt, settings.template_args)
        phase, mask = Phase.THOUGHT if self._opens_thought(ids) else Phase.START, None
        starts_text = is_chat(prompt) or not any(map(self.tokenizer.token_bytes, ids))
        if settings.constraint:
            mask = self._constraints.compile(settings, len(ids), phase is Phase.THOUGHT).mask
            # The text must be all that matched, unless a grammar lets it open with a thought.
            if phase is Phase.START and settings.grammar is None:
                phase, starts_text = Phase.ANSWER, False
        limit = self.context if settings.max_new_tokens is None else int(settings.max_new_tokens)
        request = Generation(
            ids,
            Sampler(settings, len(ids), self.manifest.vocab_size, mask),
            max_length=min(len(ids) + limit, self.context),
            stop_ids=frozenset(() if settings.ignore_eos else self.manifest.text.stop_ids),
        )
        return Reply(
            self.engine,
            request,
            Detokenizer(self.tokenizer, starts_text),
            ReasoningSplitter(phase),
            StopFilter(settings.stop_strings),
        )

    def _opens_thought(self, ids: list[int]) -> bool:
        """Some templates write the opening tag themselves, and a line break after it."""
        ending = map(Detokenizer(self.tokenizer, starts_text=False).push, ids[-len(OPEN) - 2 :])
        return "".join(ending).rstrip().endswith(OPEN)

    @cached_property
    def _constraints(self) -> ConstraintCompiler:
        from nibblelm.runtime.constraint import ConstraintCompiler

        manifest = self.manifest
        return ConstraintCompiler(self.tokenizer, manifest.vocab_size, manifest.text.stop_ids)
