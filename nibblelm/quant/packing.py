"""Matrices to and from the panels that the kernels read. docs/format.md specifies the layout."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from nibblelm.quant import bit_packing
from nibblelm.quant.codecs import CODECS, FloatCodec, IntegerCodec, IntegerScaleCodec, ScaleRule
from nibblelm.quant.matrix import BLOCK, QuantizedMatrix, RangedMatrix, codec_of

PANEL_ROWS = 32
PANEL_SCALES = ScaleRule(torch.float16, signed=True)
MAX_RANGES = 64  # of one matrix


@dataclass(frozen=True)
class PackedMatrix:
    panels: Tensor  # uint8 [panels, bytes]
    encoding: int  # an index in CODECS
    group_size: int  # 0 for floats


@dataclass(frozen=True)
class PackedRanges:
    panels: Tensor  # uint8 [bytes]: one range's panels after another's
    ranges: Tensor  # int32 [ranges, 3]: each one's panel count, encoding and group size


def pack(
    matrix: QuantizedMatrix | Tensor, *, swiglu: bool = False, panel_rows: int = PANEL_ROWS
) -> PackedMatrix:
    """A table that is only looked up may have panels of one row."""

    def panels_of(rows: Tensor) -> Tensor:
        return into_panels(rows, swiglu=swiglu, panel_rows=panel_rows)

    encoding = CODECS.index(codec_of(matrix))
    if isinstance(matrix, Tensor):
        values = panels_of(pad(matrix, (0, -matrix.shape[1] % BLOCK)))
        return PackedMatrix(_bytes(values.mT).flatten(1), encoding, 0)

    codec, words = matrix.codec, bit_packing.pack_codes(panels_of(matrix.codes), matrix.codec)
    planes = _bytes(words.mT)  # [panels, planes, rows * 4 bytes]
    if isinstance(codec, IntegerScaleCodec):
        assert matrix.row_scales is not None
        row_scales = _bytes(panels_of(matrix.row_scales.to(PANEL_SCALES.dtype)))
        indices = panels_of(bit_packing.multiplier_indices(matrix.scales, codec))
        parts = [row_scales.flatten(1), bit_packing.pack_indices(indices), planes.flatten(1)]
    else:
        scales = _bytes(panels_of(matrix.scales.to(PANEL_SCALES.dtype)).mT)
        parts = [scales, planes.view(*scales.shape[:2], -1)]
    return PackedMatrix(torch.cat(parts, dim=-1).flatten(1), encoding, matrix.group_size)


def unpack(
    packed: PackedMatrix,
    rows: int,
    columns: int,
    *,
    swiglu: bool = False,
    panel_rows: int = PANEL_ROWS,
) -> QuantizedMatrix | Tensor:
    codec, panels = CODECS[packed.encoding], len(packed.panels)
    if isinstance(codec, FloatCodec):
        values = packed.panels.view(codec.dtype).view(panels, -1, panel_rows)
        return from_panels(values.mT, rows, swiglu=swiglu)[:, :columns]

    def rows_of(part: Tensor) -> Tensor:
        return from_panels(part, rows, swiglu=swiglu)

    groups = -(-columns // packed.group_size)
    code_bytes = panel_rows * packed.group_size * codec.bits // 8  # of a group
    if isinstance(codec, IntegerScaleCodec):
        start, end = codec.row_scale_bytes * panel_rows, -groups * code_bytes
        header, indices, planes = packed.panels.tensor_split([start, end], dim=1)
        row_scales = rows_of(header.view(PANEL_SCALES.dtype)[..., None]).float()
        scales = bit_packing.unpack_multipliers(indices, groups, codec)
    else:
        header, planes = packed.panels.view(panels, groups, -1).tensor_split([-code_bytes], dim=2)
        row_scales, scales = None, header.view(PANEL_SCALES.dtype).mT
    # A copy, since the planes of a one-row panel are not aligned for words.
    words = planes.clone().reshape(-1).view(torch.int32).view(panels, -1, panel_rows).mT
    codes = bit_packing.unpack_codes(words, codec)
    return QuantizedMatrix(rows_of(codes), rows_of(scales), codec, columns, row_scales)


def pack_ranges(matrix: RangedMatrix) -> PackedRanges:
    sizes = [it.rows for it in matrix.ranges]
    if len(sizes) > MAX_RANGES or 0 in sizes or any(size % PANEL_ROWS for size in sizes[:-1]):
        raise ValueError(f"ranges of {sizes} rows are not up to {MAX_RANGES} runs of whole panels")
    parts = [pack(it) for it in matrix.ranges]
    table = [(len(it.panels), it.encoding, it.group_size) for it in parts]
    panels = torch.cat([it.panels.flatten() for it in parts])
    return PackedRanges(panels, torch.tensor(table, dtype=torch.int32))


def unpack_ranges(packed: PackedRanges, rows: int, columns: int) -> RangedMatrix:
    ranges, rest = [], packed.panels
    for panels, encoding, group_size in packed.ranges.tolist():
        codec = CODECS[encoding]
        assert isinstance(codec, IntegerCodec)
        size = panels * PANEL_ROWS * codec.row_bytes(columns + -columns % BLOCK, group_size)
        own = PackedMatrix(rest[:size].view(panels, -1), encoding, group_size)
        matrix = unpack(own, min(rows, panels * PANEL_ROWS), columns)
        assert isinstance(matrix, QuantizedMatrix)
        ranges.append(matrix)
        rest, rows = rest[size:], rows - matrix.rows
    return RangedMatrix(tuple(ranges))


def into_panels(rows: Tensor, *, swiglu: bool, panel_rows: int = PANEL_ROWS) -> Tensor:
    """[rows, n] to [panels, 32, n]. With `swiglu`, each is 16 gate rows and their 16 up rows."""
    parts = torch.unflatten(rows, 0, (2 if swiglu else 1, -1))
    share = panel_rows // len(parts)
    parts = pad(parts, (0, 0, 0, -parts.shape[1] % share))
    return torch.unflatten(parts, 1, (-1, share)).transpose(0, 1).flatten(1, 2).contiguous()


def from_panels(panels: Tensor, rows: int, *, swiglu: bool) -> Tensor:
    parts = torch.unflatten(panels, 1, (2 if swiglu else 1, -1)).transpose(0, 1).flatten(1, 2)
    return parts[:, : rows // len(parts)].flatten(0, 1)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)
