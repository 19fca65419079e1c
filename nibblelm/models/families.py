"""The families that a config.json may name, each as what sets it apart from a plain Llama."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nibblelm.checkpoints.config import HuggingFaceConfig


@dataclass(frozen=True)
class Family:
    architecture: str  # the class in transformers that generates text
    # The fields that a Llama lacks, or defaults otherwise, with transformers' defaults for them.
    fields: Mapping[str, Any] = field(default_factory=dict)
    qkv_bias: bool = False  # whatever the config says
    qk_norm: bool = False
    # Whether a layer has the window, in a config that has one and lists no `layer_types`.
    is_windowed: Callable[[HuggingFaceConfig, int], bool] = lambda config, layer: True


_QWEN_FIELDS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = {  # by model_type
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        _QWEN_FIELDS,
        qkv_bias=True,
        is_windowed=lambda config, layer: layer >= config.max_window_layers,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN_FIELDS | {"head_dim": 128},
        qk_norm=True,
        is_windowed=lambda config, layer: layer >= config.max_window_layers,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
            "sliding_window": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
        },
        is_windowed=lambda config, layer: not config.has_rope(layer),
    ),
    "granite": Family(
        "GraniteForCausalLM",
        {
            "attention_multiplier": 1.0,
            "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0,
            "logits_scaling": 1.0,
        },
    ),
}
