"""A matrix as an artifact stores it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibblelm.quant.codecs import Codec, IntegerCodec, float_codec

BLOCK = 32
"""Widths are padded to a multiple of this, and every group is a whole number of blocks."""


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight[row, column] = codes[row, column] * scales[row, column // group_size]"""

    codes: Tensor  # int8 [rows, padded columns]
    scales: Tensor  # [rows, groups]
    codec: IntegerCodec
    columns: int  # before padding

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        groups = torch.unflatten(self.codes, 1, (-1, self.group_size))
        return (groups * self.scales.float()[..., None]).flatten(1)[:, : self.columns]


Matrix = QuantizedMatrix | Tensor
"""A tensor here is float32, float16 or bfloat16, and is stored as it is."""


def codec_of(matrix: Matrix) -> Codec:
    return float_codec(matrix.dtype) if isinstance(matrix, Tensor) else matrix.codec


def as_float(matrix: Matrix) -> Tensor:
    return matrix.float() if isinstance(matrix, Tensor) else matrix.dequantize()


def select_rows(matrix: Matrix, rows: Tensor | slice) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[rows]
    return replace(matrix, codes=matrix.codes[rows], scales=matrix.scales[rows])
