"""A decoder's weights, handed out a layer at a time.

`M` is how a matrix is held: a float tensor in a checkpoint, codes and scales once quantized.
Matrices are [outputs, inputs]. Gains and biases are always float32.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from nibblelm.models.spec import ModelSpec

M = TypeVar("M", covariant=True)
N = TypeVar("N")


@dataclass(frozen=True)
class Linear(Generic[M]):
    weight: M
    bias: Tensor | None = None


@dataclass(frozen=True)
class Layer(Generic[M]):
    index: int
    attention_norm: Tensor
    qkv: Linear[M]  # the rows of q, then k, then v
    out: Linear[M]
    ffn_norm: Tensor
    gate_up: Linear[M]  # the rows of gate, then up
    down: Linear[M]
    q_norm: Tensor | None = None  # [head_dim], if the spec has `qk_norm`
    k_norm: Tensor | None = None

    def linears(self) -> dict[str, Linear[M]]:
        """By the names that manifests use, in the order that they run."""
        return {"qkv": self.qkv, "out": self.out, "gate_up": self.gate_up, "down": self.down}

    def with_linears(self, linears: Mapping[str, Linear[N]]) -> "Layer[N]":
        parts: dict[str, Any] = {**vars(self), **linears}
        return Layer(**parts)


@dataclass(frozen=True)
class Head(Generic[M]):
    norm: Tensor
    weight: M | None  # None when the embedding table serves as the head


@dataclass(frozen=True)
class TableBasis:
    """The [dim, dim] float linears that let a tied table lie in a basis of its own."""

    to_stream: Tensor  # after the lookup
    to_head: Tensor  # after the final norm


class Weights(Protocol[M]):
    """Each call may load or compute its result anew, so callers decide what stays in memory."""

    @property
    def spec(self) -> ModelSpec: ...

    def embedding(self) -> M: ...

    def layer(self, index: int) -> Layer[M]: ...

    def head(self) -> Head[M]: ...

    def table_basis(self) -> TableBasis | None: ...


def is_finite(tensor: Tensor) -> bool:
    """A NaN spreads to both extremes, so this finds it without a mask of the tensor's size."""
    return all(extreme.isfinite() for extreme in tensor.aminmax())
