"""RoPE's parameters, which a GGUF file keeps partly in keys and partly in tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from nibblelm.checkpoints.config import unimplemented
from nibblelm.checkpoints.gguf.blocks import read_floats
from nibblelm.checkpoints.gguf.header import TensorInfo
from nibblelm.checkpoints.gguf.metadata import Metadata

DEFAULT_THETA = 10000.0  # llama.cpp's, for every architecture

DIVISORS, SHORT, LONG = TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)


def read_rope(keys: Metadata, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """As `rope_parameters` in a config.json."""
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0))
    factor = 1.0 if kind == "none" else factor or 1.0
    original = keys.get("rope.scaling.original_context_length", int, None)
    rope = {
        "rope_theta": keys.get("rope.freq_base", float, DEFAULT_THETA),
        "original_max_position_embeddings": original,
    }
    lists = {
        name: read_floats(tensors[name], torch.arange(tensors[name].rows)).flatten().tolist()
        for name in TENSORS
        if name in tensors
    }
    is_linear = kind in ("linear", "none")
    if lists.keys() == {SHORT, LONG} and (is_linear or kind == "longrope") and factor == 1:
        return rope | {
            "rope_type": "longrope",
            "short_factor": lists[SHORT],
            "long_factor": lists[LONG],
            "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0),
        }
    if lists.keys() == {DIVISORS} and is_linear:
        return rope | {"rope_type": "divided", "divisors": [factor * it for it in lists[DIVISORS]]}
    if not lists and is_linear:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    if not lists and kind == "yarn":
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "attention_factor": keys.get("rope.scaling.yarn_attn_factor", float, None),
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float, None),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float, None),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
        }
    stated = {f"{keys.prefix}rope.scaling.type": kind, "the factor": factor, "tensors": list(lists)}
    raise unimplemented(stated, keys.where)
