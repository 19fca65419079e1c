"""A decoder's weights, handed out a layer at a time.

`M` is how a matrix is held: a float tensor in a checkpoint, codes and scales once quantized.
Matrices are [outputs, inputs]. Gains and biases are always float32.
"""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from nibblelm.models.spec import ModelSpec

M = TypeVar("M", covariant=True)


@dataclass(frozen=True)
class Linear(Generic[M]):
    weight: M
    bias: Tensor | None = None


@dataclass(frozen=True)
class Layer(Generic[M]):
    attention_norm: Tensor
    qkv: Linear[M]  # the rows of q, then k, then v
    out: Linear[M]
    ffn_norm: Tensor
    gate_up: Linear[M]  # the rows of gate, then up
    down: Linear[M]


@dataclass(frozen=True)
class Head(Generic[M]):
    norm: Tensor
    weight: M | None  # None when the embedding table serves as the head


class Weights(Protocol[M]):
    """Each call may load or compute its result anew, so callers decide what stays in memory."""

    @property
    def spec(self) -> ModelSpec: ...

    def embedding(self) -> M: ...

    def layer(self, index: int) -> Layer[M]: ...

    def head(self) -> Head[M]: ...
