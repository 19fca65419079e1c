"""Codes and multipliers to and from the bytes that hold them, as docs/format.md specifies."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nibblelm.quant.codecs import IntegerCodec, IntegerScaleCodec


class Field(NamedTuple):
    """Some of a code's bits, which start at bit `shift` of a byte."""

    plane: int
    shift: int
    bits: int


def _layout(*quads: list[tuple[int, int, int]]) -> list[list[Field]]:
    return [[Field(*field) for field in quad] for quad in quads]


# A row's 32 columns are eight quads, and are stored in a plane of four bytes for each bit of a
# code. These are each quad's fields, the most significant first, as in native/kernels/codes.h.
# fmt: off
LAYOUTS = {
    3: _layout(
        [(0, 0, 3)], [(0, 3, 3)], [(1, 0, 3)], [(1, 3, 3)], [(2, 0, 3)], [(2, 3, 3)],
        [(0, 6, 2), (2, 7, 1)], [(1, 6, 2), (2, 6, 1)],
    ),
    4: _layout(*([(plane, shift, 4)] for plane in range(4) for shift in (0, 4))),
    5: _layout(
        [(0, 0, 5)], [(1, 0, 5)], [(0, 5, 3), (1, 6, 2)],
        [(2, 0, 5)], [(3, 0, 5)], [(2, 5, 3), (3, 6, 2)],
        [(4, 0, 5)], [(4, 5, 3), (1, 5, 1), (3, 5, 1)],
    ),
    6: _layout(
        [(0, 0, 6)], [(1, 0, 6)], [(2, 0, 6)], [(0, 6, 2), (1, 6, 2), (2, 6, 2)],
        [(3, 0, 6)], [(4, 0, 6)], [(5, 0, 6)], [(3, 6, 2), (4, 6, 2), (5, 6, 2)],
    ),
}
# fmt: on


def pack_codes(codes: Tensor, codec: IntegerCodec) -> Tensor:
    """int8 [..., columns] to int32 [..., planes]. A word is a row's four bytes of one plane."""
    if codec.bits not in LAYOUTS:
        return codes.view(torch.int32)
    quads = torch.unflatten((codes - codec.lowest).view(torch.int32), -1, (-1, 8))
    planes = quads.new_zeros(*quads.shape[:-1], codec.bits)
    for quad, fields in enumerate(LAYOUTS[codec.bits]):
        place = codec.bits
        for plane, shift, bits in fields:
            place -= bits
            planes[..., plane] |= (quads[..., quad] >> place & _masks(bits)) << shift
    return planes.flatten(-2)


def unpack_codes(words: Tensor, codec: IntegerCodec) -> Tensor:
    if codec.bits not in LAYOUTS:
        return words.contiguous().view(torch.int8)
    planes = torch.unflatten(words, -1, (-1, codec.bits))
    quads = planes.new_zeros(*planes.shape[:-1], 8)
    for quad, fields in enumerate(LAYOUTS[codec.bits]):
        for plane, shift, bits in fields:
            quads[..., quad] = quads[..., quad] << bits | planes[..., plane] >> shift & _masks(bits)
    return quads.flatten(-2).view(torch.int8) + codec.lowest


def multiplier_indices(multipliers: Tensor, codec: IntegerScaleCodec) -> Tensor:
    """Where each int8 multiplier is in the codec's table, as uint8."""
    indices = torch.full(multipliers.shape, 255, dtype=torch.uint8)
    for index, multiplier in enumerate(codec.multipliers):
        indices.masked_fill_(multipliers == multiplier, index)
    if len(strays := multipliers[indices == 255]):
        raise ValueError(f"{codec.name} has no multiplier {strays[0].item()}")
    return indices


def pack_indices(indices: Tensor) -> Tensor:
    """[panels, 32, groups] to [panels, bytes]. An even count of groups keeps the codes aligned."""
    first_rows, last_rows = pad(indices, (0, indices.shape[2] % 2)).mT.chunk(2, dim=2)
    return (first_rows | last_rows << 4).flatten(1)


def unpack_multipliers(packed: Tensor, groups: int, codec: IntegerScaleCodec) -> Tensor:
    """[panels, bytes] to int8 [panels, 32, groups]. An index past the table's end stands for 0."""
    pairs = torch.unflatten(packed, 1, (-1, 16))[:, :groups]
    table = pad(torch.tensor(codec.multipliers, dtype=torch.int8), (0, 16 - len(codec.multipliers)))
    return table[torch.cat([pairs & 15, pairs >> 4], dim=2).int()].mT


def _masks(bits: int) -> int:
    """The low `bits` of each byte of a word."""
    return ((1 << bits) - 1) * 0x01010101
