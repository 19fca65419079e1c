"""Each of llama.cpp's architectures, as the config.json that its converter must have read.

A function here says what sets one apart, and the family's own `Config` does the rest.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from msgspec import Meta

from nibblelm.artifact.manifest import Count
from nibblelm.checkpoints.config import parse_config
from nibblelm.checkpoints.gguf.header import Header, TensorInfo
from nibblelm.checkpoints.gguf.metadata import Harmless, Metadata
from nibblelm.checkpoints.gguf.rope import DEFAULT_THETA, read_rope
from nibblelm.errors import NibbleError
from nibblelm.models.families.llama import Config

Fields = dict[str, Any]

_LayerCount = Annotated[int, Meta(ge=0, le=4096)]
_HARMLESS: Harmless = {
    "attention.causal": (True,),
    "pooling_type": (0,),  # any other makes it an embedding model
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.attn_factor": (1,),
    "attention.sliding_window": (0,),
    # These describe tensors, and any of those that the model has no use for is refused.
    **dict.fromkeys(("vocab_size", "expert_*", "ssm.*", "vision.*", "audio.*", "mm.*")),
    # These matter only with a RoPE scaling that reads them, or for images.
    **dict.fromkeys(("rope.scaling.finetuned", "rope.scaling.original_context_length")),
    "rope.dimension_sections": None,
}


class _Model:
    """The keys that every architecture has."""

    def __init__(self, keys: Metadata, tensors: Mapping[str, TensorInfo]) -> None:
        self.keys, self.tensors = keys, tensors
        self.layers = keys.get("block_count", _LayerCount)
        self.layers -= keys.get("nextn_predict_layers", _LayerCount, 0)
        self.dim = keys.get("embedding_length", Count)
        self.heads = self.uniform("attention.head_count", Count)
        self.head_dim = keys.get("attention.key_length", Count, max(self.dim // self.heads, 1))
        self.expect("attention.value_length", self.head_dim)

    def by_layer(self, key: str, kind: Any, *default: Any) -> list[Any]:
        """A key may have one value for all layers, or a list."""
        stated = self.keys.get(key, kind | list[kind], *default)
        values = stated if isinstance(stated, list) else [stated] * max(self.layers, 1)
        if len(values) < max(self.layers, 1):
            raise self.keys.refusal(key)
        return values[: max(self.layers, 1)]

    def uniform(self, key: str, kind: Any, *default: Any) -> Any:
        first, *others = self.by_layer(key, kind, *default)
        if set(others) - {first}:
            raise self.keys.refusal(key)
        return first

    def expect(self, key: str, value: Any) -> None:
        if self.keys.get(key, Any, value) != value:
            raise self.keys.refusal(key)

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.tensors)

    def fields(self, model_type: str, **own: Any) -> Fields:
        """`own`, and the usual reading of each field that it leaves out."""
        if "num_key_value_heads" not in own:
            own["num_key_value_heads"] = self.uniform("attention.head_count_kv", Count, self.heads)
        if "intermediate_size" not in own:
            own["intermediate_size"] = self.uniform("feed_forward_length", Count)
        if "partial_rotary_factor" not in own:
            self.expect("rope.dimension_count", self.head_dim)
        if "token_embd.weight" not in self.tensors:
            raise NibbleError(f"{self.keys.where} lacks the tensor token_embd.weight.")
        return {
            "model_type": model_type,
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": self.dim,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.keys.get("context_length", Count),
            "rms_norm_eps": self.keys.get("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": read_rope(self.keys, self.tensors),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": self.has("attn_output.bias"),
            "mlp_bias": self.has("ffn_down.bias"),
        } | own

    def rotary_share(self) -> float:
        """Half a channel more, so that the family's product does not round down to one less."""
        rotated = self.keys.get("rope.dimension_count", Count, self.head_dim)
        return float((rotated + 0.5 * (rotated < self.head_dim)) / self.head_dim)

    def window(self) -> int | None:
        return self.keys.get("attention.sliding_window", int, None) or None


def _llama(model: _Model) -> Fields:
    """Mistral's files have this architecture too."""
    window = model.window()
    return model.fields("mistral", sliding_window=window) if window else model.fields("llama")


def _granite(model: _Model) -> Fields:
    model.expect("rope.scaling.finetuned", True)  # here it says whether there is any RoPE
    return model.fields(
        "granite",
        attention_multiplier=model.keys.get("attention.scale", float, 0) or None,
        embedding_multiplier=model.keys.get("embedding_scale", float, 0) or 1,
        residual_multiplier=model.keys.get("residual_scale", float, 0) or 1,
        logits_scaling=model.keys.get("logit_scale", float),
    )


def _smollm3(model: _Model) -> Fields:
    has_rope = model.keys.get("attention.rope_pattern", list[bool], [])
    return model.fields("smollm3", no_rope_layers=list(map(int, has_rope)) or None)


