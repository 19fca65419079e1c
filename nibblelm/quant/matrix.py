"""A matrix as an artifact stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibblelm.quant.codecs import Codec, IntegerCodec, float_codec
from nibblelm.quant.hadamard import hadamard

BLOCK = 32
"""Widths are padded to a multiple of this, and every group is a whole number of blocks."""


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is its code times its group's scale, and times its row's if the codec has one.

    With `hadamard`, the rows went through that transform before they were rounded, so a kernel must
    put its inputs through it too.
    """

    codes: Tensor  # int8 [rows, padded columns]
    scales: Tensor  # [rows, groups]
    codec: IntegerCodec
    columns: int  # before padding
    row_scales: Tensor | None = None  # [rows, 1]
    hadamard: int = 0

    @property
    def rows(self) -> int:
        return len(self.codes)

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        """The weights for inputs that have been through no transform."""
        scales = self.scales.float() * (1 if self.row_scales is None else self.row_scales)
        groups = torch.unflatten(self.codes, 1, (-1, self.group_size))
        return hadamard((groups * scales[..., None]).flatten(1)[:, : self.columns], self.hadamard)


@dataclass(frozen=True)
class RangedMatrix:
    """Consecutive ranges of rows, each with a codec and a group size of its own.

    To be stored, every range but the last must be whole panels.
    """

    ranges: tuple[QuantizedMatrix, ...]

    def __post_init__(self) -> None:
        if len({(it.columns, it.hadamard) for it in self.ranges}) != 1:
            raise ValueError("a matrix's ranges must have the same columns and Hadamard transform")

    @property
    def rows(self) -> int:
        return sum(it.rows for it in self.ranges)

    @property
    def columns(self) -> int:
        return self.ranges[0].columns

    @property
    def hadamard(self) -> int:
        return self.ranges[0].hadamard

    def dequantize(self) -> Tensor:
        return torch.cat([it.dequantize() for it in self.ranges])


Matrix = QuantizedMatrix | RangedMatrix | Tensor
"""A tensor here is float32, float16 or bfloat16, and is stored as it is."""


def codec_of(matrix: QuantizedMatrix | Tensor) -> Codec:
    return float_codec(matrix.dtype) if isinstance(matrix, Tensor) else matrix.codec


def ranges_of(matrix: QuantizedMatrix | RangedMatrix) -> tuple[QuantizedMatrix, ...]:
    return matrix.ranges if isinstance(matrix, RangedMatrix) else (matrix,)


def as_float(matrix: Matrix) -> Tensor:
    return matrix.float() if isinstance(matrix, Tensor) else matrix.dequantize()


def select_rows(matrix: Matrix, rows: Tensor | slice) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[rows]
    if isinstance(matrix, QuantizedMatrix):
        return _select(matrix, rows)

    # Each run of rows from one range becomes a range.
    starts = torch.tensor([0, *(it.rows for it in matrix.ranges[:-1])]).cumsum(0)
    chosen = torch.arange(matrix.rows)[rows]
    owners = torch.bucketize(chosen, starts, right=True) - 1
    run_owners, lengths = owners.unique_consecutive(return_counts=True)
    runs = zip(run_owners.tolist(), (chosen - starts[owners]).split(lengths.tolist()), strict=True)
    ranges = tuple(_select(matrix.ranges[owner], own_rows) for owner, own_rows in runs)
    return RangedMatrix(ranges or (_select(matrix.ranges[0], chosen),))


def concatenate(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """The rows of matrices that differ in nothing else."""
    row_scales = [it.row_scales for it in parts if it.row_scales is not None]
    return replace(
        parts[0],
        codes=torch.cat([it.codes for it in parts]),
        scales=torch.cat([it.scales for it in parts]),
        row_scales=torch.cat(row_scales) if row_scales else None,
    )


def _select(matrix: QuantizedMatrix, rows: Tensor | slice) -> QuantizedMatrix:
    row_scales = None if matrix.row_scales is None else matrix.row_scales[rows]
    return replace(
        matrix, codes=matrix.codes[rows], scales=matrix.scales[rows], row_scales=row_scales
    )
