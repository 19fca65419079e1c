"""From a row of logits to the next token."""

import random
from collections.abc import Callable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from nibblelm._native import sample as sample_row
from nibblelm.errors import NibbleError
from nibblelm.runtime.options import Options

Mask = Callable[[NDArray[np.float32], list[int]], None]  # sets forbidden logits to -inf


class Sampler:
    """Serves one sequence. Asked twice about one position it answers alike, so steps can repeat."""

    def __init__(
        self, options: Options, prompt_tokens: int, vocab_size: int, mask: Mask | None = None
    ) -> None:
        self._mask = mask
        self._filters = (
            float(options.temperature),
            min(int(options.top_k), vocab_size),
            float(options.top_p),
            float(options.min_p),
        )
        seed = None if options.seed is None else int(options.seed)
        self._draws = iter(random.Random(seed).random, None)
        self._uniforms: list[float] = []  # one for each new token
        self._prompt_tokens = prompt_tokens
        self._penalty = np.float32(options.repetition_penalty)
        self._penalizes = options.repetition_penalty != 1
        self._seen = np.empty(0, np.intp)  # the distinct ids among the first `_counted` tokens
        self._counted = 0

    def sample(self, logits: NDArray[np.float32], tokens: list[int]) -> int:
        """The token that follows `tokens`. Overwrites `logits`."""
        if self._penalizes:
            self._penalize(logits, tokens)
        if self._mask is not None:
            self._mask(logits, tokens)
        index = len(tokens) - self._prompt_tokens
        self._uniforms.extend(islice(self._draws, index + 1 - len(self._uniforms)))
        token: int = sample_row(logits, *self._filters, self._uniforms[index])
        if token < 0:
            raise NibbleError(
                f"The logits after {len(tokens)} tokens are not finite. Either the model's "
                "arithmetic overflowed or the artifact is damaged: export it again."
            )
        return token

    def _penalize(self, logits: NDArray[np.float32], tokens: list[int]) -> None:
        if not self._counted:
            self._seen = np.array(list(set(tokens)), np.intp)
        else:
            for token in tokens[self._counted :]:
                if token not in self._seen:
                    self._seen = np.append(self._seen, token)
        self._counted = len(tokens)
        scores = logits[self._seen]
        logits[self._seen] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)
