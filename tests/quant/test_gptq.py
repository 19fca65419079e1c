import pytest
import torch

from nibblelm import NibbleError
from nibblelm.quant import gptq
from nibblelm.quant.codecs import INT4, INT4I, INTEGER_CODECS, INTEGER_SCALE_CODECS, ScaleRule
from nibblelm.quant.gptq import ColumnRounder
from nibblelm.quant.hessian import Hessian, damp, gram
from nibblelm.quant.packing import pack, unpack
from nibblelm.quant.rounding import checked, round_matrix

SIGNED, POSITIVE = ScaleRule(torch.float16, signed=True), ScaleRule(torch.bfloat16, signed=False)
SHAPES = [(256, 32), (192, 96), (100, 128), (70, 32)]


def correlated(tokens, width):
    mixing = torch.randn(width, width) * torch.arange(1, width + 1)[:, None] ** -0.75
    return torch.randn(tokens, width) @ mixing


def rounder(x, group_size=32, rule=SIGNED):
    return ColumnRounder(Hessian.of(x[None]).regularized(), group_size, rule)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("rule", [SIGNED, POSITIVE])
@pytest.mark.parametrize(("columns", "group_size"), SHAPES)
def test_outputs_on_unseen_inputs_are_far_closer_than_by_nearest(rule, columns, group_size):
    weight, (seen, unseen) = torch.randn(300, columns), correlated(4000, columns).chunk(2)

    def error(matrix):
        return (unseen @ (matrix.dequantize() - weight).T).square().mean()

    matrix = rounder(seen, group_size, rule).round(weight, INT4)
    assert error(matrix) < 0.5 * error(round_matrix(weight, INT4, group_size, rule))
    assert not matrix.codes[:, columns:].any()
    assert matrix.scales.dtype == rule.dtype and matrix.group_size == group_size
    assert rule.signed or (matrix.scales >= torch.finfo(rule.dtype).smallest_normal).all()


@pytest.mark.parametrize("codec", [*INTEGER_CODECS.values(), *INTEGER_SCALE_CODECS.values()])
def test_the_codes_are_those_of_the_papers_algorithm_under_the_same_scales(codec):
    weight, hessian = torch.randn(40, 384), damp(gram(correlated(1000, 384)), 0.01)
    matrix = ColumnRounder(hessian, 96, SIGNED).round(weight, codec)
    steps = matrix.scales.double() * (1 if matrix.row_scales is None else matrix.row_scales)

    order = gptq._column_order(hessian.diagonal(), 96)
    inverse = torch.linalg.cholesky(hessian[order][:, order].double().inverse(), upper=True)
    left, expected = weight[:, order].double(), torch.empty_like(matrix.codes)
    for at, column in enumerate(order):
        expected[:, column] = codec.nearest(left[:, at], steps[:, column // 96])
        # By the actual code, so that one tie does not send the rest of a row another way.
        miss = left[:, at] - matrix.codes[:, column] * steps[:, column // 96]
        left -= miss[:, None] * inverse[at] / inverse[at, at]
    assert (matrix.codes != expected).float().mean() < 2e-3
    assert codec.lowest <= matrix.codes.min() and matrix.codes.max() <= codec.highest


@pytest.mark.parametrize("codec", [INT4, INT4I])
def test_zero_rows_and_inputs_that_never_fire_give_zeros_and_no_nan(codec):
    weight, silent = torch.randn(4, 64), rounder(torch.zeros(9, 64))
    weight[1] = 0
    coupled = silent.round_coupled(weight, torch.zeros(1, 4, 4), codec)
    for rounded in (silent.round(weight, codec).dequantize(), coupled.dequantize()):
        assert not rounded[1].any()
        assert (rounded - weight).norm() < 0.1 * weight.norm()


@pytest.mark.parametrize("codec", [INT4, INT4I])
def test_weights_that_overflow_their_scales_are_refused_and_not_clipped(codec):
    matrix = rounder(torch.randn(99, 64)).round(1e9 * torch.randn(4, 64), codec)
    with pytest.raises(NibbleError, match="overflow 16 bits"):
        checked("it", matrix)


@pytest.mark.parametrize(("columns", "group_size"), SHAPES)
def test_integer_scales_lose_little_to_float_ones(monkeypatch, columns, group_size):
    monkeypatch.setattr(gptq, "CHUNK_WEIGHTS", 1)  # so that the rows make several chunks
    weight = torch.randn(300, columns) * torch.logspace(-2, 2, 300)[:, None]
    weight[:, :32] /= 3  # a quiet group gets a small multiplier, which is a coarse choice
    weight[7] = 0
    x = correlated(2000, columns)
    floats, matrix = (rounder(x, group_size).round(weight, codec) for codec in (INT4, INT4I))

    def error(matrix):
        errors = (x @ (matrix.dequantize() - weight).T).square().sum(0)
        return (errors / weight.square().sum(1)).nan_to_num(0).mean()

    assert error(matrix) < 1.25 * error(floats)
    stored = unpack(pack(matrix), *weight.shape)
    assert torch.equal(stored.dequantize(), matrix.dequantize())


@pytest.mark.parametrize("codec", [INT4, INT4I])
def test_coupled_rows_make_up_for_each_other(codec):
    weight = torch.randn(300, 70) * torch.rand(300, 1).add(0.5)  # the last block is not full
    x, g = correlated(2000, 70), torch.cat([correlated(2000, 160), correlated(2000, 160)], 1)
    coupling = torch.stack([gram(it) for it in g.split(160, 1)])

    def loss(matrix):
        return (x @ (matrix.dequantize() - weight).T * g[:, :300]).sum(1).square().mean()

    coupled = rounder(x).round_coupled(weight, coupling, codec)
    assert loss(coupled) < 0.6 * loss(rounder(x).round(weight, codec))


def test_threads_change_no_bit(monkeypatch):
    weight, own = torch.randn(200, 96), rounder(correlated(500, 96))
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(gptq, "kernel_settings", lambda threads=threads: (threads, ""))
        results.append(own.round(weight, INT4I).dequantize())
    assert torch.equal(*results)


@pytest.mark.parametrize("codec", INTEGER_CODECS.values())
@pytest.mark.parametrize("group_size", [32, 256, 1024])
def test_with_nothing_to_feed_back_it_does_about_as_well_as_nearest(codec, group_size):
    weight = torch.randn(64, 1024)
    fitted = ColumnRounder(torch.eye(1024), group_size, SIGNED).round(weight, codec).dequantize()
    nearest = round_matrix(weight, codec, group_size, SIGNED).dequantize()
    assert fitted.dist(weight) < 1.07 * nearest.dist(weight)
