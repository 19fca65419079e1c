"""GGUF files read as the models that they were converted from, or are refused by name."""

import struct

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

from nibblelm.checkpoints.gguf.parts import part_names
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.long_context import reaching
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.models.decoder import decoder_logits
from nibblelm.models.families import FAMILIES
from tests.families import WINDOW
from tests.gguf_files import convert

TOKENS = torch.randint(384, (1, WINDOW + 40), generator=torch.Generator().manual_seed(0))
STACKS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@pytest.fixture
def model(tiny_checkpoint):
    return convert(tiny_checkpoint)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


def read(path, **flags):
    return open_checkpoint(ModelSource(path, **flags))


def logits(checkpoint):
    return decoder_logits(checkpoint, TOKENS)[0]


def assert_refused(path, message, **flags):
    with pytest.raises(NibbleError, match=message):
        read(path, **flags)


def stack_tensors(model):
    for whole, parts in STACKS.items():
        for first in [name for name in model.tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in model.tensors for name in names):
                stacked = np.concatenate([model.tensors.pop(name) for name in names])
                model.tensors[first.replace(parts[0], whole)] = stacked


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_family_computes_what_transformers_does(gguf_source_of, path, family):
    folder = gguf_source_of(family)
    model, expected = convert(folder), AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits
    torch.testing.assert_close(logits(read(model.write(path))), expected[0], atol=3e-4, rtol=0)
    stack_tensors(model)
    torch.testing.assert_close(logits(read(model.write(path))), expected[0], atol=3e-4, rtol=0)


def test_the_long_factors_serve_a_long_context(folder_of, path):
    files = (convert(folder_of("phi3")).write(path), folder_of("phi3"))
    ours, theirs = (reaching(read(it), 2000) for it in files)
    assert (read(path).spec.context, ours.spec.context) == (1024, 16384)
    torch.testing.assert_close(logits(ours), logits(theirs), atol=3e-4, rtol=0)


def test_a_window_in_a_llama_file_is_honoured(folder_of, path):
    files = (convert(folder_of("mistral")).write(path), folder_of("mistral"))
    torch.testing.assert_close(*(logits(read(it)) for it in files))


def test_a_head_for_further_tokens_is_left_out(folder_of, path):
    model = convert(folder_of("qwen3_5_text"))
    expected = logits(read(model.write(path)))
    model.keys |= {"{}.block_count": 4, "{}.nextn_predict_layers": 1}
    model.tensors["blk.3.nextn.enorm.weight"] = np.ones(64, np.float32)
    checkpoint = read(model.write(path))
    assert torch.equal(logits(checkpoint), expected)
    assert "multi-token prediction" in checkpoint.notes[0]


