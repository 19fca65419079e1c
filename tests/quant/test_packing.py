"""Matrices to bytes and back, and the bytes against docs/format.md."""

import random
from dataclasses import replace

import pytest
import torch

from nibblelm.quant.codecs import CODECS, INT3, INT4, INT4I, INT5, INT6
from nibblelm.quant.matrix import QuantizedMatrix, RangedMatrix, as_float, select_rows
from nibblelm.quant.packing import pack, pack_ranges, unpack, unpack_ranges
from nibblelm.quant.plan import Format
from tests.native.calls import random_matrix, random_ranges


@pytest.mark.parametrize("codec", CODECS, ids=lambda it: it.name)
@pytest.mark.parametrize("swiglu", [False, True])
def test_unpacking_undoes_packing(codec, swiglu):
    for seed, columns in enumerate([70, 70, 128, 128]):
        matrix = random_matrix(random.Random(seed), codec.name, 42, columns)
        packed = pack(matrix, swiglu=swiglu)
        assert torch.equal(as_float(matrix), as_float(unpack(packed, 42, columns, swiglu=swiglu)))
        assert packed.panels.numel() == Format(codec, packed.group_size).stored_bytes(42, columns)


def test_int4_bytes_lie_where_the_format_says():
    codes = torch.full((40, 64), -8, dtype=torch.int8)
    codes[35, 41], codes[35, 45] = 7, -7
    scales = torch.zeros(40, 2, dtype=torch.float16)
    scales[35, 1] = 1.0
    panel = pack(QuantizedMatrix(codes, scales, INT4, 64)).panels[1]
    group, row = panel[576:], 3
    assert group[2 * row : 2 * row + 2].tolist() == [0x00, 0x3C]
    assert group[64 + 128 + 4 * row : 64 + 128 + 4 * row + 4].tolist() == [0, 0x1F, 0, 0]


@pytest.mark.parametrize(
    ("codec", "quad", "stored", "planes"),
    [
        (INT3, 3, 0b101, [0, 0b00101000, 0]),
        (INT3, 7, 0b101, [0, 0b10000000, 0b01000000]),
        (INT5, 5, 0b11001, [0, 0, 0b11000000, 0b01000000, 0]),
        (INT5, 7, 0b10110, [0, 0b00100000, 0, 0, 0b10100000]),
        (INT6, 3, 0b100111, [0b10000000, 0b01000000, 0b11000000, 0, 0, 0]),
        (INT6, 5, 0b100111, [0, 0, 0, 0, 0b00100111, 0]),
    ],
)
def test_a_code_is_cut_as_the_format_says(codec, quad, stored, planes):
    codes, row, byte = torch.full((32, 32), codec.lowest, dtype=torch.int8), 5, 2
    codes[row, 4 * quad + byte] += stored
    block = pack(QuantizedMatrix(codes, torch.ones(32, 1), codec, 32)).panels[0, 64:].view(-1, 128)
    assert block[:, 4 * row + byte].tolist() == planes
    assert block.sum() == sum(planes)


def test_int4i_bytes_lie_where_the_format_says():
    codes, table = torch.full((60, 96), -8, dtype=torch.int8), INT4I.multipliers
    codes[35, 41], codes[35, 45] = 7, -7
    multipliers, row_scales = torch.full((60, 3), table[0], dtype=torch.int8), torch.zeros(60, 1)
    multipliers[35, 1], multipliers[35 + 16, 1], row_scales[35] = table[2], table[13], 1.0
    packed = pack(QuantizedMatrix(codes, multipliers, INT4I, 96, row_scales))
    assert (packed.encoding, packed.panels.shape) == (5, (2, 64 + 4 * 16 + 3 * 512))
    panel, row = packed.panels[1], 3
    assert panel[2 * row : 2 * row + 2].tolist() == [0x00, 0x3C]
    assert panel[64 + 16 + row] == 0xD2
    block = panel[128 + 512 :]
    assert block[128 + 4 * row : 128 + 4 * row + 4].tolist() == [0, 0x1F, 0, 0]


def test_a_multiplier_that_is_not_in_the_table_is_refused():
    matrix = random_matrix(random.Random(0), "int6i", 2, 32)
    matrix.scales[1, 0] = 5
    with pytest.raises(ValueError, match="int6i has no multiplier 5"):
        pack(matrix)


@pytest.mark.parametrize("seed", range(3))
def test_unpacking_undoes_packing_of_ranges(seed):
    matrix = random_ranges(random.Random(seed), 70)
    restored = unpack_ranges(pack_ranges(matrix), matrix.rows, 70)
    assert [it.codec for it in restored.ranges] == [it.codec for it in matrix.ranges]
    assert torch.equal(restored.dequantize(), matrix.dequantize())


def test_ranges_that_do_not_go_together_are_refused():
    part = random_matrix(random.Random(0), "int4", 33, 32)
    with pytest.raises(ValueError, match="whole panels"):
        pack_ranges(RangedMatrix((part, part)))
    with pytest.raises(ValueError, match="same columns and Hadamard"):
        RangedMatrix((part, replace(part, hadamard=32)))


@pytest.mark.parametrize(
    "rows", [slice(20, 200), slice(3, 5), slice(0, 0), torch.tensor([250, 0, 0, 32, 31, 160, -1])]
)
def test_rows_are_selected_across_ranges(rows):
    matrix = random_ranges(random.Random(0), 70)
    assert torch.equal(as_float(select_rows(matrix, rows)), as_float(matrix)[rows])
