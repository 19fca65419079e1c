"""Storing a matrix that is already quantized, with the codes that it has."""

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.models.grid import Grid, GridMatrix
from nibblelm.quant.codecs import IntegerCodec, ScaleRule
from nibblelm.quant.matrix import BLOCK, QuantizedMatrix
from nibblelm.quant.plan import Format


def holds(format: Format, rule: ScaleRule, grid: Grid, columns: int) -> bool:
    """More bits and smaller groups do no harm, so long as no group spans two of the grid's."""
    if not isinstance(format.codec, IntegerCodec) or format.group_size is None:
        return False
    nests = grid.group_size == columns or grid.group_size % format.group_size == 0
    return nests and format.codec.bits >= grid.bits and (rule.signed or not grid.signed)


def keep(matrix: GridMatrix, format: Format, rule: ScaleRule) -> tuple[QuantizedMatrix, float]:
    """In a format that `holds` it. Also how far storing the scales moved it, as a relative norm."""
    assert isinstance(format.codec, IntegerCodec) and format.group_size is not None
    columns = matrix.codes.shape[1]
    codes = functional.pad(matrix.codes, (0, -columns % BLOCK))
    starts = torch.arange(0, codes.shape[1], format.group_size)
    exact = matrix.scales[:, starts // matrix.grid.group_size]
    stored = rule.storable(exact.abs()).copysign(exact)
    groups = torch.unflatten(codes, 1, (-1, format.group_size))
    groups[exact == 0] = 0  # no stored scale is zero
    lengths = _lengths(groups)
    moved = ((stored - exact) * lengths).norm() / (exact * lengths).norm()
    kept = QuantizedMatrix(codes, stored.to(rule.dtype), format.codec, columns)
    return kept, float(moved.nan_to_num(0))


def keep_rows(
    rounded: QuantizedMatrix, rows: slice, part: GridMatrix, format: Format, rule: ScaleRule
) -> None:
    """Put a part's own codes in place of its rounded ones, if the format holds them."""
    if holds(format, rule, part.grid, rounded.columns):
        kept, _ = keep(part, format, rule)
        rounded.codes[rows], rounded.scales[rows] = kept.codes, kept.scales


def _lengths(groups: Tensor) -> Tensor:
    return torch.cat([rows.float().norm(dim=-1) for rows in groups.split(1024)])
