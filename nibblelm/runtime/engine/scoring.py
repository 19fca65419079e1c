"""The requests that score given tokens."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from nibblelm.runtime.capacity import require_memory
from nibblelm.runtime.completion import TokenLogprob
from nibblelm.runtime.engine.logit_options import logprob
from nibblelm.runtime.engine.requests import Generation, Request
from nibblelm.runtime.engine.sampler import Sampler
from nibblelm.runtime.machine import memory_limit
from nibblelm.runtime.programs.program import Logits

T = TypeVar("T")


class Scoring(Request, Generic[T]):
    """Collects `score(position, logits)` for every position from `start` on."""

    def __init__(self, tokens: list[int], start: int, score: Callable[[int, Logits], T]) -> None:
        super().__init__(tokens)
        self.scores: list[T] = []
        self.marks = {start}
        self._start = start
        self._score = score

    @property
    def first_wanted(self) -> int:
        return self._start + len(self.scores)

    def accept(self, logits: list[Logits]) -> None:
        new = [self._score(at, row) for at, row in enumerate(logits, self.first_wanted)]
        is_last = self.first_wanted + len(new) == len(self.tokens)
        self.scores += new
        if is_last:
            self.finished = True


def request_logits(
    tokens: list[int], vocab_size: int, start: int
) -> tuple[Request, NDArray[np.float32]]:
    """A request, and the [positions from `start` on, vocabulary] array that it fills."""
    rows = len(tokens) - start
    what, remedy = f"The logits of {rows:,} tokens", "Ask for fewer at a time."
    require_memory(rows * vocab_size * 4, memory_limit(), what, remedy)
    logits = np.empty((rows, vocab_size), np.float32)

    def keep(position: int, row: Logits) -> None:
        logits[position - start] = row

    return Scoring(tokens, start, keep), logits


class ScoredGeneration(Generation):
    """Scores its prompt's own tokens before it samples, so it takes nothing from the cache."""

    prompt_logprobs: list[TokenLogprob]

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        max_length: int,
        stop_ids: frozenset[int],
        top_count: int,
    ) -> None:
        super().__init__(prompt, sampler, max_length, stop_ids)
        self.prompt_logprobs = []
        self._top_count = top_count

    @property
    def first_wanted(self) -> int:
        return super().first_wanted if self.sampled_at else len(self.prompt_logprobs)

    def accept(self, logits: list[Logits]) -> None:
        start = len(self.prompt_logprobs) + 1
        unscored = zip(logits, self.tokens[start : self.prompt_tokens], strict=False)
        new = [logprob(row, token, self._top_count) for row, token in unscored]
        self.prompt_logprobs += new
        if rest := logits[len(new) :]:
            super().accept(rest)
