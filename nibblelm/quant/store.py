"""Quantized weights kept on disk, so that they are rounded once and read many times."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibblelm.models.mixers.mixer import Mixer
from nibblelm.models.spec import Block, ModelSpec
from nibblelm.models.weights import BlockWeights, Head, Linear, TableBasis, Weights
from nibblelm.progress import Progress
from nibblelm.quant.codecs import CODECS
from nibblelm.quant.matrix import Matrix, QuantizedMatrix, RangedMatrix


@dataclass(frozen=True)
class WeightStore:
    """A `Weights[Matrix]` with a file for each part."""

    spec: ModelSpec
    folder: Path
    unsaved: Weights[Matrix] | None = None  # rounds the rows of a per-layer table on request

    def save(self, part: str | Block[Mixer], value: object) -> None:
        with self._path(part).open("wb") as file:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # torch hides a full disk behind an error of its own
                raise (error.__context__ or error) from None

    def save_all(self, weights: Weights[Matrix], progress: Progress) -> None:
        self.save("embedding", weights.embedding())
        self.save("head", weights.head())
        self.save("table_basis", weights.table_basis())
        for block in self.spec.walk(progress, "Rounding layers"):
            self.save(block, weights.block(block))

    def embedding(self) -> Any:
        return self._load("embedding")

    def layer_rows(self, tokens: Tensor) -> Matrix:
        assert self.unsaved is not None
        return self.unsaved.layer_rows(tokens)

    def block(self, block: Block[Mixer]) -> BlockWeights[Matrix]:
        """A program keeps gains and biases. They are copied, or each would keep its file mapped."""
        own = self._load(block)
        linears = {
            name: Linear(it.weight, None if it.bias is None else it.bias.clone())
            for name, it in own.linears.items()
        }
        return BlockWeights(linears, {name: it.clone() for name, it in own.floats.items()})

    def head(self) -> Head[Matrix]:
        head = self._load("head")
        return Head(head.norm.clone(), head.weight)

    def table_basis(self) -> Any:
        return self._load("table_basis")

    def _path(self, part: str | Block[Mixer]) -> Path:
        return self.folder / (part if isinstance(part, str) else part.name_of(part.mixer.kind))

    def _load(self, part: str | Block[Mixer]) -> Any:
        parts = [BlockWeights, Head, Linear, QuantizedMatrix, RangedMatrix, TableBasis]
        with torch.serialization.safe_globals([*parts, *map(type, CODECS)]):
            return torch.load(self._path(part), weights_only=True, mmap=True)
