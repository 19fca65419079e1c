"""Rows of a stored tensor, as floats or as the codes and scales that they are made of."""

import re
from collections.abc import Iterator

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import NDArray
from torch import Tensor

from nibblelm.checkpoints.gguf.header import TensorInfo
from nibblelm.errors import NibbleError
from nibblelm.models.grid import GridMatrix
from nibblelm.models.weights import is_finite

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
# A block of these is an fp16 scale and then 32 symmetric codes, as in our own codecs.
GRID_TYPES = (GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q5_0, GGMLQuantizationType.Q8_0)
GRID_GROUP = 32

_CHUNK_WEIGHTS = 2**21  # decoded at once, which bounds the temporaries and the mapped pages


def require_readable(name: str, info: TensorInfo, where: str) -> None:
    try:
        if info.type not in FLOAT_TYPES:
            dequantize(np.zeros(GGML_QUANT_SIZES[info.type][1], np.uint8), info.type)
    except NotImplementedError:
        raise NibbleError(
            f"{name} of {where} has the type {info.type.name}, which the gguf package cannot "
            "dequantize. Use another file of the model."
        ) from None


def code_bits(kind: GGMLQuantizationType) -> int:
    """Without the scales. Each type's name has the number, as in Q4_K, IQ2_XXS and BF16."""
    return int(re.findall(r"\d+", kind.name)[0])


def read_floats(info: TensorInfo, rows: Tensor) -> Tensor:
    """[rows, columns], in fp32 if the tensor is quantized."""
    result = torch.empty(len(rows), info.shape[-1], dtype=FLOAT_TYPES.get(info.type, torch.float32))
    for chunk, stored in _chunks(info, rows):
        if info.type in FLOAT_TYPES:
            result[chunk] = torch.from_numpy(stored).view(result.dtype)
        else:
            result[chunk] = torch.from_numpy(dequantize(stored, info.type))
    return result


def read_grid(name: str, info: TensorInfo, rows: Tensor) -> GridMatrix:
    """Of one of GRID_TYPES. Under a scale of 1, a block dequantizes to its codes."""
    codes = torch.empty(len(rows), info.shape[-1], dtype=torch.int8)
    scales = torch.empty(len(rows), info.shape[-1] // GRID_GROUP)
    for chunk, stored in _chunks(info, rows):
        blocks = stored.view(np.float16).reshape(len(stored), scales.shape[1], -1)
        scales[chunk] = torch.from_numpy(blocks[..., 0])
        blocks[..., 0] = 1
        codes[chunk] = torch.from_numpy(dequantize(stored, info.type))
    if not is_finite(scales):
        raise NibbleError(f"{name} of {info.path} holds NaN or infinity: it is damaged.")
    return GridMatrix(codes, scales, code_bits(info.type))


def _chunks(info: TensorInfo, rows: Tensor) -> Iterator[tuple[slice, NDArray[np.uint8]]]:
    """Copies of the rows' bytes. The file is mapped anew for each, so that its pages leave."""
    step = max(_CHUNK_WEIGHTS // info.shape[-1], 1)
    for start in range(0, len(rows), step):
        mapped = np.memmap(info.path, np.uint8, "r", info.offset, (info.rows, info.row_bytes))
        chunk = slice(start, start + step)
        yield chunk, np.asarray(mapped)[rows[chunk].numpy()]
