"""Every family, as a tiny random model of transformers', against everything that runs one."""

import json
import random
import shutil
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import nibblelm
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.export.calibration_text import CalibrationRequest
from nibblelm.export.fused import FUSED
from nibblelm.export.quantize import quantize_model
from nibblelm.models.decoder import decoder_logits
from nibblelm.models.families import FAMILIES
from nibblelm.progress import silent
from nibblelm.quant.recipe import parse_recipe
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.simulation import simulated_logits
from nibblelm.verify.eager import load_eager
from tests.families import LLAMA3_ROPE, NOT_FOR_XNNPACK, WINDOW, WINDOWED
from tests.tiny import WORDS

PTE_EXPORTS = [
    *((family, "fused") for family in FAMILIES),
    *((family, "xnnpack") for family in FAMILIES if family not in NOT_FOR_XNNPACK),
]
QUICK_PACKAGES = ("gemma4_text", "qwen3_5_text")  # each .pt2 takes a compiler's time
EXPORTS = [
    *PTE_EXPORTS,
    *(
        pytest.param(f, "aoti", marks=() if f in QUICK_PACKAGES else pytest.mark.slow)
        for f in FAMILIES
    ),
]
FACTORS = {"short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]}
TOKENS = torch.randint(384, (1, 900), generator=torch.Generator().manual_seed(0))

every_family = pytest.mark.parametrize("family", FAMILIES)


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=count))


@pytest.fixture(scope="module")
def held_out(folder_of):
    """Other text of the calibration text's kind. The families share a tokenizer."""
    tokenizer = Tokenizer.from_file(str(folder_of("llama") / "tokenizer.json"))
    return torch.tensor([tokenizer.encode(words(WINDOW, seed=1)).ids[:WINDOW]])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "text.txt"
    path.write_text(words(2000, seed=0), encoding="utf-8")
    return path


@cache
@torch.no_grad()
def reference(folder, tokens):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits[0]


def errors(logits, folder, tokens=TOKENS):
    """Relative, at each position."""
    expected = reference(folder, tokens)[: len(logits)]
    return (torch.as_tensor(logits) - expected).norm(dim=1) / expected.norm(dim=1)


def load(folder):
    return open_checkpoint(ModelSource(str(folder)))


def simulated_error(folder, tokens, recipe, calibrate, work_folder):
    model = quantize_model(
        load(folder),
        parse_recipe(recipe),
        FUSED,
        256,
        CalibrationRequest(calibrate),
        0,
        work_folder,
        silent,
    )
    logits = simulated_logits(model.weights, tokens, FUSED.round_inputs)
    return errors(logits[0], folder, tokens).mean()


def artifact_logits(path, tokens=TOKENS):
    model = nibblelm.load(path, threads=1)
    return model.logits(tokens[0, : model.context].tolist())


def with_config(original, tmp_path, fields, without=()):
    folder = shutil.copytree(original, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if name not in without} | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@every_family
def test_the_float_decoder_matches_transformers(folder_of, family):
    folder = folder_of(family)
    assert errors(decoder_logits(load(folder), TOKENS)[0], folder).max() < 2e-4


@every_family
def test_eager_matches_transformers(folder_of, family):
    folder = folder_of(family)
    assert errors(load_eager(folder, threads=1).logits(TOKENS[0].tolist()), folder).max() < 2e-4


@every_family
def test_rotation_leaves_the_logits_unchanged(folder_of, family):
    folder = folder_of(family)
    rotated = RotatedWeights(load(folder))
    limit = 1e-2 if rotated.spec.tied else 2e-4  # a tied table's basis is stored in fp16
    assert errors(decoder_logits(rotated, TOKENS)[0], folder).max() < limit


@pytest.mark.real_model
@pytest.mark.parametrize(("family", "backend"), EXPORTS)
def test_a_float_export_matches_transformers(export, folder_of, family, backend):
    folder = folder_of(family)
    logits = artifact_logits(export(folder, quantize="none", backend=backend))
    assert len(logits) == TOKENS.shape[1]
    assert errors(logits, folder).max() < 0.01  # the cache may be fp16


@pytest.mark.real_model
@every_family
def test_calibration_and_then_more_bits_lower_the_error(
    folder_of, family, text, held_out, tmp_path
):
    plain, calibrated, quality = (
        simulated_error(folder_of(family), held_out, recipe, calibrate, tmp_path)
        for recipe, calibrate in [("int4", "off"), ("int4", text), ("quality", text)]
    )
    assert plain > calibrated > quality


