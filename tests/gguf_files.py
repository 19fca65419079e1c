"""Tiny GGUF files, with their tensors named and changed as llama.cpp's converter does it.

benchmarks/gguf_agreement.py runs that converter itself on the same models.
"""

import json
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.tiny import CHATML

ARCHITECTURES = {
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_5_text": "qwen35",
}


@dataclass
class Model:
    """What a file will hold. A test may change any of it before `write`."""

    architecture: str
    keys: dict  # "{}." stands for the architecture
    tensors: dict  # fp32, or bytes for one that is among `types`
    types: dict = field(default_factory=dict)

    def quantize(self, kind, *endings):
        """The matrices whose modules end so, or all. Returns itself."""
        for name, tensor in self.tensors.items():
            is_named = name.removesuffix(".weight").endswith(endings or "")
            is_matrix = tensor.ndim == 2 and tensor.shape[1] % 32 == 0
            if is_named and is_matrix and name not in self.types:
                self.tensors[name], self.types[name] = gguf.quantize(tensor, kind), kind
        return self

    def dequantized(self, name):
        return torch.from_numpy(gguf.dequantize(self.tensors[name], self.types[name]))

    def write(self, path, **splitting):
        """Returns the file, or its first part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **splitting)
        for key, value in self.keys.items():
            if value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key.format(self.architecture), value, kind)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(tensor), raw_dtype=self.types.get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def convert(folder):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    fields = config.to_dict()
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    [number] = (it for it, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    model = Model(architecture, _bpe_keys(folder), {})
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace(".dt_bias", ".dt_proj.bias").replace("_scalar", "_scalar.weight")
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        model.tensors[stored] = _changed(stored, tensor, architecture, fields).numpy()
    keys = _usual_keys(fields) | _own_keys(architecture, fields) | _rope_keys(model, fields)
    model.keys |= {f"{{}}.{key}": value for key, value in keys.items()}
    return model


def sentencepiece_keys(path):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    pieces = ModelProto.FromString(path.read_bytes()).pieces
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [it.piece for it in pieces],
        "tokenizer.ggml.scores": [it.score for it in pieces],
        "tokenizer.ggml.token_type": [it.type for it in pieces],
    }


def as_type(model, name, kind, seed=0):
    """Random blocks, of a type that the gguf package can read but not write."""
    rows, columns = model.tensors[name].shape
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(256, size=(rows, columns // weights, size))
    scales = {Type.Q4_K: slice(0, 2), Type.Q6_K: slice(-1, None)}[kind]
    blocks = blocks.astype(np.uint8)
    blocks.view(np.float16)[..., scales] = {Type.Q4_K: (3e-4, 2e-3), Type.Q6_K: 5e-5}[kind]
    model.tensors[name], model.types[name] = blocks.reshape(rows, -1), kind


def _bpe_keys(folder):
    file = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    ids = file["model"]["vocab"]
    controls = len(file["added_tokens"])
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [3] * controls + [1] * (len(ids) - controls),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in file["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHATML,
    }


def _changed(name, tensor, architecture, fields):
    module = name.split(".")[2] if name.startswith("blk.") else name.split(".")[0]
    if architecture in ("llama", "granite", "smollm3") and module in ("attn_q", "attn_k"):
        heads = fields["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture in ("gemma3", "qwen35") and module.endswith("norm") and module != "ssm_norm":
        return tensor + 1
    tensor = tensor.squeeze(1) if tensor.ndim == 3 else tensor
    if architecture != "qwen35":
        return tensor

    def tiled(values):
        heads = (fields["linear_num_key_heads"], -1, len(values) // value_heads)
        return values.unflatten(0, heads).transpose(0, 1).flatten(0, 2)

    value_heads = fields["linear_num_value_heads"]
    if module in ("attn_qkv", "ssm_conv1d"):
        first = len(tensor) - value_heads * fields["linear_value_head_dim"]
        return torch.cat([tensor[:first], tiled(tensor[first:])])
    if module in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"):
        return tiled(-tensor.exp() if module == "ssm_a" else tensor)
    return tiled(tensor.T).T if module == "ssm_out" else tensor


def _usual_keys(fields):
    return {
        "block_count": fields["num_hidden_layers"],
        "context_length": fields["max_position_embeddings"],
        "embedding_length": fields["hidden_size"],
        "feed_forward_length": fields["intermediate_size"],
        "attention.head_count": fields["num_attention_heads"],
        "attention.head_count_kv": fields["num_key_value_heads"],
        "attention.key_length": fields.get("head_dim"),
        "attention.layer_norm_rms_epsilon": fields.get("norm_eps") or fields["rms_norm_eps"],
        "attention.sliding_window": fields.get("sliding_window"),
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
    }


def _own_keys(architecture, fields):
    kinds, width = fields.get("layer_types"), fields["intermediate_size"]
    match architecture:
        case "granite":
            return {
                "attention.scale": fields["attention_multiplier"],
                "embedding_scale": fields["embedding_multiplier"],
                "residual_scale": fields["residual_multiplier"],
                "logit_scale": fields["logits_scaling"],
            }
        case "smollm3":
            has_rope = list(map(bool, fields["no_rope_layers"]))
            return {"attention.rope_pattern": has_rope, "attention.sliding_window": None}
        case "phi3":
            return {"rope.dimension_count": 2 * len(fields["rope_parameters"]["short_factor"])}
        case "gemma4":
            return {
                "attention.key_length": 2 * fields["head_dim"],
                "attention.key_length_swa": fields["head_dim"],
                "attention.sliding_window_pattern": [it == "sliding_attention" for it in kinds],
                "attention.shared_kv_layers": 2,
                "embedding_length_per_layer_input": fields["hidden_size_per_layer_input"],
                "feed_forward_length": [width, width, 2 * width, 2 * width],
            }
        case "lfm2":
            heads = [0 if it == "conv" else fields["num_key_value_heads"] for it in kinds]
            return {
                "attention.head_count_kv": heads,
                "feed_forward_length": 128,  # two thirds, rounded up
                "shortconv.l_cache": fields["conv_L_cache"],
            }
        case "qwen35":
            heads = fields["linear_num_value_heads"]
            return {
                "attention.recurrent_layers": [it == "linear_attention" for it in kinds],
                "rope.dimension_count": fields["head_dim"] // 4,
                "rope.dimension_sections": [11, 11, 10, 0],
                "ssm.conv_kernel": fields["linear_conv_kernel_dim"],
                "ssm.state_size": fields["linear_key_head_dim"],
                "ssm.group_count": fields["linear_num_key_heads"],
                "ssm.time_step_rank": heads,
                "ssm.inner_size": heads * fields["linear_value_head_dim"],
            }
    return {}


def _rope_keys(model, fields):
    """Also adds the tensors that some kinds of RoPE have."""
    by_type = fields["rope_parameters"]
    rope = by_type.get("full_attention", by_type)
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    keys = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": by_type.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.original_context_length": original,
    }
    lists = {}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    elif kind == "longrope":
        stretch = fields["max_position_embeddings"] / original
        keys["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(original)))
        lists = {f"rope_factors_{it}": rope[f"{it}_factor"] for it in ("short", "long")}
    elif kind == "proportional":
        lists = {"rope_freqs": [1] * 2 + [1e30] * 6}
    elif kind == "llama3":
        turns = original / (2 * np.pi * rope["rope_theta"] ** np.linspace(0, 1, 8, endpoint=False))
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        lists = {"rope_freqs": 1 / ((1 - kept) / rope["factor"] + kept)}
    model.tensors |= {f"{name}.weight": np.float32(it) for name, it in lists.items()}
    return keys
