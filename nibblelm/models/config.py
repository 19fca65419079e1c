"""A checkpoint's own description of itself, turned into a ModelSpec or refused by name."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from nibblelm.errors import NibbleError
from nibblelm.models.spec import ModelSpec
from nibblelm.runtime.manifest import Count

T = TypeVar("T")
Positive = Annotated[float, msgspec.Meta(gt=0)]

# Fields that change the arithmetic, each with the values that leave it as we compute it.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_scaled_rope": (False,),
    "use_tiktoken": (False,),
    "sliding_window": (),
    "no_rope_layers": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "is_causal": (True,),
    "quantization_config": (),
}
FAMILIES = {"llama": "LlamaForCausalLM"}  # model_type: the architecture that generates text


class _Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive | None = None


class HuggingFaceConfig(msgspec.Struct, frozen=True):
    """What we read of config.json. The defaults are those of transformers."""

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
    rope_parameters: _Rope | None = None  # where transformers 5 keeps rope_theta
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    def spec(self) -> ModelSpec:
        return checked(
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
                norm_eps=self.rms_norm_eps,
                rope_theta=(self.rope_parameters or _Rope()).rope_theta or self.rope_theta,
                tied=self.tie_word_embeddings,
            )
        )


def read_config(path: Path) -> HuggingFaceConfig:
    fields = read_json(path, dict[str, Any])
    family = str(fields.get("model_type"))
    expected = [FAMILIES.get(family)]
    architectures = fields.get("architectures") or expected
    if family not in FAMILIES or architectures != expected:
        raise NibbleError(
            f"The architecture {fields.get('architectures') or ''} with model_type {family!r} is "
            f"not supported. Supported: {', '.join(FAMILIES.values())}."
        )
    refuse_unimplemented(fields, path.name)
    return convert(fields, HuggingFaceConfig, path.name)


def refuse_unimplemented(fields: dict[str, Any], where: str) -> None:
    unimplemented = [
        name
        for name, neutral in NEUTRAL_VALUES.items()
        if fields.get(name) is not None and fields[name] not in neutral
    ]
    unimplemented += [
        name for name in ("rope_scaling", "rope_parameters") if not _is_plain_rope(fields.get(name))
    ]
    if unimplemented:
        settings = ", ".join(f"{name} = {fields[name]!r}" for name in unimplemented)
        raise NibbleError(
            f"{where} sets {settings}. That is not implemented, and the model would give wrong "
            "text without it."
        )


def _is_plain_rope(rope: object) -> bool:
    if not isinstance(rope, dict):
        return rope is None
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    return all(key == "rope_theta" or plain.get(key) == value for key, value in rope.items())


def checked(spec: ModelSpec) -> ModelSpec:
    if spec.n_heads % spec.n_kv_heads:
        raise NibbleError(
            f"The model's {spec.n_heads} heads cannot share {spec.n_kv_heads} KV heads evenly."
        )
    if spec.head_dim == 0 or spec.head_dim % 2:
        raise NibbleError(f"RoPE needs an even head size, and the model's is {spec.head_dim}.")
    return spec


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise NibbleError(f"Cannot read {path}: {error}") from None


def convert(fields: object, shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise NibbleError(f"Cannot read {where}: {error}") from None
