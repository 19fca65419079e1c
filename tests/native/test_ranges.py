"""The operators for matrices whose ranges of rows have encodings of their own."""

import random

import pytest
import torch

from nibblelm.export.fused import operators
from nibblelm.quant.packing import MAX_RANGES, PackedRanges, pack, pack_ranges, unpack_ranges
from tests.native.calls import every_kernel, ints, native, random_ranges, ranged_linear_call


@every_kernel
@pytest.mark.parametrize("tokens", [0, 1, 5, 13, 140])
def test_each_range_gives_the_bits_that_it_would_alone(kernels, tokens):
    x, rows, panels, ranges, *_ = ranged_linear_call(tokens, tokens)
    gain, alone = torch.randn(x.shape[1]), []
    for part in unpack_ranges(PackedRanges(panels, ranges), rows, x.shape[1]).ranges:
        packed = pack(part)
        weight = (packed.panels, packed.encoding, packed.group_size)
        call = [x, part.rows, False, *weight, gain, 1e-5, None, None]
        alone.append(native("linear_v1", call, kernels, threads=1))
    for threads in (1, 3):
        call = [x, rows, panels, ranges, gain, 1e-5, None, None, 0]
        assert torch.equal(native("linear_v4", call, kernels, threads), torch.cat(alone, dim=1))


@pytest.mark.parametrize("seed", range(6))
def test_a_ranged_linear_matches_its_definition(seed):
    call = ranged_linear_call(seed, tokens=1 + 3 * seed)
    call[-1] = 0 if call[0].shape[1] % 32 else 32
    expected, actual = operators.linear_v4(*call), native("linear_v4", call)
    # The transform's last bit may flip the rounding of an activation.
    assert (actual - expected).abs().max() <= (5e-3 if call[-1] else 1e-5) * expected.abs().max()


def test_a_ranged_embedding_matches_its_definition():
    matrix = random_ranges(random.Random(0), 100)
    packed, tokens = pack_ranges(matrix), torch.randperm(matrix.rows, dtype=torch.int32)
    call = [matrix.rows, 100, tokens, packed.panels, packed.ranges, 1.5]
    assert torch.equal(native("embedding_v2", call), operators.embedding_v2(*call))


@pytest.mark.parametrize(
    ("ranges", "size", "message"),
    [
        ([[1, 0, 32], [1, 1, 64]], 1152 + 2112 - 4, "weight is too short"),
        ([[1, 0, 32], [1, 1, 64]], 1152 + 2112 + 4, "weight is too long"),
        ([[1, 0, 32]], 1152, "do not add up to the rows"),
        ([[3, 0, 32]], 3 * 1152, "do not add up to the rows"),
        ([[0, 0, 32], [2, 0, 32]], 2 * 1152, "panel count is 0"),
        ([[3, 0, 32], [-1, 0, 32]], 3 * 1152, "panel count is -1"),
        ([[2, 12, 32]], 2 * 1152, "encoding is 12"),
        ([[2, 3, 0]], 2 * 4096, "a range is not quantized"),
        ([[2, 0, 48]], 2 * 1152, "group_size is not a multiple of 32"),
        ([[2, 0]], 2 * 1152, "ranges has size 2 on axis 1, not 3"),
        ([[1, 0, 32]] * (MAX_RANGES + 1), 1152, f"range count is {MAX_RANGES + 1}, outside"),
    ],
)
def test_ranges_that_do_not_fit_the_matrix_are_refused(ranges, size, message):
    matrix = (torch.zeros(size, dtype=torch.uint8), ints(ranges))
    with pytest.raises(ValueError, match=message):
        native("embedding_v2", [64, 64, ints([63]), *matrix, 1.0])
    with pytest.raises(ValueError, match=message):
        native("linear_v4", [torch.ones(1, 64), 64, *matrix, None, 0.0, None, None, 0])
