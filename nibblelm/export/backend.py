"""What export asks of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nibblelm.models.weights import Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix, ScaleRule


@dataclass(frozen=True)
class WrittenProgram:
    features: frozenset[str]  # what a runtime needs for it, beyond what the formats imply
    max_step_tokens: int
    matrix_bytes: dict[str, int]


@dataclass(frozen=True)
class Backend:
    name: str
    scales: ScaleRule
    activations: str  # in words, for the manifest
    round_activations: Callable[[Tensor], Tensor]
    write_program: Callable[[Weights[Matrix], Path, Progress], WrittenProgram]
