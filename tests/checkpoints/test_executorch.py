"""The params and checkpoints of ExecuTorch's export_llm, held to its model or to transformers."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
from executorch.examples.models.granite.convert_weights import granite_to_executorch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.qwen3.convert_weights import qwen_3_tune_to_meta
from executorch.examples.models.smollm3.convert_weights import smollm_to_meta
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.params import parse_params
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.models.decoder import decoder_logits
from tests.tiny import make_hf_model

SHAPE = {"dim": 64, "hidden_dim": 160, "n_heads": 4, "n_kv_heads": 2, "n_layers": 2}
SHAPE |= {"vocab_size": 384, "ffn_dim_multiplier": 1, "max_context_len": 256}
QK_NORM = {"use_qk_norm": True, "qk_norm_before_rope": True}
TOKENS = torch.randint(384, (1, 200), generator=torch.Generator().manual_seed(0))


def load(folder, state, params, tiny_checkpoint):
    torch.save(state, folder / "converted.pth")
    (folder / "params.json").write_text(json.dumps(params))
    shutil.copytree(tiny_checkpoint, folder, dirs_exist_ok=True, ignore=lambda *_: ["config.json"])
    return open_checkpoint(ModelSource(checkpoint_path=folder / "converted.pth"))


@pytest.mark.parametrize(
    "switches",
    [
        {"use_hf_rope": False, "rope_freq_base": 500.0},
        {"use_scaled_rope": True, "rope_scale_factor": 32, "high_freq_factor": 64},
        {"use_hf_rope": True, "attention_qkv_bias": True, "rope_theta": 1e6},
        {"use_hf_rope": True, "head_dim": 24, "norm_eps": 0.1, **QK_NORM},
        {"use_hf_rope": False, "attention_qkv_bias": True, **QK_NORM},
    ],
    ids=str,
)
def test_every_key_of_model_args_gives_executorchs_logits(tmp_path, tiny_checkpoint, switches):
    args = ModelArgs(**SHAPE, **switches, generate_full_logits=True)
    torch.manual_seed(0)
    model = construct_transformer(args).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(mean=float("norm" in name), std=0.2)
    params = asdict(args) | {"act_fn": args.act_fn.value}
    checkpoint = load(tmp_path, {"model": model.state_dict()}, params, tiny_checkpoint)
    assert (checkpoint.spec.context, checkpoint.notes) == (256, ())
    torch.testing.assert_close(decoder_logits(checkpoint, TOKENS), model(TOKENS), atol=2e-3, rtol=0)


GRANITE = {"attention_multiplier": 0.1, "residual_multiplier": 0.22, "logits_scaling": 8.0}
SMOLLM3 = {"no_rope_layer_interval": 2, "rope_theta": 5e6}


@pytest.mark.parametrize(
    ("family", "converter", "config", "params"),
    [
        ("qwen3", qwen_3_tune_to_meta, {"head_dim": 16}, QK_NORM),
        ("smollm3", smollm_to_meta, SMOLLM3, SMOLLM3),
        (
            "granite",
            granite_to_executorch,
            GRANITE | {"embedding_multiplier": 12.0},
            GRANITE | {"embedding_scale_factor": 12.0, "bos_idx": 0, "act_fn": "silu"},
        ),
    ],
)
def test_a_converted_checkpoint(tmp_path, tiny_checkpoint, family, converter, config, params):
    original = make_hf_model(tmp_path / "original", model_type=family, **config)
    state = converter(load_file(original / "model.safetensors"))
    checkpoint = load(tmp_path, state, SHAPE | params | {"use_hf_rope": True}, tiny_checkpoint)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(original)(TOKENS).logits
    assert (checkpoint.spec.family, checkpoint.spec.tied) == (family, True)
    torch.testing.assert_close(decoder_logits(checkpoint, TOKENS), expected, atol=2e-3, rtol=0)


def test_a_config_json_does_not_stand_in_for_the_params(tmp_path):
    folder = make_hf_model(tmp_path, model_type="qwen3", head_dim=16)
    torch.save(qwen_3_tune_to_meta(load_file(folder / "model.safetensors")), folder / "qwen.pth")
    with pytest.raises(NibbleError, match="--params-path"):
        open_checkpoint(ModelSource(checkpoint_path=folder / "qwen.pth"))


@pytest.mark.parametrize(
    ("n_layers", "interleaved", "note"),
    [(36, False, "in that order"), (4, True, "set that to true")],
)
def test_smollm3s_params_misstate_its_rope(n_layers, interleaved, note):
    fields = SHAPE | SMOLLM3 | {"dim": 2048, "n_layers": n_layers, "use_hf_rope": False}
    params = parse_params(fields, where="params")
    assert params.interleaved == interleaved
    assert note in params.config({}, "params").notes[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_qk_norm", True),
        ("qk_norm_affine", False),
        ("partial_rotary_factor", 0.75),
        ("act_fn", "gelu"),
        ("layer_types", ["conv", "full_attention"]),
        ("quantization_args", {"group_size": 32}),
        ("rope_scaling_short_factor", [1.0] * 8),
    ],
)
def test_other_switches_are_refused_by_name(name, value):
    with pytest.raises(NibbleError, match=name):
        parse_params(SHAPE | {name: value}, where="params")
