import pytest
import torch

from nibblelm import NibbleError
from nibblelm.quant import gptq
from nibblelm.quant.codecs import (
    INT4,
    INT4I,
    ScaleRule,
)
from nibblelm.quant.gptq import factor, hessian, round_with_feedback
from nibblelm.quant.packing import pack, unpack
from nibblelm.quant.rounding import round_matrix

SIGNED, POSITIVE = ScaleRule(torch.float16, signed=True), ScaleRule(torch.bfloat16, signed=False)


def correlated_inputs(tokens, width):
    mixing = torch.randn(width, width) * torch.arange(1, width + 1)[:, None] ** -0.75
    return torch.randn(tokens, width) @ mixing


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_the_hessian_is_the_gram_matrix_across_its_strips():
    x = torch.randn(50, 1100)
    torch.testing.assert_close(hessian(x), x.T @ x)


def test_the_factors_multiply_back_to_the_damped_hessian():
    gram = hessian(correlated_inputs(200, 48))
    upper, pivots = factor(gram)
    damped = gram + 0.02 * gram.diagonal().mean() * torch.eye(48)
    torch.testing.assert_close(upper * pivots @ upper.T, damped, rtol=1e-3, atol=1e-2)
    assert torch.equal(upper.tril(), torch.eye(48))


@pytest.mark.parametrize("rule", [SIGNED, POSITIVE])
@pytest.mark.parametrize(("columns", "group_size"), [(128, 32), (192, 96), (100, 128), (70, 32)])
def test_outputs_on_unseen_inputs_are_far_closer_than_by_nearest(rule, columns, group_size):
    weight, (seen, unseen) = torch.randn(300, columns), correlated_inputs(4000, columns).chunk(2)

    def error(matrix):
        return (unseen @ (matrix.dequantize() - weight).T).square().mean()

    matrix = round_with_feedback(weight, hessian(seen), INT4, group_size, rule)
    assert error(matrix) < 0.5 * error(round_matrix(weight, INT4, group_size, rule))
    assert matrix.codes.min() >= -8 and matrix.codes.max() <= 7
    assert not matrix.codes[:, columns:].any()
    assert matrix.scales.dtype == rule.dtype and matrix.group_size == group_size
    assert rule.signed or (matrix.scales >= torch.finfo(rule.dtype).smallest_normal).all()


def test_zero_rows_and_inputs_that_never_fire_give_zeros_and_no_nan():
    weight = torch.randn(4, 64)
    weight[1] = 0
    rounded = round_with_feedback(weight, torch.zeros(64, 64), INT4, 32, SIGNED).dequantize()
    assert not rounded[1].any()
    assert (rounded - weight).norm() < 0.1 * weight.norm()


@pytest.mark.parametrize("value", [1e30, float("nan")])
def test_inputs_that_overflow_are_refused(value):
    x = torch.randn(100, 64)
    x[3, 5] = value
    with pytest.raises(NibbleError, match="activations overflow"):
        round_with_feedback(torch.randn(4, 64), hessian(x), INT4, 32, SIGNED)


@pytest.mark.parametrize(("columns", "group_size"), [(256, 32), (192, 96), (100, 128), (70, 32)])
def test_integer_scales_lose_little_to_float_ones(monkeypatch, columns, group_size):
    monkeypatch.setattr(gptq, "CHUNK_WEIGHTS", 1)  # so that the rows make several chunks
    weight = torch.randn(300, columns) * torch.logspace(-2, 2, 300)[:, None]
    weight[:, :32] /= 3  # a quiet group gets a small multiplier, which is a coarse choice
    weight[7] = 0
    x = correlated_inputs(2000, columns)
    floats, matrix = (
        round_with_feedback(weight, hessian(x), codec, group_size, SIGNED)
        for codec in (INT4, INT4I)
    )

    def error(matrix):
        errors = (x @ (matrix.dequantize() - weight).T).square().sum(0)
        return (errors / weight.square().sum(1)).nan_to_num(0).mean()

    assert error(matrix) < 1.25 * error(floats)
    assert matrix.scales.dtype == torch.int8
    assert set(matrix.scales.unique().tolist()) <= set(INT4I.multipliers)
    stored = unpack(pack(matrix), *weight.shape)
    assert torch.equal(stored.dequantize(), matrix.dequantize())
