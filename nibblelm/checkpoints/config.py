"""A checkpoint's own description of itself, turned into a ModelSpec or refused by name."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from nibblelm.artifact.manifest import Count
from nibblelm.checkpoints.foreign_formats import already_quantized
from nibblelm.errors import NibbleError
from nibblelm.files import read_json
from nibblelm.models.families import FAMILIES, Family
from nibblelm.models.spec import Llama3Scaling, ModelSpec

T = TypeVar("T")
Positive = Annotated[float, msgspec.Meta(gt=0)]

# Fields that change the arithmetic, each with the values that leave it a plain Llama's. Any other
# value is refused, unless the field is one of the model's family's own.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_scaled_rope": (False,),
    "sliding_window": (),
    "no_rope_layers": (),
    "no_rope_layer_interval": (),
    "rope_scaling": (),
    "rope_parameters": (),
    "dual_chunk_attention_config": (),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "is_causal": (True,),
}


class _PlainRope(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="rope_type", tag="default"
):
    rope_theta: Positive | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] | None = None

    def scaling(self) -> Llama3Scaling | None:
        return None


class _Llama3Rope(_PlainRope, frozen=True, kw_only=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")

    def scaling(self) -> Llama3Scaling:
        bounds = (self.low_freq_factor, self.high_freq_factor)
        return Llama3Scaling(self.factor, *bounds, self.original_max_position_embeddings)


class HuggingFaceConfig(msgspec.Struct, frozen=True):
    """What we read of config.json. The defaults are a Llama's in transformers."""

    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_parameters: _PlainRope | _Llama3Rope = _PlainRope()
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    no_rope_layers: list[int] | None = None  # despite the name, 1 for a layer that has RoPE
    no_rope_layer_interval: Count | None = None
    attention_multiplier: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def __post_init__(self) -> None:
        for name in ("layer_types", "no_rope_layers"):
            if (entries := getattr(self, name)) and len(entries) < self.num_hidden_layers:
                raise ValueError(f"{name} has fewer entries than the model has layers")
        if "sliding_attention" in (self.layer_types or ()) and self.window is None:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def window(self) -> int | None:
        has_switch = "use_sliding_window" in self.family.fields  # Mistral ignores it
        return None if has_switch and not self.use_sliding_window else self.sliding_window

    def is_windowed(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return self.window is not None and self.family.is_windowed(self, layer)

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return not self.no_rope_layer_interval or (layer + 1) % self.no_rope_layer_interval != 0

    def spec(self) -> ModelSpec:
        layers = range(self.num_hidden_layers)
        windowed = tuple(filter(self.is_windowed, layers))
        # Our residual stream is the model's divided by its residual multiplier. Only norms read
        # it, and they undo that once their epsilon is scaled too. So no matrix is touched.
        residual = self.residual_multiplier
        return _checked(
            ModelSpec(
                family=self.model_type,
                vocab_size=self.vocab_size,
                dim=self.hidden_size,
                hidden_dim=self.intermediate_size,
                n_layers=self.num_hidden_layers,
                n_heads=self.num_attention_heads,
                n_kv_heads=self.num_key_value_heads or self.num_attention_heads,
                head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
                context=self.max_position_embeddings,
                norm_eps=self.rms_norm_eps / residual**2,
                rope_theta=self.rope_parameters.rope_theta or self.rope_theta,
                tied=self.tie_word_embeddings,
                rope_scaling=self.rope_parameters.scaling(),
                layers_without_rope=tuple(layer for layer in layers if not self.has_rope(layer)),
                window=self.window if windowed else None,
                windowed_layers=windowed,
                qk_norm=self.family.qk_norm,
                attention_multiplier=self.attention_multiplier,
                embedding_scale=self.embedding_multiplier / residual,
            )
        )


def read_config(path: Path) -> HuggingFaceConfig:
    return parse_config(read_json(path, dict[str, Any]), path.name)


def parse_config(fields: dict[str, Any], where: str) -> HuggingFaceConfig:
    if fields.get("quantization") or fields.get("quantization_config"):
        field = "quantization" if fields.get("quantization") else "quantization_config"
        method = fields[field].get("quant_method") if isinstance(fields[field], dict) else None
        by = method or ("MLX" if field == "quantization" else "another tool")
        raise already_quantized(f"{where} sets {field} ({by})")
    model_type, architectures = str(fields.get("model_type")), fields.get("architectures")
    family = FAMILIES.get(model_type)
    if family is None or (architectures and architectures != [family.architecture]):
        raise NibbleError(
            f"The architecture {architectures or ''} with model_type {model_type!r} is not "
            f"supported. Supported: {', '.join(known.architecture for known in FAMILIES.values())}."
        )
    _refuse_unimplemented(fields, where, {*family.fields, "rope_scaling", "rope_parameters"})
    fields = {**family.fields, **fields, "rope_parameters": _rope_fields(fields, where)}
    return convert(fields, HuggingFaceConfig, where)


def _refuse_unimplemented(fields: dict[str, Any], where: str, implemented: Collection[str]) -> None:
    unimplemented = {
        name: fields[name]
        for name, neutral in NEUTRAL_VALUES.items()
        if name not in implemented and fields.get(name) not in (None, *neutral)
    }
    if unimplemented:
        raise _refusal(unimplemented, where)


def _rope_fields(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """As transformers 5 writes them. Before it they were `rope_scaling`, at first with `type`."""
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = convert(fields.get(name) or {}, dict[str, Any], f"{name} of {where}")
    rope = {"rope_type": rope.get("type", "default")} | {k: rope[k] for k in rope if k != "type"}
    if rope["rope_type"] not in ("default", "llama3"):
        raise _refusal({name: fields[name]}, where)
    return rope


def _refusal(fields: dict[str, Any], where: str) -> NibbleError:
    settings = ", ".join(f"{name} = {value!r}" for name, value in fields.items())
    return NibbleError(
        f"{where} sets {settings}. That is not implemented, and the model would give wrong "
        "text without it."
    )


def _checked(spec: ModelSpec) -> ModelSpec:
    if spec.n_heads % spec.n_kv_heads:
        raise NibbleError(
            f"The model's {spec.n_heads} heads cannot share {spec.n_kv_heads} KV heads evenly."
        )
    if spec.head_dim == 0 or spec.head_dim % 2:
        raise NibbleError(f"RoPE needs an even head size, and the model's is {spec.head_dim}.")
    return spec


def convert(fields: object, shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise NibbleError(f"Cannot read {where}: {error}") from None