def _phi3(model: _Model) -> Fields:
    fields = model.fields(
        "phi3", partial_rotary_factor=model.rotary_share(), sliding_window=model.window()
    )
    original = fields["rope_parameters"].get("original_max_position_embeddings")
    return fields | {"original_max_position_embeddings": original}


def _gemma(model: _Model, model_type: str, **own: Any) -> Fields:
    fields, window = model.fields(model_type, **own), model.window()
    local = {"rope_theta": model.keys.get("rope.freq_base_swa", float, DEFAULT_THETA)}
    return fields | {
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": local,
        },
        "layer_types": ["sliding_attention" if it else "full_attention" for it in _slides(model)],
        "final_logit_softcapping": model.keys.get("final_logit_softcapping", float, 0) or None,
        **({"sliding_window": window} if window else {}),
    }


def _slides(model: _Model) -> list[bool]:
    """Whether each of Gemma's layers has the window."""
    key = "attention.sliding_window_pattern"
    if isinstance(period := model.keys.get(key, Count | list[bool], 6), list):
        pattern = model.by_layer(key, bool)
    else:
        pattern = [(layer + 1) % period != 0 for layer in range(model.layers)]
    return [slides and model.window() is not None for slides in pattern]


def _gemma3(model: _Model) -> Fields:
    # The file does not say how scores are scaled. Only the 27B model, of 62 layers, is unusual.
    scalar = model.dim // model.heads if model.layers == 62 else model.head_dim
    return _gemma(model, "gemma3_text", query_pre_attn_scalar=scalar)


def _gemma4(model: _Model) -> Fields:
    local_dim = model.keys.get("attention.key_length_swa", Count)
    model.expect("attention.value_length_swa", local_dim)
    model.expect("rope.dimension_count_swa", local_dim)
    kv_heads = model.by_layer("attention.head_count_kv", Count, model.heads)
    widths = model.by_layer("feed_forward_length", Count)
    by_layer = {
        str(layer): {"head_dim": local_dim if slides else model.head_dim, "num_key_value_heads": n}
        for layer, (slides, n) in enumerate(zip(_slides(model), kv_heads, strict=False))
    }
    fields = _gemma(
        model,
        "gemma4_text",
        num_key_value_heads=kv_heads[0],
        per_layer_config=by_layer,
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        num_kv_shared_layers=model.keys.get("attention.shared_kv_layers", int, 0),
        hidden_size_per_layer_input=model.keys.get("embedding_length_per_layer_input", int),
    )
    return fields | {"vocab_size_per_layer_input": fields["vocab_size"]}


def _lfm2(model: _Model) -> Fields:
    kv_heads = model.by_layer("attention.head_count_kv", int)
    fields = model.fields(
        "lfm2",
        num_key_value_heads=max(kv_heads),
        layer_types=["full_attention" if count else "conv" for count in kv_heads],
        conv_L_cache=model.keys.get("shortconv.l_cache", int),
        block_auto_adjust_ff_dim=False,
    )
    return fields | {"norm_eps": fields["rms_norm_eps"]}


def _qwen3_5(model: _Model) -> Fields:
    keys = model.keys
    value_heads = keys.get("ssm.time_step_rank", Count)
    recurs = keys.get("attention.recurrent_layers", list[bool], [])
    return model.fields(
        "qwen3_5_text",
        partial_rotary_factor=model.rotary_share(),
        layer_types=["linear_attention" if it else "full_attention" for it in recurs] or None,
        full_attention_interval=keys.get("full_attention_interval", int, 4),
        linear_conv_kernel_dim=keys.get("ssm.conv_kernel", int),
        linear_num_key_heads=keys.get("ssm.group_count", int),
        linear_key_head_dim=keys.get("ssm.state_size", int),
        linear_num_value_heads=value_heads,
        linear_value_head_dim=keys.get("ssm.inner_size", int) // value_heads,
    )


ARCHITECTURES: dict[str, Callable[[_Model], Fields]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda model: model.fields("qwen2"),
    "qwen3": lambda model: model.fields("qwen3"),
    "qwen35": _qwen3_5,
    "smollm3": _smollm3,
}


def read_config(header: Header, architecture: str, where: str) -> Config:
    keys = Metadata(header.metadata, f"{architecture}.", where)
    if keys.get("expert_count", int, 0):
        raise NibbleError(
            f"{where} has the architecture {architecture!r} as a mixture of experts, which is not "
            "supported. Use a dense model."
        )
    if architecture not in ARCHITECTURES:
        raise NibbleError(
            f"{where} has the architecture {architecture!r}, which is not supported. "
            f"Supported: {', '.join(ARCHITECTURES)}."
        )
    fields = ARCHITECTURES[architecture](_Model(keys, header.tensors))
    keys.refuse_unread(_HARMLESS)
    Metadata(header.metadata, "prism.", where).refuse_unread({})  # its weights are transformed
    return parse_config(fields, where)
