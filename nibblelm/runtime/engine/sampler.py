"""From a row of logits to the next token."""

import random
from collections.abc import Callable, Mapping
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from nibblelm._native import sample as sample_row
from nibblelm.errors import NibbleError, OptionError
from nibblelm.options import Options
from nibblelm.runtime.completion import TokenLogprob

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
        self._presence = float(options.presence_penalty)
        self._frequency = float(options.frequency_penalty)
        self._bias = _bias(options.logit_bias, vocab_size) if options.logit_bias else None
        self._top_count = min(int(options.logprobs or 0), vocab_size)
        # One for each new token, if they were asked for.
        self.logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []

    def sample(self, logits: NDArray[np.float32], tokens: list[int]) -> int:
        """The token that follows `tokens`. Overwrites `logits`."""
        untouched = logits if self.logprobs is None else logits.copy()
        if self._penalizes:
            self._penalize(logits, tokens)
        if self._presence or self._frequency:
            written = np.array(tokens[self._prompt_tokens :], np.intp)
            ids, counts = np.unique(written, return_counts=True)
            logits[ids] -= self._presence + self._frequency * counts
        if self._bias is not None:
            logits[self._bias[0]] += self._bias[1]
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
        if self.logprobs is not None:
            self.logprobs[index:] = [_logprob(untouched, token, self._top_count)]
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


def _bias(
    biases: Mapping[int | str, float], vocab_size: int
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    ids = np.array([int(token) for token in biases], np.intp)
    if ids.max() >= vocab_size:
        raise OptionError(
            f"logit_bias names token {ids.max()}, and this model's ids end at {vocab_size - 1}."
        )
    return ids, np.array(list(biases.values()), np.float32)


def _logprob(logits: NDArray[np.float32], token: int, top_count: int) -> TokenLogprob:
    shifted = logits - logits.max()
    scores = shifted - np.log(np.exp(shifted).sum())
    top = np.argpartition(-scores, top_count - 1)[:top_count].tolist() if top_count else []
    top.sort(key=lambda other: (-scores[other], other))
    return TokenLogprob(token, float(scores[token]), [(at, float(scores[at])) for at in top])
