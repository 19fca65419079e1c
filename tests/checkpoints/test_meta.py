"""Meta's and torchchat's checkpoints, held to the transformers model that they were made from."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import nibblelm
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.params import parse_params
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.models.decoder import decoder_logits
from tests.meta_files import VOCAB_SIZE, fuse_qkv, meta_state, write_shards
from tests.tiny import CHATML, make_hf_model

SCALING = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
META = {"rope_theta": 5e5, "use_scaled_rope": True, "rope_scale_factor": 32, "vocab_size": -1}
TORCHCHAT = {
    "block_size": 512,
    "dim": 64,
    "n_layers": 2,
    "n_local_heads": 2,
    "ffn_dim_multiplier": 1.3,
    "multiple_of": 32,
    "rope_base": 5e5,
    "rope_scaling": SCALING,
    "use_tiktoken": True,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_hf_model(
        tmp_path_factory.mktemp("original"),
        vocab_size=VOCAB_SIZE,
        tie_word_embeddings=False,
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **SCALING},
    )


@pytest.fixture
def shards(original, tmp_path):
    return write_shards(tmp_path / "meta", meta_state(original), 2, **META)


def load(path, **options):
    return open_checkpoint(ModelSource(checkpoint_path=path, **options))


def assert_matches(checkpoint, original):
    tokens = torch.randint(384, (1, 200), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(original)(tokens).logits
    torch.testing.assert_close(decoder_logits(checkpoint, tokens), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("count", "embedding_axis", "name"), [(1, 0, ""), (2, 0, "consolidated.00.pth"), (2, 1, "")]
)
def test_shards(original, tmp_path, count, embedding_axis, name):
    write_shards(tmp_path, meta_state(original), count, embedding_axis, **META)
    assert_matches(load(tmp_path / name), original)


def test_torchchat_with_its_params(original, tmp_path):
    write_shards(tmp_path, fuse_qkv(meta_state(original)), 1, **TORCHCHAT)
    (tmp_path / "consolidated.00.pth").rename(tmp_path / "model.pth")
    params = (tmp_path / "params.json").rename(tmp_path / "7B.json")
    with pytest.raises(NibbleError, match="--params-path"):
        load(tmp_path / "model.pth")
    checkpoint = load(tmp_path / "model.pth", params_path=params)
    assert checkpoint.spec.context == 512
    assert_matches(checkpoint, original)


def test_torchchat_granite_download(tmp_path):
    multipliers = {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
    }
    original = make_hf_model(tmp_path / "original", attention_bias=True, mlp_bias=True)
    config = json.loads((original / "config.json").read_text()) | multipliers
    config |= {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    (original / "config.json").write_text(json.dumps(config))
    folder = shutil.copytree(original, tmp_path / "ours", ignore=shutil.ignore_patterns("model.*"))
    torch.save(fuse_qkv(meta_state(original)), folder / "model.pth")
    assert_matches(load(folder), original)

    flags = dict.fromkeys(("attention_bias", "feed_forward_bias", "tie_word_embeddings"), True)
    (folder / "params.json").write_text(json.dumps({"n_heads": 4} | flags | multipliers))
    (folder / "config.json").unlink()
    assert_matches(load(folder), original)
    assert load(folder).text.chat_template == CHATML


def test_a_table_stored_twice_is_tied(original, shards):
    assert not load(shards).spec.tied
    state = meta_state(original)
    write_shards(shards, state | {"output.weight": state["tok_embeddings.weight"]}, 2)
    assert load(shards).spec.tied
    del state["output.weight"]
    with pytest.raises(NibbleError, match=r"lacks the tensor output\.weight"):
        load(write_shards(shards, state, 2))


@pytest.mark.parametrize(
    ("dim", "n_layers", "fields", "factor", "context"),
    [
        (4096, 32, {}, None, 4096),
        (4096, 32, {"rope_theta": 1000000}, None, 16384),
        (4096, 32, {"rope_theta": 5e5}, None, 8192),
        (4096, 32, {"rope_theta": 5e5, "use_scaled_rope": True}, 8, 131072),
        (2048, 16, {"rope_theta": 5e5, "use_scaled_rope": True}, 32, 131072),
        (3072, 28, {"rope_theta": 5e5, "use_scaled_rope": True, "max_seq_len": 99}, 32, 99),
    ],
)
def test_what_params_leave_unsaid(dim, n_layers, fields, factor, context):
    sizes = {"n_kv_heads": 8, "hidden_dim": 64, "vocab_size": 64}
    sizes |= {} if dim == 4096 else {"n_heads": 32}
    params = parse_params(sizes, fields, {"dim": dim, "n_layers": n_layers}, where="params")
    spec = params.config({}, "params").spec()
    scaling = spec.describe()["rope_scaling"]
    assert (scaling and scaling["factor"], spec.context) == (factor, context)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"use_scaled_rope": True}, "rope_scale_factor"),
        ({"moe": {"num_experts": 8}}, "moe"),
        ({"rope_scaling": {"type": "other"}}, "other"),
        ({"model_type": "flamingo"}, "multimodal"),
        ({"n_heads": None}, "n_heads"),
        ({"hidden_dim": 128}, "w1.weight"),
        ({"n_layers": 1}, "layers.1"),
    ],
)
def test_wrong_params_are_named(shards, params, message):
    (shards / "params.json").write_text(json.dumps({"n_heads": 4} | params))
    with pytest.raises(NibbleError, match=message):
        load(shards)


@pytest.mark.parametrize("option", ["tokenizer_path", "params_path"])
def test_a_folder_in_place_of_a_file(shards, option):
    with pytest.raises(NibbleError, match="is a folder"):
        load(shards, **{option: shards})


def test_missing_and_foreign_shards(original, shards):
    second = (shards / "consolidated.01.pth").rename(shards / "consolidated.02.pth")
    with pytest.raises(NibbleError, match=r"lacks consolidated\.01"):
        load(shards)
    second.unlink()
    with pytest.raises(NibbleError, match="2 of the model's 4 heads"):
        load(shards)
    torch.save(meta_state(original), shards / "consolidated.01.pth")
    with pytest.raises(NibbleError, match="not shards of the same model"):
        load(shards)


@pytest.mark.real_model
def test_export(export, shards, original):
    model = nibblelm.load(export(shards, quantize="none"), threads=1)
    tokens = list(range(300, 340))
    expected = decoder_logits(load(original), torch.tensor([tokens]))[0]
    torch.testing.assert_close(torch.tensor(model.logits(tokens)), expected, atol=0.05, rtol=0)
    reply = model.generate([{"role": "user", "content": "xyzzy"}], max_new_tokens=1)
    assert reply.prompt_tokens > 7
