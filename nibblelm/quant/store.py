"""Quantized weights kept on disk, so that they are rounded once and read many times."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Head, Layer, Linear, TableBasis, Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix, QuantizedMatrix


@dataclass(frozen=True)
class WeightStore:
    """A `Weights[Matrix]` with a file for each part."""

    spec: ModelSpec
    folder: Path

    def save(
        self, part: str, value: Matrix | Layer[Matrix] | Head[Matrix] | TableBasis | None
    ) -> None:
        with (self.folder / part).open("wb") as file:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # torch hides a full disk behind an error of its own
                raise (error.__context__ or error) from None

    def save_all(self, weights: Weights[Matrix], progress: Progress) -> None:
        self.save("embedding", weights.embedding())
        self.save("head", weights.head())
        self.save("table_basis", weights.table_basis())
        for index in progress(self.spec.n_layers, "Rounding layers"):
            self.save(f"layers.{index}", weights.layer(index))

    def embedding(self) -> Matrix:
        embedding: Matrix = self._load("embedding")
        return embedding

    def layer(self, index: int) -> Layer[Matrix]:
        layer: Layer[Matrix] = self._load(f"layers.{index}")
        return layer

    def head(self) -> Head[Matrix]:
        head: Head[Matrix] = self._load("head")
        return head

    def table_basis(self) -> TableBasis | None:
        basis: TableBasis | None = self._load("table_basis")
        return basis

    def _load(self, part: str) -> Any:
        with torch.serialization.safe_globals([Head, Layer, Linear, QuantizedMatrix, TableBasis]):
            return torch.load(self.folder / part, weights_only=True, mmap=True)
