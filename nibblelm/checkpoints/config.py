"""A checkpoint's own description of itself, read by its family or refused by name."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from nibblelm.checkpoints.foreign_formats import already_quantized
from nibblelm.errors import NibbleError
from nibblelm.files import read_json
from nibblelm.models.families import FAMILIES
from nibblelm.models.families.llama import Config

T = TypeVar("T")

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


def read_config(path: Path) -> Config:
    return parse_config(read_json(path, dict[str, Any]), path.name)


def parse_config(fields: dict[str, Any], where: str) -> Config:
    if fields.get("quantization") or fields.get("quantization_config"):
        field = "quantization" if fields.get("quantization") else "quantization_config"
        method = fields[field].get("quant_method") if isinstance(fields[field], dict) else None
        by = method or ("MLX" if field == "quantization" else "another tool")
        raise already_quantized(f"{where} sets {field} ({by})")
    model_type, architectures = str(fields.get("model_type")), fields.get("architectures")
    family = FAMILIES.get(model_type)
    if family is None or (architectures and architectures != [family.ARCHITECTURE]):
        raise NibbleError(
            f"The architecture {architectures or ''} with model_type {model_type!r} is not "
            f"supported. Supported: {', '.join(known.ARCHITECTURE for known in FAMILIES.values())}."
        )
    _refuse_unimplemented(fields, where, family.__struct_fields__)
    rope = _rope_fields(fields, where)
    rope["rope_theta"] = rope.get("rope_theta") or fields.get("rope_theta", family.ROPE_THETA)
    config: Config = convert(fields | {"rope_parameters": rope}, family, where)
    return config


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


def convert(fields: object, shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise NibbleError(f"Cannot read {where}: {error}") from None
