"""A GGUF file's quantized weights reach the file exactly, or nearly and with the loss reported."""

import re

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import nibblelm
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.export import export_model
from nibblelm.export.calibration_text import CalibrationRequest
from nibblelm.export.fused import FUSED
from nibblelm.export.quantize import quantize_model
from nibblelm.export.xnnpack import XNNPACK
from nibblelm.models.decoder import decoder_logits
from nibblelm.models.families import FAMILIES
from nibblelm.progress import silent
from nibblelm.quant.matrix import as_float
from nibblelm.quant.recipe import parse_recipe
from nibblelm.verify.divergence import kl_divergence, log_softmax
from tests.families import make_family_model
from tests.gguf_files import as_type, convert
from tests.tiny import WORDS, make_hf_model
from tests.trained import TOKENS, distance

DOWN, STORED_DOWN = "layers.1.down", "blk.1.ffn_down.weight"


@pytest.fixture
def model(tiny_checkpoint):
    return convert(tiny_checkpoint)


@pytest.fixture
def wide_model(made_once):
    """`down` is as wide as a K-quant's block."""
    return convert(made_once("gguf-wide", lambda it: make_hf_model(it, intermediate_size=256)))


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(WORDS * 32, encoding="utf-8")
    return path


@pytest.fixture
def quantize(tmp_path_factory):
    def quantize(model, recipe=None, backend=FUSED, calibrate="auto", **options):
        work, recipe = tmp_path_factory.mktemp("work"), parse_recipe(recipe, **options)
        checkpoint = open_checkpoint(ModelSource(model.write(work / "tiny.gguf")))
        request = CalibrationRequest(calibrate)
        return quantize_model(checkpoint, recipe, backend, 256, request, 0, work, silent)

    return quantize


def stored(quantized):
    """Each matrix of the result, as floats."""
    weights, spec = quantized.weights, quantized.checkpoint.spec
    matrices = {"embedding": weights.embedding(), "head": weights.head().weight}
    if spec.layer_table_width:
        matrices["layer_embedding"] = weights.layer_rows(torch.arange(spec.vocab_size))
    for block in spec.blocks:
        matrices |= {block.name_of(n): it.weight for n, it in weights.block(block).linears.items()}
    return {name: as_float(it) for name, it in matrices.items() if it is not None}


def assert_exact(quantized):
    for name, weight in stored(quantized).items():
        assert torch.equal(weight, quantized.checkpoint.matrix(name)), name
    assert quantized.kept == quantized.plan.keys()
    assert (quantized.calibration, quantized.notes) == (None, ())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_carried_over_exactly(gguf_source_of, quantize, family):
    quantized = quantize(convert(gguf_source_of(family)).quantize(Type.Q4_0))
    assert_exact(quantized)
    assert {it.codec.name for it in quantized.plan.values()} == {"int4"}


@pytest.mark.parametrize(("kind", "bits"), [(Type.Q4_0, 4), (Type.Q5_0, 5), (Type.Q8_0, 8)])
def test_any_codes_and_scales_are_exact(model, quantize, kind, bits):
    blocks = model.quantize(kind).tensors[STORED_DOWN].reshape(64 * 5, -1)
    blocks[:, 2:] = np.random.default_rng(0).integers(256, size=blocks[:, 2:].shape)
    blocks.view(np.float16)[:6, 0] = [0, -0.0, -0.5, 6e-8, -6e-8, 65504]
    quantized = quantize(model)
    assert_exact(quantized)
    assert torch.equal(stored(quantized)[DOWN], model.dequantized(STORED_DOWN))
    assert quantized.plan[DOWN].codec.bits == bits


@pytest.mark.parametrize("options", [{"bits": 5.5}, {"bits": 8}, {"recipe": "quality"}])
def test_a_budget_that_holds_the_file_keeps_it(model, quantize, options):
    assert_exact(quantize(model.quantize(Type.Q5_0), **options))


def test_a_budget_that_is_too_small_rounds_again_and_says_so(model, quantize, text):
    quantized = quantize(model.quantize(Type.Q5_0), bits=4.5, calibrate=text)
    assert quantized.calibration and not quantized.kept
    assert "Without --bits, export keeps what it can." in quantized.notes[0]


def test_a_damaged_scale_is_named(model, quantize):
    model.quantize(Type.Q4_0).tensors[STORED_DOWN].view(np.float16)[3, 0] = np.nan
    with pytest.raises(NibbleError, match=f"{STORED_DOWN} of .* holds NaN"):
        quantize(model)


