"""Weights that are already quantized reach the file with their codes, or export says why not."""

import pytest
import torch
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig

import nibblelm
from nibblelm.artifact.reader import Artifact
from nibblelm.artifact.rebuild import rebuild_command
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.cli.summary import rounding
from nibblelm.errors import NibbleError
from nibblelm.export import export_model
from nibblelm.export.calibration_text import CalibrationRequest
from nibblelm.export.fused import FUSED
from nibblelm.export.quantize import quantize_model
from nibblelm.export.size_budget import Budget
from nibblelm.export.xnnpack import XNNPACK
from nibblelm.progress import silent
from nibblelm.quant.codecs import FP32, INT4, INT5, INT8
from nibblelm.quant.plan import Format
from nibblelm.quant.recipe import parse_recipe
from nibblelm.store.exports import CachedExport
from nibblelm.verify.stored_matrices import StoredMatrices
from tests.trained import (
    A8W4,
    TOKENS,
    as_floats,
    distance,
    load_model,
    logits_of,
    save_model,
    weight_only,
)

DOWN = "layers.1.down"


@pytest.fixture
def trained(tiny_checkpoint, tmp_path):
    """Saves the tiny model under a scheme. Returns the folder and the model."""

    def trained(scheme, floats=False, **options):
        model = load_model(tiny_checkpoint, scheme, **options)
        saved = as_floats(model, tiny_checkpoint) if floats else model
        return save_model(saved, tmp_path / "model", tiny_checkpoint), model

    return trained


@pytest.fixture
def quantize(tmp_path_factory):
    def quantize(folder, recipe=None, backend=FUSED, calibrate="auto", **options):
        checkpoint, recipe = open_checkpoint(ModelSource(folder)), parse_recipe(recipe, **options)
        work = tmp_path_factory.mktemp("work")
        return quantize_model(
            checkpoint, recipe, backend, 256, CalibrationRequest(calibrate), 0, work, silent
        )

    return quantize


def down_of(quantized):
    return quantized.weights.block(quantized.checkpoint.spec.blocks[-1]).linears["down"].weight


def torchao_down(model):
    return model.model.layers[1].mlp.down_proj.weight


