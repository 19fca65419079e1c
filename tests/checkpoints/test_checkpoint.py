import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from tests.tiny import CHATML, STORIES_15M, make_hf_model, make_llama2c_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_hf_model(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


def load(path):
    return open_checkpoint(ModelSource(str(path)))


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "unheard of"}}, "rope_scaling"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, "field `factor`"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "Bidirectional"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "KV heads"),
        ({"vocab_size": 100}, "has only 100"),
        ({"vocab_size": 1600}, "has only 384 tokens, but the model has 1600"),
    ],
)
def test_config_is_refused_by_name_before_the_weights_are_needed(folder, fields, message):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", **fields)
    with pytest.raises(NibbleError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (UP, None),
        (UP, torch.zeros(64, 160)),
        (UP, torch.zeros(160, 64, dtype=torch.int8)),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(64)),
        *[(UP, torch.eye(160, 64).fill_diagonal_(x)) for x in (torch.nan, torch.inf, -torch.inf)],
    ],
)
def test_bad_tensor_is_named(folder, name, tensor):
    edit_tensors(folder, {name: tensor})
    with pytest.raises(NibbleError, match=name):
        checkpoint = load(folder)
        list(map(checkpoint.block, checkpoint.spec.layer(1)))


def test_stored_head_is_tied_only_if_it_equals_the_table(folder):
    table = load(folder).embedding()
    edit_tensors(folder, {"lm_head.weight": table})
    assert load(folder).head().weight is None
    edit_tensors(folder, {"lm_head.weight": -table})
    assert torch.equal(load(folder).head().weight, -table)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_or_missing_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(NibbleError, match=name):
        load(folder)
    path.unlink()
    with pytest.raises(NibbleError, match=name):
        load(folder)


def test_byte_order_marks_and_crlf_change_nothing(folder, original):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    marked, clean = load(folder), load(original)
    assert (marked.spec, marked.text) == (clean.spec, clean.text)
    assert marked.tokenizer_file == clean.tokenizer_file


def test_text_settings(folder):
    plain = load(folder)
    assert plain.name == "tiny"
    assert (plain.text.stop_ids, plain.text.chat_template) == ((2, 0), CHATML)
    assert plain.text.sampling == {}

    edit_json(folder / "generation_config.json", eos_token_id=7, temperature=0.6, top_k=20)
    edit_json(folder / "tokenizer_config.json", bos_token={"content": "<|endoftext|>"})
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    text = load(folder).text
    assert (text.stop_ids, text.chat_template) == ((7, 2), "{{ messages }}")
    assert text.sampling == {"temperature": 0.6, "top_k": 20}
    assert text.special_tokens == {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("template", ["$A", "<|im_start|> $A"])
def test_bos_is_set_exactly_when_transformers_adds_it(folder, template, flag):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", add_bos_token=flag)
    bos = load(folder).text.bos_id
    ours = [bos] * (bos is not None) + tokenizer.encode("Hi", add_special_tokens=False).ids
    assert ours == AutoTokenizer.from_pretrained(folder).encode("Hi")


def test_stories_shape(tmp_path):
    checkpoint = load(make_llama2c_checkpoint(tmp_path, **STORIES_15M))
    spec, text = checkpoint.spec, checkpoint.text
    assert (spec.dim, spec.describe()["hidden_dim"], spec.vocab_size, spec.context) == (
        288,
        768,
        32000,
        256,
    )
    assert spec.tied
    assert (text.tokenizer, text.bos_id, text.stop_ids) == ("sentencepiece", 1, (2, 1))


def test_bad_llama2c_files(tmp_path):
    path = make_llama2c_checkpoint(tmp_path)
    for content in (b"", b"junk"):
        (tmp_path / "tokenizer.model").write_bytes(content)
        with pytest.raises(NibbleError, match="SentencePiece"):
            load(path)
    (tmp_path / "tokenizer.model").unlink()
    with pytest.raises(NibbleError, match="--tokenizer-path"):
        load(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(NibbleError, match="truncated"):
        load(path)
    torch.save({"weights": 1}, path)
    with pytest.raises(NibbleError, match="model_args"):
        load(path)


def test_what_the_command_line_imports_needs_no_torch():
    modules = "sys, nibblelm.checkpoints.source, nibblelm.quant.recipe"
    code = f"import {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
