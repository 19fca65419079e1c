"""What `eval` compares an artifact with on a text: a float model, or another exported file."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from nibblelm.runtime.model import Model


class Reference(Protocol):
    name: str
    vocab_size: int
    context: int

    def tokenize(self, text: str) -> list[int]:
        """With what spells a control token left as text."""

    def logits(self, chunks: NDArray[np.int64], start: int) -> Iterator[NDArray[np.float32]]:
        """For each row of [chunks, T] ids, the [T - start, vocabulary] logits from `start` on."""


class ArtifactReference:
    def __init__(self, name: str, model: Model) -> None:
        self.name, self.vocab_size, self.context = name, model.manifest.vocab_size, model.context
        self._model = model

    def tokenize(self, text: str) -> list[int]:
        return self._model.tokenize(text, literal=True)

    def logits(self, chunks: NDArray[np.int64], start: int) -> Iterator[NDArray[np.float32]]:
        return (self._model.logits(chunk.tolist(), start=start) for chunk in chunks)