@pytest.mark.parametrize("backend", [FUSED, XNNPACK], ids=lambda it: it.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("floats", [False, True])
def test_codes_are_kept_by_default(trained, quantize, backend, dtype, floats):
    folder, model = trained(A8W4, floats, dtype=dtype)
    quantized, expected = quantize(folder, backend=backend), torchao_down(model)
    assert torch.equal(down_of(quantized).codes, expected.qdata)
    # A recovered fp32 scale may differ in its last bit, and so fall on the other side of a tie.
    same = down_of(quantized).scales == expected.scale.to(backend.scales.dtype)
    assert same.float().mean() > (0.99 if floats and dtype == torch.float32 else 0.9999)
    assert quantized.calibration is None and quantized.weights.table_basis() is None
    assert quantized.kept == quantized.plan.keys() - {"embedding"}
    assert (quantized.plan["embedding"].codec == INT8) == floats
    notes = " ".join(quantized.notes)
    assert ("stores scales in" in notes) == (dtype == torch.float32)
    assert ("skipped rotation and calibration" in notes) == floats


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize(("recipe", "codec"), [("int4", INT4), ("int8", INT8), ("quality", INT4)])
def test_a_recipe_keeps_what_it_can_hold(trained, quantize, floats, recipe, codec):
    folder, model = trained(weight_only(torch.int4), floats)
    quantized = quantize(folder, recipe)
    is_own = recipe == "quality" and floats  # the model's own scheme fits that budget
    assert quantized.plan[DOWN] == Format(codec, 160 if is_own else 32)
    assert torch.equal(down_of(quantized).codes, torchao_down(model).qdata)
    assert distance(down_of(quantized).dequantize(), torchao_down(model).dequantize()) < 2**-11


@pytest.mark.parametrize("floats", [False, True])
def test_rounding_again_is_reported(trained, quantize, floats):
    quantized = quantize(trained(A8W4, floats)[0], {"linear:int8": {}})
    assert not quantized.kept
    [note] = quantized.notes
    assert "8 matrices" in note and "4 bits with groups of 32" in note and "rounded again" in note


@pytest.mark.parametrize(
    ("scheme", "backend"),
    [(weight_only(torch.int8, 32), XNNPACK), (weight_only(torch.int4, 16), FUSED)],
)
def test_a_grid_that_the_back_end_lacks_stays_exact_as_floats(trained, quantize, scheme, backend):
    folder, model = trained(scheme)
    quantized = quantize(folder, backend=backend)
    assert torch.equal(down_of(quantized), torchao_down(model).dequantize())
    assert "stored as floats" in quantized.notes[0]


def test_a_quantized_table_stays_tied(trained, quantize):
    scheme = FqnToConfig({"_default": A8W4, "model.embed_tokens": weight_only(torch.int8)})
    folder, model = trained(scheme, include_input_output_embeddings=True)
    quantized = quantize(folder)
    assert quantized.checkpoint.spec.tied
    assert torch.equal(quantized.weights.embedding().codes, model.model.embed_tokens.weight.qdata)


def test_a_quantized_per_layer_table_is_kept(folder_of, quantize, tmp_path):
    source, name = folder_of("gemma4_text"), "model.embed_tokens_per_layer"
    scheme = FqnToConfig({name: weight_only(torch.int4)})
    model = load_model(source, scheme, include_input_output_embeddings=True)
    quantized, tokens = (
        quantize(save_model(model, tmp_path / "model", source)),
        torch.tensor([9, 2]),
    )
    expected = model.get_submodule(name).weight.qdata[tokens]
    assert torch.equal(quantized.weights.layer_rows(tokens).codes, expected)


def test_max_size_rounds_only_what_was_left_in_float(trained, quantize):
    folder, _ = trained(A8W4)
    free = quantize(folder)
    size = Budget(free.checkpoint, free.recipe, FUSED, 256, 0).file_bytes(free.plan) / 1e6
    for less, codec in [(-0.001, FP32), (0.001, INT8), (0.08, INT5), (0.083, INT4)]:
        limited = quantize(folder, max_size=size - less)
        assert (limited.plan["embedding"].codec, limited.kept) == (codec, free.kept)
    with pytest.raises(NibbleError, match="this recipe needs"):
        quantize(folder, max_size=size - 0.1)


@pytest.mark.real_model
@pytest.mark.parametrize("backend", ["fused", "xnnpack"])
@pytest.mark.parametrize("scheme", [A8W4, Int8WeightOnlyConfig()], ids=["int4", "int8"])
def test_the_file_computes_with_the_trained_weights(
    trained, tiny_checkpoint, tmp_path, backend, scheme
):
    (folder, model), path, notes = trained(scheme), tmp_path / "model.pte", []
    manifest = export_model(folder, path, backend=backend, check=False, warn=notes.append)
    expected = logits_of(as_floats(model, tiny_checkpoint))
    assert distance(nibblelm.load(path, threads=1).logits(TOKENS), expected) < 0.04
    assert rounding(manifest) == "none; the checkpoint's own quantized weights were kept"
    assert "--quantize" not in rebuild_command(manifest, "model.pt2")
    has_fp32_scales = backend == "xnnpack" and scheme is not A8W4
    assert any("stores scales in" in note for note in notes) != has_fp32_scales
    if backend == "fused":
        stored = StoredMatrices(Artifact.open(path)).read(DOWN)
        assert torch.equal(stored.codes, torchao_down(model).qdata)


def test_first_use_tells_no_recipe_from_int4(trained, monkeypatch):
    monkeypatch.setattr("nibblelm.export.pipeline.check_in_new_process", lambda *_: [])
    monkeypatch.setattr("nibblelm.export.calibration_text.quick_tokens", lambda spec: 256)
    source, notes = ModelSource(trained(A8W4)[0]), []
    path = CachedExport(source).make(notes.append, silent)
    assert CachedExport(source).find() == path
    assert not any("calibrated on" in note for note in notes)
    assert CachedExport(source, "int4", calibrate="auto").find() is None
