"""What ExecuTorch and XNNPACK call each of our integer codecs, and how they store it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
from torch import Tensor

from nibblelm.quant.codecs import INT4, INT8
from nibblelm.quant.matrix import QuantizedMatrix


class Encoding(NamedTuple):
    lookup: str  # the operator that reads an embedding table
    datatype: str  # of a linear
    scale_type: torch.dtype
    quantization: Callable[[QuantizedMatrix, int], Any]  # given the index of its stored scales
    pack: Callable[..., Tensor]  # codes to bytes, in the order that `first_is_low` says


def _by_group(matrix: QuantizedMatrix, scales: int) -> Any:
    assert matrix.scales.dtype == torch.bfloat16  # the codes were rounded against them as they are
    return xnn.PerChannelGroupQuant(
        [], 0, matrix.group_size, scale_buffer_idx=scales, num_scales=matrix.scales.numel()
    )


def _by_row(matrix: QuantizedMatrix, scales: int) -> Any:
    assert matrix.scales.numel() == len(matrix.codes)
    return xnn.PerChannelQuant([], 0, scales, len(matrix.codes))


def _two_to_a_byte(codes: Tensor, first_is_low: bool) -> Tensor:
    """Each is stored as a number from 0."""
    first, second = ((codes[:, at::2] - INT4.lowest).byte() for at in (0, 1))
    return first | second << 4 if first_is_low else second | first << 4


ENCODINGS = {
    INT4: Encoding("embedding_4bit", "qbint4", torch.bfloat16, _by_group, _two_to_a_byte),
    INT8: Encoding("embedding_byte", "qcint8", torch.float32, _by_row, lambda codes, **_: codes),
}