def test_parts_of_two_types_take_the_wider_codec(model, quantize):
    quantized = quantize(model.quantize(Type.Q8_0, "attn_v").quantize(Type.Q4_0))
    assert_exact(quantized)
    assert [quantized.plan[f"layers.0.{it}"].codec.bits for it in ("qkv", "out")] == [8, 4]


@pytest.mark.parametrize("other", [Type.Q5_1, Type.F16])
def test_a_part_stays_exact_beside_one_that_cannot(model, quantize, other):
    quantized = quantize(model.quantize(other, "attn_k").quantize(Type.Q4_0))
    name = "layers.0.qkv"
    ours, theirs = (
        it.split([64, 32, 32])
        for it in (stored(quantized)[name], quantized.checkpoint.matrix(name))
    )
    assert [torch.equal(*pair) for pair in zip(ours, theirs, strict=True)] == [True, False, True]
    assert distance(ours[1], theirs[1]) < 0.01 and quantized.plan[name].codec.name == "int8"


def test_value_heads_narrower_than_a_block_are_rounded_again(tmp_path, quantize):
    folder = make_family_model(tmp_path, "qwen3_5_text", linear_value_head_dim=16)
    quantized = quantize(convert(folder).quantize(Type.Q4_0))
    assert quantized.plan.keys() - quantized.kept == {"layers.0.delta_out", "layers.2.delta_out"}


def test_a_float_table_keeps_its_type(model, quantize):
    quantized = quantize(model.quantize(Type.F16, "token_embd").quantize(Type.Q4_0))
    assert quantized.plan["embedding"].codec.name == "fp16"


@pytest.mark.parametrize(("kind", "bits", "error"), [(Type.Q4_K, 6, 0.03), (Type.Q6_K, 8, 0.01)])
def test_other_types_get_bits_to_spare(wide_model, quantize, kind, bits, error):
    as_type(wide_model, STORED_DOWN, kind)
    quantized = quantize(wide_model.quantize(Type.Q4_1))
    assert quantized.plan[DOWN].codec.bits == bits
    assert distance(stored(quantized)[DOWN], wide_model.dequantized(STORED_DOWN)) < error
    assert (quantized.calibration, quantized.kept, quantized.notes) == (None, set(), ())


def test_xnnpack_has_no_signed_scales_and_takes_int8(model, quantize):
    quantized = quantize(model.quantize(Type.Q4_0), backend=XNNPACK)
    assert {it.codec.name for it in quantized.plan.values()} == {"int8"}
    assert distance(stored(quantized)[DOWN], model.dequantized(STORED_DOWN)) < 0.01


@pytest.mark.parametrize(
    ("kind", "recipe"), [(Type.F16, None), (Type.Q8_0, "int4"), (Type.Q5_1, "int4")]
)
def test_floats_and_narrower_recipes_are_calibrated(model, quantize, text, kind, recipe):
    quantized = quantize(model.quantize(kind), recipe, calibrate=text)
    assert quantized.calibration and quantized.plan[DOWN].codec.bits == 4
    assert any("rounded again" in note for note in quantized.notes) == bool(recipe)


def test_a_budget_keeps_the_codes_only_if_it_has_room(model, quantize, text):
    model.quantize(Type.Q5_1, "token_embd").quantize(Type.Q4_0)
    free, limited = quantize(model), quantize(model, bits=5.1)
    assert limited.plan["embedding"].codec.bits < free.plan["embedding"].codec.bits
    assert (limited.kept, limited.calibration) == (free.kept, None)
    tight = quantize(model, calibrate=text, bits=4)
    assert tight.calibration and not tight.kept


@pytest.mark.real_model
def test_the_file_computes_with_the_weights_and_reports_its_loss(model, tmp_path):
    model.quantize(Type.Q4_1, "ffn_gate", "ffn_up").quantize(Type.Q8_0)
    model.tensors[STORED_DOWN].reshape(-1, 34)[:, 2:6] = 128  # the code -128
    source, path, notes = model.write(tmp_path / "tiny.gguf"), tmp_path / "tiny.pte", []
    export_model(source, path, check=False, warn=notes.append)
    expected = decoder_logits(open_checkpoint(ModelSource(source)), torch.tensor([list(TOKENS)]))[0]
    ours = nibblelm.load(path, threads=1).logits(TOKENS)
    assert distance(ours, expected) < 0.08
    [note] = notes
    reported = float(re.search(r"dequantized 2 matrices .* a KL of (\S+)", note)[1])
    measured = kl_divergence(log_softmax(expected.numpy()), log_softmax(ours)).mean()
    assert measured / 10 < reported < measured * 1.5
