"""What the user asked for: a preset, or torchchat's JSON. Knows no model and imports no torch."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from nibblelm.errors import NibbleError
from nibblelm.files import parse_json, read_text
from nibblelm.quant.codecs import INTEGER_CODECS, IntegerCodec

FloatType = Literal["fp32", "fp16", "bf16"]

_INT4 = {"embedding": {"bitwidth": 4, "groupsize": 32}, "linear:a8w4dq": {"groupsize": 32}}
QUALITY_BITS = 5.9
LEAST_BITS, MOST_BITS = 3.5, 8
PRESETS: dict[str, dict[str, Any]] = {
    "int4": _INT4,
    "quality": _INT4,  # with a budget of QUALITY_BITS
    "int8": {"embedding": {"bitwidth": 8, "groupsize": 32}, "linear:int8": {"groupsize": 32}},
    "none": {},
}
DTYPES: dict[str, FloatType] = {
    **dict.fromkeys(("fp32", "float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "fast", "fast16"), "bf16"),
}
# Each scheme's options, with their defaults.
SCHEMES: dict[str, dict[str, Any]] = {
    "embedding": {"bitwidth": 8, "groupsize": None, "packed": None},
    "embedding:wx": {"bitwidth": 4, "groupsize": 128, "has_weight_zeros": False},
    "linear:a8w4dq": {"groupsize": 256, "padding_allowed": None},
    "linear:a8wxdq": {"bitwidth": 4, "groupsize": 128, "has_weight_zeros": False},
    "linear:int4": {"groupsize": 256},
    "linear:int8": {"bitwidth": 8, "groupsize": None, "node_type": "*"},
    "precision": {"dtype": None},
    "executor": {"accelerator": "cpu"},
}
NODE_TYPES = {"*": ("layers", "head"), "output": ("head",), "!output": ("layers",)}


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None  # None for the whole row

    @property
    def codec(self) -> IntegerCodec:
        return INTEGER_CODECS[self.bits]


@dataclass(frozen=True)
class Recipe:
    """A part without a scheme stays float."""

    embedding: Scheme | None = None
    layers: Scheme | None = None
    head: Scheme | None = None
    dtype: FloatType | None = None  # None keeps the checkpoint's
    # Budgets, within which each matrix of under 8 bits gets its own width. The second wins.
    bits_per_weight: float | None = None
    max_size_mb: float | None = None
    # Nobody asked for these schemes, so a quantized checkpoint's own take their place.
    is_default: bool = field(default=False, compare=False)
    # The user set `bits_per_weight`, so a model that cannot keep to it is refused.
    is_bits_limit: bool = field(default=False, compare=False)

    @property
    def has_budget(self) -> bool:
        return self.bits_per_weight is not None or self.max_size_mb is not None

    @property
    def schemes(self) -> tuple[Scheme | None, ...]:
        return self.embedding, self.layers, self.head

    @property
    def needs_calibration(self) -> bool:
        return any(it and it.codec.needs_calibration for it in self.schemes)

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if not key.startswith("is_")}


class _Options(msgspec.Struct, frozen=True):
    bitwidth: int = 4
    groupsize: Annotated[int, msgspec.Meta(ge=-1)] | Literal["none", "None"] | None = None
    node_type: Literal["*", "output", "!output"] = "*"
    has_weight_zeros: bool = False
    dtype: str | None = None
    accelerator: str = "cpu"


def parse_recipe(
    recipe: str | dict[str, Any] | Path | None,
    dtype: str | None = None,
    max_size: float | None = None,
    device: str | None = None,
    bits: float | None = None,
) -> Recipe:
    """Read a preset's name, JSON, or a file of JSON. `dtype` and `device` win over the recipe."""
    parts: dict[str, Scheme] = {}
    for name, given in _read(recipe).items():
        options = _options(name, given)
        if name == "precision":
            dtype = dtype or options.dtype
        elif name == "executor":
            if device is None:
                _check_accelerator(options.accelerator)
        else:
            # As in torchchat, schemes apply in order, each to what is still float.
            targets = NODE_TYPES[options.node_type] if "linear" in name else ("embedding",)
            free = [target for target in targets if target not in parts]
            if not free:
                raise NibbleError(
                    f"The recipe's {name!r} would do nothing, because an earlier scheme takes the "
                    "same weights. Remove one, or put the narrower one first."
                )
            parts |= dict.fromkeys(free, _scheme(name, options))
    if max_size is not None and not 0 < max_size < math.inf:
        raise NibbleError(f"--max-size must be a number of megabytes above 0, not {max_size}.")
    if bits is not None and not LEAST_BITS <= bits <= MOST_BITS:
        raise NibbleError(f"--bits must be from {LEAST_BITS} to {MOST_BITS}, not {bits}.")
    if bits is not None and max_size is not None:
        raise NibbleError("--bits and --max-size each set the file's size. Give only one.")
    is_quality = isinstance(recipe, str) and recipe.lower() == "quality"
    return Recipe(
        **parts,
        dtype=_float_type(dtype),
        bits_per_weight=bits or (QUALITY_BITS if is_quality else None),
        max_size_mb=max_size,
        is_default=recipe is None and bits is None,
        is_bits_limit=bits is not None,
    )


