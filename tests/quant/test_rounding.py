import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.quant import rounding
from nibblelm.quant.activations import round_blocks
from nibblelm.quant.codecs import (
    INT4,
    INT4I,
    INTEGER_CODECS,
    INTEGER_SCALE_CODECS,
    ScaleRule,
)
from nibblelm.quant.plan import Format, plan_formats
from nibblelm.quant.recipe import parse_recipe
from nibblelm.quant.rounding import RoundedWeights, checked, round_matrix, round_to_format
from tests.tiny import make_llama2c_checkpoint

SIGNED, UNSIGNED = ScaleRule(torch.float16, True), ScaleRule(torch.bfloat16, False)
each_rule = pytest.mark.parametrize("rule", [SIGNED, UNSIGNED], ids=["signed", "unsigned"])


def noise(*shape, seed=0):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@each_rule
@pytest.mark.parametrize("group", [32, 256])
def test_a8w4dq_is_at_least_as_close_as_torchao(rule, group):
    weight, x = noise(128, 512), noise(64, 512, seed=1)
    theirs = nn.Sequential(nn.Linear(512, 128, bias=False))
    theirs[0].weight.data = weight.clone()
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=PerGroup(group)
    )
    quantize_(theirs, config)
    ours = round_blocks(x, 32) @ round_matrix(weight, INT4, group, rule).dequantize().T
    assert ours.dist(x @ weight.T) <= theirs(x).dist(x @ weight.T)


@each_rule
def test_embedding_is_at_least_as_close_as_torchao(rule):
    table = noise(128, 288)
    theirs = nn.Sequential(nn.Embedding.from_pretrained(table.clone()))
    config = IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))
    quantize_(theirs, config, lambda module, _: isinstance(module, nn.Embedding))
    ours = round_matrix(table, INT4, 32, rule).dequantize()
    assert ours.dist(table) <= theirs(torch.arange(128)).dist(table)


@each_rule
@pytest.mark.parametrize(("bits", "tolerance"), [(4, 0.1), (8, 0.007)])
def test_padding_zero_rows_and_chunks(monkeypatch, rule, bits, tolerance):
    weight = noise(50, 100)
    weight[3], weight[4] = 0, 1e-40
    matrix = round_matrix(weight, INTEGER_CODECS[bits], 32, rule)
    assert matrix.codes.shape == (50, 128)
    assert not matrix.codes[:, 100:].any() and not matrix.codes[3:5].any()
    assert matrix.dequantize().dist(weight) < tolerance * weight.norm()
    assert rule.signed or matrix.scales.min() >= torch.finfo(rule.dtype).smallest_normal
    monkeypatch.setattr(rounding, "CHUNK_WEIGHTS", 7 * 128)
    assert torch.equal(
        round_matrix(weight, INTEGER_CODECS[bits], 32, rule).dequantize(), matrix.dequantize()
    )


def test_signed_scale_maps_the_largest_weight_to_minus_eight():
    weight = noise(500, 32)
    codes = round_matrix(weight, INT4, 32, SIGNED).codes
    assert (codes.gather(1, weight.abs().argmax(1, keepdim=True)) == -8).all()
    assert codes.max() == 7


@pytest.mark.parametrize("bits", [4, 8])
def test_bf16_and_its_fp32_copy_give_the_same_codes(bits):
    weight = noise(64, 96).bfloat16()
    narrow, wide = (
        round_matrix(w, INTEGER_CODECS[bits], 32, SIGNED) for w in (weight, weight.float())
    )
    assert torch.equal(narrow.codes, wide.codes) and torch.equal(narrow.scales, wide.scales)


@pytest.mark.parametrize("hadamard", [0, 64])
@pytest.mark.parametrize(("bits", "most"), [(3, 1.05), (4, 1.05), (5, 1.1), (6, 1.2)])
def test_integer_scales_round_nearly_as_well_and_in_the_weights_own_basis(hadamard, bits, most):
    """The wider the codes, the fewer multipliers keep their products within a byte."""
    weight, codec = noise(50, 192), INTEGER_SCALE_CODECS[bits]
    weight[3] = 0
    matrix = round_to_format(weight, Format(codec, 32, hadamard=hadamard), SIGNED)
    floats = round_matrix(weight, INTEGER_CODECS[bits], 32, SIGNED)
    assert matrix.dequantize().dist(weight) < most * floats.dequantize().dist(weight)
    assert matrix.scales.max() == codec.multipliers[-1] and not matrix.codes[3].any()


@pytest.mark.parametrize("bits", [3, 5, 6])
@pytest.mark.parametrize("rule", [SIGNED, UNSIGNED])
def test_each_further_bit_about_halves_the_error(bits, rule):
    weight = noise(50, 192)
    error, of_4_bits = (
        round_matrix(weight, INTEGER_CODECS[it], 32, rule).dequantize().dist(weight)
        for it in (bits, 4)
    )
    assert error / of_4_bits == pytest.approx(2.0 ** (4 - bits), rel=0.1)


def test_a_row_scale_that_overflows_names_the_matrix():
    with pytest.raises(NibbleError, match=r"head.*overflow"):
        checked("head", round_matrix(noise(4, 64) * 1e12, INT4I, 32, SIGNED))


def rounded(folder, recipe, on_read):
    checkpoint = open_checkpoint(ModelSource(checkpoint_path=make_llama2c_checkpoint(folder)))
    tensors = replace(checkpoint.tensors, read=lambda name: on_read(checkpoint.tensors.read(name)))
    plan = plan_formats(parse_recipe(recipe, "fp16"), checkpoint.spec, checkpoint.dtype)
    return RoundedWeights(replace(checkpoint, tensors=tensors), plan, SIGNED)


@pytest.mark.parametrize("recipe", ["int4", "int8", "none"])
def test_fp16_overflow_names_the_matrix(tmp_path, recipe):
    weights = rounded(tmp_path, recipe, lambda tensor: tensor * 1e9)
    with pytest.raises(NibbleError, match=r"layers\.1\.qkv.*overflow"):
        weights.block(weights.spec.layer(1)[0])


def test_layers_are_loaded_and_released_one_at_a_time(tmp_path):
    loaded = []

    def watch(tensor):
        loaded.append(weakref.ref(tensor))
        return tensor

    weights = rounded(tmp_path, "int4", watch)
    assert not loaded
    list(map(weights.block, weights.spec.layer(0)))
    assert len(loaded) == 9
    assert all(tensor() is None for tensor in loaded)
