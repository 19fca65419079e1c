"""A tiny config for each family."""

from tests.tiny import make_hf_model

WINDOW = 300
WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
CONFIGS = {  # by model_type, each with all that the family can switch on
    "llama": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}},
    "mistral": {
        "sliding_window": WINDOW,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0},
    },
    "qwen2": {**WINDOWED, "max_window_layers": 1, "rope_theta": 1e6},
    "qwen3": {
        "head_dim": 24,
        "attention_bias": True,
        "rms_norm_eps": 0.05,
        "rope_parameters": YARN_ROPE | {"rope_theta": 1e4},
    },
    "smollm3": {
        **WINDOWED,
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "rope_parameters": YARN_ROPE | {"rope_theta": 2e6},
    },
    "granite": {
        "attention_multiplier": 0.125,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 0.5,  # large enough to matter
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "final_logit_softcapping": 6.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        },
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "head_dim": 8,  # its scores are not scaled down
        "global_head_dim": 16,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 384,
        "final_logit_softcapping": 6.0,
        "rms_norm_eps": 0.01,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "block_multiple_of": 32,
    },
    "phi3": {
        "sliding_window": WINDOW,
        "tie_word_embeddings": False,
        "original_max_position_embeddings": 1024,
        "max_position_embeddings": 16384,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
            "long_factor": [1.0, 2.0, 4.0, 8.0, 12.0, 16.0],
        },
    },
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 32,
        "attention_bias": True,
        "rms_norm_eps": 0.01,  # or an answer near zero would magnify any rounding
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
}
NOT_FOR_XNNPACK = {  # with what its refusal names
    "gemma4_text": "keys and values that layers share",
    "lfm2": "ShortConv",
    "qwen3_5_text": "GatedDelta",
}
FOR_GGUF = {  # what must change, since a GGUF file cannot say it or has no block of that width
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"head_dim": 32},
    "smollm3": {"use_sliding_window": False},
    "gemma3_text": {"query_pre_attn_scalar": 32, "num_hidden_layers": 7, "layer_types": None},
    "lfm2": {"conv_bias": False},
}
WITH_TAILS = ("gemma3_text", "gemma4_text", "lfm2", "phi3", "qwen3_5_text")  # windows or states


def make_family_model(folder, family, **overrides):
    return make_hf_model(folder, model_type=family, **CONFIGS[family] | overrides)
