"""Codes and scales come back from the floats that they make, and ordinary weights have none."""

import pytest
import torch

from nibblelm.models.grid import Grid, GridMatrix, stack
from nibblelm.quant.grid_search import find_grid

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def random_weights():
    return 0.05 * torch.randn(96, 256, generator=torch.Generator().manual_seed(0))


def quantized(bits, group_size, reach, dtype=torch.float32):
    """Each group's largest magnitude lies `reach` steps from zero, before it is rounded."""
    groups = random_weights().view(96, -1, group_size)
    scales = (groups.abs().amax(-1, keepdim=True) / reach).to(dtype).float()
    codes = (groups / scales).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return GridMatrix(codes.flatten(1).to(torch.int8), scales[..., 0], bits)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group_size", [16, 32, 128, 256])
@pytest.mark.parametrize("reach", [7, 7.5, 8, 10, 5])
def test_4_bit_codes_and_scales_come_back(dtype, group_size, reach):
    matrix = quantized(4, group_size, reach, dtype)
    found = find_grid(matrix.dequantize().to(dtype))
    assert found.grid == Grid(4, group_size)
    assert torch.equal(found.codes, matrix.codes)
    assert torch.allclose(found.scales, matrix.scales, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group_size", [32, 256])
@pytest.mark.parametrize("reach", [127, 127.5, 100])
def test_8_bit_weights_come_back_to_within_their_precision(dtype, group_size, reach):
    matrix = quantized(8, group_size, reach, dtype)
    weight = matrix.dequantize().to(dtype)
    found = find_grid(weight)
    assert found.grid == Grid(8, group_size)
    error = (found.dequantize() - matrix.dequantize()).norm() / weight.float().norm()
    assert error < torch.finfo(dtype).eps / 4
    assert dtype == torch.bfloat16 or torch.equal(found.codes, matrix.codes)


def test_negative_scales_and_empty_groups():
    matrix = quantized(4, 32, 8)
    matrix.scales[::2] *= -1
    matrix.codes[3] = 0
    found = find_grid(matrix.dequantize())
    assert found.grid == Grid(4, 32, signed=True)
    assert torch.allclose(found.dequantize(), matrix.dequantize(), rtol=1e-6, atol=0)


def test_a_16_bit_model_that_was_saved_in_fp32():
    matrix = quantized(4, 32, 7.5)
    assert torch.equal(find_grid(matrix.dequantize().bfloat16().float()).codes, matrix.codes)


@pytest.mark.parametrize("dtype", FLOATS)
def test_other_weights_have_no_grid(dtype):
    nearly = quantized(4, 32, 7.5).dequantize()
    nearly[95, 200:] = random_weights()[0, 200:]  # in a row that the sample leaves out
    uniform = torch.rand(96, 256, generator=torch.Generator().manual_seed(0)) - 0.5
    for weight in (random_weights(), uniform, nearly, torch.zeros(96, 256), torch.eye(96)):
        assert find_grid(weight.to(dtype)) is None


def test_parts_on_different_grids_stack_exactly():
    parts = [quantized(4, 128, 7), quantized(8, 32, 127)]
    assert stack(parts).grid == Grid(8, 32)
    assert torch.equal(stack(parts).dequantize(), torch.cat([it.dequantize() for it in parts]))
