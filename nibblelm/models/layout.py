"""What a checkpoint format has to tell about itself."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class StoredTensors:
    shapes: dict[str, Shape]
    read: Callable[[str], Tensor]  # into memory that is freed with the tensor


@dataclass(frozen=True)
class Layout:
    """A format's names for its modules. A tensor is such a name, then `.weight` or `.bias`."""

    embedding: str
    norm: str
    head: str
    layer: str  # goes before each name below, with {} for the index
    attention_norm: str
    q: str
    k: str
    v: str
    out: str
    ffn_norm: str
    gate: str
    up: str
    down: str
    adjacent_rope: bool  # RoPE turns elements 2i and 2i + 1, where ours turns a head's two halves
    attention_bias: bool = False
    ffn_bias: bool = False
