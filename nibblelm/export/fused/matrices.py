"""Packed matrices as modules of a `fused` graph."""

import torch
from torch import Tensor, nn

from nibblelm.export.fused import operators as ops
from nibblelm.models.weights import Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix, RangedMatrix
from nibblelm.quant.packing import PackedMatrix, into_panels, pack, pack_ranges

_TABLE_ROWS = 2048  # of a per-layer table, rounded at once


class Panels(nn.Module):
    panels: Tensor

    def __init__(self, packed: PackedMatrix) -> None:
        super().__init__()
        self.register_buffer("panels", packed.panels)
        self.encoding, self.group_size = packed.encoding, packed.group_size

    @property
    def arguments(self) -> tuple[Tensor, int, int]:
        return self.panels, self.encoding, self.group_size

    def look_up(self, rows: int, width: int, tokens: Tensor, scale: float) -> Tensor:
        return ops.embedding_v1(rows, width, tokens, *self.arguments, scale)


class RangedPanels(nn.Module):
    panels: Tensor
    ranges: Tensor

    def __init__(self, matrix: RangedMatrix) -> None:
        super().__init__()
        packed = pack_ranges(matrix)
        self.register_buffer("panels", packed.panels)
        self.register_buffer("ranges", packed.ranges)

    def look_up(self, rows: int, width: int, tokens: Tensor, scale: float) -> Tensor:
        return ops.embedding_v2(rows, width, tokens, self.panels, self.ranges, scale)


def panels_of(matrix: Matrix, *, swiglu: bool = False) -> Panels | RangedPanels:
    if not isinstance(matrix, RangedMatrix):
        return Panels(pack(matrix, swiglu=swiglu))
    if len(matrix.ranges) == 1:
        return panels_of(matrix.ranges[0], swiglu=swiglu)
    if swiglu:
        raise ValueError("a gated linear cannot have ranges of rows")
    return RangedPanels(matrix)


class FusedLinear(nn.Module):
    """RMSNorm, the Hadamard transform, the product and the bias, then a gate or the residual."""

    gain: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        linear: Linear[Matrix],
        outputs: int,
        *,
        gain: Tensor | None = None,
        eps: float = 0.0,
        swiglu: bool = False,
        gelu: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.eps, self.swiglu, self.gelu = outputs, eps, swiglu, gelu
        self.weight = panels_of(linear.weight, swiglu=swiglu)
        self.hadamard = 0 if isinstance(linear.weight, Tensor) else linear.weight.hadamard
        bias = linear.bias
        if bias is not None:
            bias = into_panels(bias[:, None], swiglu=swiglu).flatten()
        self.register_buffer("bias", bias)
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, others = self.weight, (self.gain, self.eps, self.bias, residual)
        if isinstance(weight, RangedPanels):
            return ops.linear_v4(
                x, self.outputs, weight.panels, weight.ranges, *others, self.hadamard
            )
        call = (x, self.outputs, self.swiglu, *weight.arguments, *others)
        # A file asks of a runtime no more than it needs.
        if self.gelu:
            return ops.linear_v3(*call, self.hadamard, self.gelu)
        return ops.linear_v2(*call, self.hadamard) if self.hadamard else ops.linear_v1(*call)


def pack_layer_table(weights: Weights[Matrix], progress: Progress) -> Panels:
    """With a panel for each row, so that a token's lookup touches a page or two."""

    def packed(tokens: Tensor) -> PackedMatrix:
        matrix = weights.layer_rows(tokens)
        assert not isinstance(matrix, RangedMatrix)
        return pack(matrix, panel_rows=1)

    tokens = torch.arange(weights.spec.vocab_size)
    first, parts = packed(tokens[:1]), tokens.split(_TABLE_ROWS)
    rows = first.panels.new_empty(len(tokens), first.panels.shape[1])
    for index in progress(len(parts), "Packing the per-layer embedding"):
        rows[parts[index]] = packed(parts[index]).panels
    return Panels(PackedMatrix(rows, first.encoding, first.group_size))
