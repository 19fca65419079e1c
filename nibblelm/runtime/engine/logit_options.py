"""The options logit_bias and logprobs, which are the only ones that a sampler needs NumPy for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nibblelm.errors import NibbleError, OptionError
from nibblelm.runtime.completion import TokenLogprob
from nibblelm.runtime.programs.program import Logits


class LogitBias:
    def __init__(self, biases: Mapping[int | str, float], vocab_size: int) -> None:
        self._ids = np.array([int(token) for token in biases], np.intp)
        self._amounts = np.array(list(biases.values()), np.float32)
        if (highest := self._ids.max()) >= vocab_size:
            raise OptionError(
                f"logit_bias names token {highest}, and this model's ids end at {vocab_size - 1}."
            )

    def add_to(self, logits: Logits) -> None:
        np.asarray(logits)[self._ids] += self._amounts


def log_softmax(row: "bytes | memoryview[Any]") -> NDArray[np.float32]:
    logits = np.frombuffer(row, np.float32)
    if not np.isfinite(highest := logits.max()):
        raise NibbleError(
            "The logits are not finite. Either the model's arithmetic overflowed or the artifact "
            "is damaged: export it again."
        )
    shifted: NDArray[np.float32] = logits - highest
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def logprob(row: "bytes | memoryview[Any]", token: int, top_count: int) -> TokenLogprob:
    scores = log_softmax(row)
    top_count = min(top_count, len(scores))
    top = np.argpartition(-scores, top_count - 1)[:top_count].tolist() if top_count else []
    top.sort(key=lambda other: (-scores[other], other))
    return TokenLogprob(token, float(scores[token]), [(at, float(scores[at])) for at in top])
