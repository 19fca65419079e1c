"""What the engine serves, and the usual kind of it: a request for new tokens.

Ctrl-C may land after any call, in a thread that is serving another's request. So `accept` changes
what the scheduler sees only in statements that make no calls, and can be repeated.
"""

from abc import ABC, abstractmethod
from time import perf_counter

from nibblelm.runtime.completion import TokenLogprob
from nibblelm.runtime.engine.sampler import Sampler
from nibblelm.runtime.engine.sequence import Sequence
from nibblelm.runtime.programs.program import Logits
from nibblelm.text.stops import StopLookahead


class Request(Sequence, ABC):
    error: Exception | None = None

    @abstractmethod
    def accept(self, logits: list[Logits]) -> None:
        """Take the logits of the positions from `first_wanted` on."""

    def fail(self, error: Exception) -> None:
        self.error, self.finished = error, True


class Generation(Request):
    """Samples until it meets a stop id or holds `max_length` tokens, the prompt's included.

    With no room for a new token it still reads the prompt, which warms the cache.
    """

    def __init__(
        self, prompt: list[int], sampler: Sampler, max_length: int, stop_ids: frozenset[int]
    ) -> None:
        super().__init__(prompt.copy())
        self.prompt_tokens = len(prompt)
        self.marks = {len(prompt) - 1}
        self.stop_ids = stop_ids
        self.sampled_at: list[float] = []  # the time of each new token, or of the lack of one
        self.logprobs = sampler.logprobs  # filled ahead of `tokens`
        self.prompt_logprobs: list[TokenLogprob] | None = None
        self.lookahead: StopLookahead | None = None  # if its reader has stop strings
        self._sampler = sampler
        self._max_length = max_length

    @property
    def room(self) -> int:
        """How many more tokens it may have."""
        return self._max_length - len(self.tokens)

    def set_draft(self, draft: list[int]) -> None:
        """It ends short of any stop string, so that no more is cached than without it."""
        self.draft = self.lookahead.before_stop(self.tokens, draft) if self.lookahead else draft

    def accept(self, logits: list[Logits]) -> None:
        """Each row but the first follows a draft token, and counts only if that was sampled."""
        self._extend(logits[0])
        for row in range(1, len(logits)):
            if self.finished or self.tokens[-1] != self.draft[row - 1]:
                break
            self._extend(logits[row])

    def _extend(self, logits: Logits) -> None:
        new = [self._sampler.sample(logits, self.tokens)] if self.room else []
        is_last = self.room <= 1 or new[0] in self.stop_ids
        self.sampled_at += [perf_counter()]
        self.tokens += new
        if is_last:
            self.finished = True