def _read(recipe: str | dict[str, Any] | Path | None) -> dict[str, Any]:
    if recipe is None:
        return PRESETS["int4"]
    if isinstance(recipe, dict):
        return recipe
    if isinstance(recipe, str) and recipe.lower() in PRESETS:
        return PRESETS[recipe.lower()]
    inline = isinstance(recipe, str) and recipe.lstrip().startswith(("{", "["))
    try:
        return parse_json(str(recipe) if inline else read_text(Path(recipe)), dict[str, Any])
    except OSError as error:
        raise NibbleError(
            f"The recipe {str(recipe)!r} is not a preset ({', '.join(PRESETS)}), a JSON object "
            f"or a readable file ({error.strerror})."
        ) from None
    except ValueError as error:
        raise NibbleError(f"The recipe {recipe} is not a JSON object: {error}") from None


def _options(name: str, given: object) -> _Options:
    if name not in SCHEMES:
        raise NibbleError(f"Unknown recipe key {name!r}. The keys are {', '.join(SCHEMES)}.")
    defaults = SCHEMES[name]
    try:
        options = msgspec.convert(given, dict[str, Any])
        if unknown := sorted(options.keys() - defaults.keys()):
            raise NibbleError(
                f"Unknown option {unknown[0]!r} in the recipe's {name!r}, "
                f"which takes {', '.join(defaults)}."
            )
        return msgspec.convert(defaults | options, _Options)
    except msgspec.ValidationError as error:
        raise NibbleError(f"The recipe's {name!r} is not valid: {error}") from None


def _scheme(name: str, options: _Options) -> Scheme:
    if options.bitwidth not in INTEGER_CODECS:
        widths = ", ".join(map(str, INTEGER_CODECS))
        raise NibbleError(
            f"The recipe's {name!r} has bitwidth {options.bitwidth}. Use one of {widths}."
        )
    if options.has_weight_zeros:
        raise NibbleError(
            f"The recipe's {name!r} sets has_weight_zeros, but weights here are symmetric. "
            "Set it to false."
        )
    size = options.groupsize
    return Scheme(options.bitwidth, size if isinstance(size, int) and size > 0 else None)


def _check_accelerator(accelerator: str) -> None:
    if accelerator.lower() not in ("cpu", "fast"):
        raise NibbleError(
            f"The recipe's accelerator is {accelerator!r}, but artifacts run on the CPU. "
            "Remove 'executor', or give --device, which says where to calibrate."
        )


def _float_type(name: str | None) -> FloatType | None:
    if name is None:
        return None
    if name.lower() not in DTYPES:
        raise NibbleError(f"Unknown dtype {name!r}. Use one of {', '.join(DTYPES)}.")
    return DTYPES[name.lower()]