@pytest.mark.real_model
@pytest.mark.parametrize(("family", "backend"), PTE_EXPORTS)
def test_a_calibrated_int4_export_passes_its_check_and_beats_plain_rounding(
    export, folder_of, family, backend, text, held_out, tmp_path
):
    folder = folder_of(family)
    path = export(folder, quantize="int4", calibrate=text, backend=backend, check=True)
    manifest = nibblelm.load(path).manifest
    encoding = "int4" if backend == "xnnpack" else "int4i"
    multiplied = [matrix for matrix in manifest.matrices if matrix.name != "layer_embedding"]
    assert manifest.calibration and {matrix.encoding for matrix in multiplied} == {encoding}
    plain = simulated_error(folder, held_out, "int4", "off", tmp_path)
    assert errors(artifact_logits(path, held_out), folder, held_out).mean() < plain


@pytest.mark.real_model
@pytest.mark.filterwarnings("ignore:.*two sets of frequencies")
def test_a_context_past_the_original_one_takes_the_long_frequencies(export, folder_of):
    folder, tokens = folder_of("phi3"), torch.cat([TOKENS, TOKENS], dim=1)
    path = export(folder, quantize="none", max_seq_length=tokens.shape[1])
    assert errors(artifact_logits(path, tokens), folder, tokens).max() < 0.01
    assert nibblelm.load(path).manifest.max_context == 16384


@pytest.mark.parametrize(("family", "cause"), NOT_FOR_XNNPACK.items())
def test_xnnpack_refuses_by_name_what_it_cannot_express(export, folder_of, family, cause):
    with pytest.raises(NibbleError, match=rf"{family}\) has {cause}.*--backend fused"):
        export(folder_of(family), backend="xnnpack")


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE, "pretraining_tp": 1}),
        ("mistral", {"rope_theta": 1e6, "sliding_window": None}),
        ("mistral", {"use_sliding_window": False}),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 0, "use_mrope": False}),
        ("qwen2", {"rope_scaling": {"type": "default"}}),
        ("qwen3", {**WINDOWED, "max_window_layers": 1, "rope_scaling": None}),
        (
            "gemma3_text",
            {"rope_theta": 5e5, "rope_local_base_freq": 500, "sliding_window_pattern": 2},
        ),
        (
            "gemma3_text",
            {"rope_scaling": {"rope_type": "linear", "factor": 8}, "sliding_window_pattern": 3},
        ),
        (
            "gemma4_text",
            {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16},
        ),
        (
            "lfm2",
            {"full_attn_idxs": [1], "block_ff_dim": 160, "intermediate_size": 7, "norm_eps": 0.1},
        ),
        ("phi3", {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "su", **FACTORS}}),
        ("qwen3_5_text", {"full_attention_interval": 2, "partial_rotary_factor": 0.5}),
        ("smollm3", {}),
        ("smollm3", {"no_rope_layers": [0, 1, 1], "use_sliding_window": False}),
    ],
)
def test_configs_as_transformers_4_wrote_them(folder_of, tmp_path, family, fields):
    newer = ("rope_parameters", "layer_types", "no_rope_layers", "per_layer_config")
    folder = with_config(folder_of(family), tmp_path, fields, without=newer)
    assert errors(decoder_logits(load(folder), TOKENS)[0], folder).max() < 2e-4


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("qwen2", "rope_scaling", {"type": "yarn", "factor": -4.0}),
        ("qwen3", "rope_parameters", {"full_attention": {"rope_type": "default"}}),
        ("llama", "rope_parameters", LLAMA3_ROPE | {"partial_rotary_factor": 0.5}),
        ("llama", "rope_parameters", LLAMA3_ROPE | {"high_freq_factor": 1.0}),
        ("llama", "rope_scaling", "linear"),
        ("llama", "is_causal", False),
        ("qwen2", "layer_types", ["sliding_attention"]),
        ("qwen3", "layer_types", ["linear_attention"] * 2),
        ("mistral", "sliding_window", 0),
        ("smollm3", "no_rope_layers", [1]),
        ("gemma3_text", "hidden_activation", "gelu"),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "attention_k_eq_v", True),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("lfm2", "layer_types", ["linear_attention"] * 3),
    ],
)
def test_a_field_is_refused_by_name_before_the_weights_are_needed(
    folder_of, tmp_path, family, name, value
):
    folder = with_config(folder_of(family), tmp_path, {name: value})
    (folder / "model.safetensors").unlink()
    with pytest.raises(NibbleError, match=rf"config\.json.*\b{name}|{name} of config\.json"):
        load(folder)