@pytest.mark.parametrize("change", [0, 1])
def test_a_head_that_repeats_the_table_is_tied(model, path, change):
    model.tensors["output.weight"] = head = model.tensors["token_embd.weight"].copy()
    head[-1, -1] += change
    assert read(model.write(path)).spec.tied == (not change)


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F16, torch.half), (Type.BF16, torch.bfloat16)])
def test_floats_keep_their_type(model, path, kind, dtype):
    table = torch.from_numpy(model.tensors["token_embd.weight"])
    checkpoint = read(model.quantize(kind).write(path))
    assert (checkpoint.dtype, checkpoint.is_quantized) == (dtype, False)
    assert torch.equal(checkpoint.embedding(), table.to(dtype))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_or_the_folder_stands_for_a_split_model(model, path, small_first_shard):
    expected = logits(read(model.write(path)))
    folder = path.parent / "split"
    model.write(folder / path.name, split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted(folder.iterdir())
    (folder / "mmproj-f16.gguf").touch()
    for name in (*parts, folder):
        checkpoint = read(name)
        assert (checkpoint.name, checkpoint.files) == ("tiny", tuple(parts))
        assert torch.equal(logits(checkpoint), expected)
    model.write(folder / "other.gguf")
    assert_refused(folder, f"several GGUF models: other.gguf, {parts[0].name}")


def test_parts_that_do_not_fit(model, path):
    first = model.write(path, split_max_tensors=8)
    _, second, third = map(first.with_name, part_names(first.name))
    assert_refused(second.rename(path), "split.no = 1 and split.count = 3")
    assert_refused(third, f"{second.name} does not exist")
    second.write_bytes(third.read_bytes())
    assert_refused(first, f"{second.name} has split.no = 2")


def test_the_content_tells_a_gguf_file(model, path):
    assert read(model.write(path).rename(path.with_name("sha256-abc"))).name == "sha256-abc"
    path.write_text("version https://git-lfs.github.com/spec/v1")
    assert_refused(path, "Git LFS pointer")
    path.write_text("<!DOCTYPE html>")
    assert_refused(path, "does not start as a GGUF file")


def test_a_file_cut_anywhere_is_refused(model, path):
    content = model.write(path).read_bytes()
    for size in (0, 3, 20, *np.geomspace(30, len(content) - 1, 40).astype(int)):
        path.write_bytes(content[:size])
        assert_refused(path, f"tiny.gguf is truncated at {size:,} bytes")


def test_a_damaged_header_never_gives_another_error(model, path):
    content, chance = model.write(path).read_bytes(), np.random.default_rng(0)
    end = content.rindex(b".weight") + 40
    for place in [*range(4, 24), *chance.integers(end - 2000, end, size=150)]:
        path.write_bytes(content[:place] + chance.bytes(1) + content[place + 1 :])
        try:
            read(path)
        except NibbleError:
            continue


@pytest.mark.parametrize(("version", "message"), [(1, "version 1"), (3 << 24, "big-endian")])
def test_other_versions(path, version, message):
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + bytes(64))
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.type", "adapter", "a LoRA adapter"),
        ("general.type", "mmproj", "a projector"),
        ("{}.expert_count", 8, "mixture of experts"),
        ("{}.pooling_type", 1, "llama.pooling_type = 1"),
        ("{}.attention.causal", False, "llama.attention.causal = False"),
        ("{}.attention.clamp_kqv", 8.0, "llama.attention.clamp_kqv = 8.0"),
        ("{}.attention.value_length", 8, "llama.attention.value_length = 8"),
        ("{}.attention.head_count_kv", [2, 1], r"head_count_kv = \[2, 1\]"),
        ("{}.rope.dimension_count", 8, "llama.rope.dimension_count = 8"),
        ("{}.rope.scaling.type", "longrope", "llama.rope.scaling.type = 'longrope'"),
        ("{}.rope.scaling.attn_factor", 1.5, "attn_factor = 1.5"),
        ("{}.context_length", None, "lacks the key llama.context_length"),
        ("{}.block_count", "two", "Cannot read llama.block_count"),
        ("{}.block_count", 1, "no use for, such as blk.1."),
        ("{}.block_count", 3, "lacks the tensor blk.2."),
        ("{}.feed_forward_length", 128, r"blk.0.ffn_gate.weight of tiny has the shape \[160, 64\]"),
        ("prism.hadamard.version", 1, "prism.hadamard.version = 1"),
        ("tokenizer.ggml.pre", "falcon", "pre-tokenizer 'falcon'"),
        ("tokenizer.ggml.pre", None, "pre-tokenizer 'default'"),
        ("tokenizer.ggml.model", "t5", "tokenizer 't5'"),
        ("tokenizer.ggml.normalizer.lowercase", True, "normalizer.lowercase = True"),
        ("tokenizer.ggml.token_type", [1], "1 entries for"),
    ],
)
def test_metadata_is_refused_by_name(model, path, key, value, message):
    model.keys[key] = value
    assert_refused(model.write(path), message)


@pytest.mark.parametrize(("name", "message"), [("mamba", "'mamba'.*qwen35"), ("clip", "projector")])
def test_other_architectures(model, path, name, message):
    model.architecture = name
    assert_refused(model.write(path), message)


def test_a_type_that_cannot_be_read(model, path):
    model.tensors["blk.0.attn_q.weight"] = np.zeros((64, 64), np.int8)
    assert_refused(model.write(path), "blk.0.attn_q.weight of tiny.gguf has the type I8")


def test_flags_that_do_not_apply(model, path):
    assert_refused(model.write(path), "Drop --params-path", params_path=path)
    assert_refused(path, "A PEFT adapter fits", lora=path.parent)
