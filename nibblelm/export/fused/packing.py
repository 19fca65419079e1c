"""Matrices to and from the panels that the kernels read. docs/format.md specifies the layout."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nibblelm.quant.matrix import BLOCK, Matrix, QuantizedMatrix
from nibblelm.quant.plan import FLOAT_DTYPES, FLOAT_NAMES

PANEL_ROWS = 32
ENCODINGS = ("int4", "int8", "fp32", "fp16", "bf16")  # operators take the index


@dataclass(frozen=True)
class PackedMatrix:
    panels: Tensor  # uint8 [panels, bytes]
    encoding: int
    group_size: int  # 0 for floats


def pack(matrix: Matrix, *, swiglu: bool = False) -> PackedMatrix:
    if isinstance(matrix, Tensor):
        values = into_panels(pad(matrix, (0, -matrix.shape[1] % BLOCK)), swiglu=swiglu)
        encoding = ENCODINGS.index(FLOAT_NAMES[matrix.dtype])
        return PackedMatrix(_bytes(values.mT).flatten(1), encoding, 0)

    codes = into_panels(matrix.codes, swiglu=swiglu)
    if matrix.bits == 4:
        low, high = (codes + 8).view(torch.uint8).unflatten(2, (-1, 2, 4)).unbind(3)
        codes = (low | high << 4).flatten(2)
    scales = _bytes(into_panels(matrix.scales.to(torch.float16), swiglu=swiglu).mT)
    quads = _bytes(codes.view(torch.int32).mT)  # [panels, quads, 32 rows * 4 bytes]
    groups = torch.cat([scales, quads.view(*scales.shape[:2], -1)], dim=2)
    return PackedMatrix(groups.flatten(1), ENCODINGS.index(f"int{matrix.bits}"), matrix.group_size)


def unpack(packed: PackedMatrix, rows: int, columns: int, *, swiglu: bool = False) -> Matrix:
    name, panels = ENCODINGS[packed.encoding], len(packed.panels)
    if name in FLOAT_DTYPES:
        values = packed.panels.view(FLOAT_DTYPES[name]).view(panels, -1, PANEL_ROWS)
        return from_panels(values.mT, rows, swiglu=swiglu)[:, :columns]

    bits = int(name.removeprefix("int"))
    scale_bytes = 2 * PANEL_ROWS
    groups = packed.panels.view(
        panels, -1, scale_bytes + PANEL_ROWS * packed.group_size * bits // 8
    )
    scales = groups[..., :scale_bytes].view(torch.float16).mT
    quads = groups[..., scale_bytes:].reshape(panels, -1, PANEL_ROWS, 4).transpose(1, 2)
    if bits == 4:
        quads = torch.cat([quads & 15, quads >> 4], dim=3) - 8
    codes = quads.flatten(2).view(torch.int8)
    return QuantizedMatrix(
        from_panels(codes, rows, swiglu=swiglu),
        from_panels(scales, rows, swiglu=swiglu),
        bits,
        columns,
    )


def into_panels(rows: Tensor, *, swiglu: bool) -> Tensor:
    """[rows, n] to [panels, 32, n]. With `swiglu`, each is 16 gate rows and their 16 up rows."""
    parts = torch.unflatten(rows, 0, (2 if swiglu else 1, -1))
    share = PANEL_ROWS // len(parts)
    parts = pad(parts, (0, 0, 0, -parts.shape[1] % share))
    return torch.unflatten(parts, 1, (-1, share)).transpose(0, 1).flatten(1, 2).contiguous()


def from_panels(panels: Tensor, rows: int, *, swiglu: bool) -> Tensor:
    parts = torch.unflatten(panels, 1, (2 if swiglu else 1, -1)).transpose(0, 1).flatten(1, 2)
    return parts[:, : rows // len(parts)].flatten(0, 1)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)
