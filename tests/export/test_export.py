"""Exported files, run by the runtime, against transformers."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibblelm
from ci.exports import SMOL
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.export import export_model
from tests.faults import check_fidelity
from tests.tiny import make_hf_model


def reference_logits(checkpoint, tokens):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def random_tokens(artifact, count):
    return (
        np.random.default_rng(0)
        .integers(Artifact.open(artifact).manifest.vocab_size, size=count)
        .tolist()
    )


def relative_error(artifact, checkpoint, count):
    tokens = random_tokens(artifact, count)
    expected = reference_logits(checkpoint, tokens)
    error = nibblelm.load(artifact).logits(tokens) - expected
    return (np.linalg.norm(error, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("count", [1, 255, 256, 257, 1500])
def test_a_float_export_matches_transformers_across_chunks(
    tiny_float_artifact, tiny_checkpoint, count
):
    assert relative_error(tiny_float_artifact, tiny_checkpoint, count) < 0.01


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.real_model
def test_biases_and_odd_widths_survive(export, tmp_path, tied):
    checkpoint = make_hf_model(
        tmp_path,
        attention_bias=True,
        mlp_bias=True,
        hidden_size=72,
        intermediate_size=100,
        head_dim=24,
        tie_word_embeddings=tied,
    )
    assert relative_error(export(checkpoint, quantize="none"), checkpoint, 80) < 0.01
    assert relative_error(export(checkpoint, quantize="int8"), checkpoint, 80) < 0.15


@pytest.mark.real_model
def test_a_tied_table_is_stored_once(export, tmp_path):
    checkpoint = make_hf_model(tmp_path, vocab_size=8000, tie_word_embeddings=True)
    manifest = Artifact.open(export(checkpoint)).manifest
    assert manifest.weight_bytes == pytest.approx(manifest.parameters * 4.5 / 8)
    assert manifest.weight_bytes < manifest.program.bytes < 1.1 * manifest.weight_bytes


@pytest.mark.parametrize(
    "backend", ["fused", pytest.param("xnnpack", marks=pytest.mark.real_model)]
)
def test_the_shortest_context_holds_a_prompt_and_a_reply(export, tiny_checkpoint, backend):
    with pytest.raises(NibbleError, match="takes 2 to"):
        export(tiny_checkpoint, backend=backend, max_seq_length=1)
    path = export(tiny_checkpoint, backend=backend, max_seq_length=2, quantize="int8")
    assert check_fidelity(path, threads=1).failures == []
    assert len(nibblelm.load(path, threads=1).generate([5], ignore_eos=True).token_ids) == 1


@pytest.mark.real_model
def test_the_same_export_gives_the_same_bytes(export_afresh, tiny_checkpoint, tiny_artifact):
    assert export_afresh(tiny_checkpoint).read_bytes() == tiny_artifact.read_bytes()


def test_a_failure_in_a_late_layer_leaves_the_earlier_file(tiny_checkpoint, tmp_path):
    checkpoint = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    weights = load_file(checkpoint / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(weights, checkpoint / "model.safetensors")
    output = tmp_path / "m.pte"
    output.write_bytes(b"earlier")
    with pytest.raises(NibbleError, match=r"layers\.1\.mlp\.down_proj"):
        export_model(checkpoint, output, calibrate="off")
    assert output.read_bytes() == b"earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"model", "m.pte"}


@pytest.mark.real_model
def test_the_real_model_is_wholly_quantized_and_small(smol_artifact):
    manifest = Artifact.open(smol_artifact).manifest
    assert {(matrix.encoding, matrix.group_size) for matrix in manifest.matrices} == {("int4", 32)}
    assert smol_artifact.stat().st_size <= 80e6


@pytest.mark.real_model
def test_the_real_model_in_float_says_what_transformers_says(export_afresh):
    prompt = AutoTokenizer.from_pretrained(SMOL)("The capital of France is", return_tensors="pt")
    reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokens = reference.generate(**prompt, max_new_tokens=40, do_sample=False)[0].tolist()

    model = nibblelm.load(export_afresh(SMOL, quantize="none"))
    done = model.generate("The capital of France is", max_new_tokens=40, temperature=0)
    assert list(done.token_ids) == [token for token in tokens[5:] if token != 2]
    assert np.abs(model.logits(tokens) - reference_logits(SMOL, tokens)).max() < 0.05
