"""Where a checkpoint keeps each of our tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from nibblelm.models.mixers.mixer import Mixer
from nibblelm.models.spec import Block


@dataclass(frozen=True)
class Layout:
    """Its names for its modules. A tensor is such a name, then `.weight` or `.bias`."""

    embedding: str
    norm: str
    head: str
    layer: str  # goes before each of `modules`, with {} for the index
    modules: Mapping[str, str]  # for each mixer's "KIND_norm", its gains and its linears' parts
    # Puts the rows of a mixer's part in our order.
    reorder: Callable[[Tensor, Mixer, str], Tensor] = lambda rows, mixer, part: rows
    logit_scale: float = 1.0  # the stored gain of the last norm lacks this factor

    def module(self, block: Block[Mixer], part: str) -> str:
        return self.layer.format(block.layer) + self.modules[part]
