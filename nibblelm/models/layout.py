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
    qkv_bias: bool = False  # without one on `out`
    ffn_bias: bool = False
    q_norm: str = ""  # these two are read if the spec has `qk_norm`
    k_norm: str = ""
    logit_scale: float = 1.0  # the stored gain of the last norm lacks this factor
