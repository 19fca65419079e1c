"""Matrices that arrive already quantized, as quantization-aware training leaves them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor

Rows = Tensor | slice


@dataclass(frozen=True)
class Grid:
    """The values that a matrix's weights can take: symmetric codes times each group's scale."""

    bits: int
    group_size: int  # any number that divides the row
    signed: bool = False  # whether any scale is negative


@dataclass(frozen=True)
class GridMatrix:
    """weight[row, column] = codes[row, column] * scales[row, column // group_size]"""

    codes: Tensor  # int8 [rows, columns]
    scales: Tensor  # fp32 [rows, groups]
    bits: int

    @property
    def grid(self) -> Grid:
        group_size = self.codes.shape[1] // self.scales.shape[1]
        return Grid(self.bits, group_size, signed=bool(self.scales.min() < 0))

    def dequantize(self) -> Tensor:
        groups = torch.unflatten(self.codes, 1, (self.scales.shape[1], -1))
        return (groups * self.scales[..., None]).flatten(1)

    def map_rows(self, reorder: Callable[[Tensor], Tensor]) -> "GridMatrix":
        return replace(self, codes=reorder(self.codes), scales=reorder(self.scales))


def stack(parts: Sequence[GridMatrix]) -> GridMatrix:
    """One above the other, on the coarsest grid that holds them all."""
    sizes = [part.grid.group_size for part in parts]
    scales = [
        part.scales.repeat_interleave(size // gcd(*sizes), dim=1)
        for part, size in zip(parts, sizes, strict=True)
    ]
    codes = torch.cat([part.codes for part in parts])
    return GridMatrix(codes, torch.cat(scales), max(part.bits for part in parts))
