"""Rotary position embeddings. The fields are those of `rope_parameters` in a config.json."""

import math
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct, to_builtins
from torch import Tensor

from nibblelm.artifact.manifest import Count
from nibblelm.errors import NibbleError

Positive = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(gt=0, le=1)]

_LONGEST_STRETCH = 2**24  # positions; fp32 cannot tell later ones apart


class Rope(Struct, frozen=True, tag_field="rope_type", tag="default"):
    rope_theta: Positive

    @property
    def score_scale(self) -> float:
        """transformers multiplies both q and k by an attention factor. This is its square."""
        return 1.0

    def context(self, stated: int) -> int:
        """The longest context, of a model whose max_position_embeddings is `stated`."""
        return stated

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position, [head_dim / 2]. Element i pairs with element i + head_dim / 2."""
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return torch.reciprocal(torch.pow(self.rope_theta, exponents))

    def check_size(self, head_dim: int) -> None:
        """Refuse a number of channels that it has no frequencies for."""

    def describe_scaling(self) -> dict[str, Any] | None:
        return None


class _Scaled(Rope, frozen=True, kw_only=True):
    max_position_embeddings: Count  # the model's
    original_max_position_embeddings: Count  # what it was first trained on
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] | None = None

    def describe_scaling(self) -> dict[str, Any]:
        fields: dict[str, Any] = to_builtins(self)
        return {name: value for name, value in fields.items() if value is not None}

    def _stretched(self, factor: float) -> int:
        """Some configs state the context that scaling reaches, and others the original one."""
        reach = int(min(self.original_max_position_embeddings * factor, _LONGEST_STRETCH))
        return max(self.max_position_embeddings, reach)


class LinearRope(_Scaled, frozen=True, kw_only=True, tag="linear"):
    """Slows every frequency alike."""

    factor: Positive

    def context(self, stated: int) -> int:
        return self._stretched(self.factor)

    def frequencies(self, head_dim: int) -> Tensor:
        return super().frequencies(head_dim) / self.factor


class ProportionalRope(_Scaled, frozen=True, kw_only=True, tag="proportional"):
    """Keeps a share of the frequencies, the fastest, and stops the others."""

    factor: Positive = 1.0
    partial_rotary_factor: Annotated[float, Meta(ge=0, le=1)] = 1.0

    def frequencies(self, head_dim: int) -> Tensor:
        frequencies = super().frequencies(head_dim) / self.factor
        frequencies[int(self.partial_rotary_factor * head_dim // 2) :] = 0
        return frequencies


class Llama3Rope(_Scaled, frozen=True, kw_only=True, tag="llama3"):
    """Slows the frequencies that made few whole turns in the original context."""

    factor: Positive
    low_freq_factor: Positive  # below so many turns, a frequency is divided by `factor`
    high_freq_factor: Positive  # above so many, it is kept; between, the two are blended

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")

    def frequencies(self, head_dim: int) -> Tensor:
        plain = super().frequencies(head_dim)
        turns = plain * (self.original_max_position_embeddings / math.tau)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))

    def describe_scaling(self) -> dict[str, Any]:
        return {
            "factor": self.factor,
            "low_freq_factor": self.low_freq_factor,
            "high_freq_factor": self.high_freq_factor,
            "original_context": self.original_max_position_embeddings,
        }


class DividedRope(Rope, frozen=True, kw_only=True, tag="divided"):
    """Divides each frequency by its own number. GGUF files state the two above in this way."""

    divisors: tuple[Positive, ...]

    def frequencies(self, head_dim: int) -> Tensor:
        return super().frequencies(head_dim) / torch.tensor(self.divisors)

    def check_size(self, head_dim: int) -> None:
        _check_factors("list of divisors", self.divisors, head_dim)

    def describe_scaling(self) -> dict[str, Any]:
        return {"rope_type": "divided", "divisors": self.divisors}


class _Tempered(_Scaled, frozen=True, kw_only=True):
    """Also sharpens the attention, which would flatten over a longer context."""

    factor: Positive | None = None
    attention_factor: Positive | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class YarnRope(_Tempered, frozen=True, kw_only=True, tag="yarn"):
    """As Llama 3's, but it blends by a frequency's index, and not by its turns."""

    beta_fast: NotNegative | None = None  # above so many turns, a frequency is kept
    beta_slow: NotNegative | None = None  # below so many, it is divided by the factor
    truncate: bool | None = True  # the blend starts and ends at whole indices
    mscale: NotNegative | None = None
    mscale_all_dim: NotNegative | None = None

    def __post_init__(self) -> None:
        if self.rope_theta <= 1:
            raise ValueError("YaRN needs a rope_theta above 1")

    @property
    def score_scale(self) -> float:
        def gain(mscale: float) -> float:
            return 1 + 0.1 * mscale * math.log(max(self.stretch, 1))

        if self.attention_factor:
            return self.attention_factor**2
        if self.mscale and self.mscale_all_dim:
            return (gain(self.mscale) / gain(self.mscale_all_dim)) ** 2
        return gain(1) ** 2

    def context(self, stated: int) -> int:
        return self._stretched(self.stretch)

    def frequencies(self, head_dim: int) -> Tensor:
        def index_that_makes(turns: float) -> float:
            slowdown = self.original_max_position_embeddings / (turns * math.tau)
            return head_dim / 2 * math.log(slowdown, self.rope_theta)

        first, last = index_that_makes(self.beta_fast or 32), index_that_makes(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        slowed = (torch.arange(head_dim // 2) - first) / (last - first or 0.001)
        plain = super().frequencies(head_dim)
        return torch.lerp(plain, plain / self.stretch, slowed.clamp(0, 1))


# The next two change every frequency once a sequence grows past some length. The keys in a KV
# cache were rotated before that, so a file has one set of frequencies.


class DynamicRope(_Scaled, frozen=True, kw_only=True, tag="dynamic"):
    """Dynamic NTK, which is plain RoPE up to max_position_embeddings."""


class LongRope(_Tempered, frozen=True, kw_only=True, tag="longrope"):
    """Divides each frequency by its own factor, from one of two sets."""

    short_factor: tuple[Positive, ...]  # up to the original context
    long_factor: tuple[Positive, ...] | None = None
    uses_long_factor: bool = False  # not a field of the file

    @property
    def score_scale(self) -> float:
        if self.attention_factor:
            return self.attention_factor**2
        return 1 + math.log(max(self.stretch, 1), max(self.original_max_position_embeddings, 2))

    def context(self, stated: int) -> int:
        short = min(stated, self.original_max_position_embeddings)
        return stated if self.uses_long_factor else short

    def frequencies(self, head_dim: int) -> Tensor:
        factors = self.long_factor if self.uses_long_factor else self.short_factor
        return super().frequencies(head_dim) / torch.tensor(factors)

    def check_size(self, head_dim: int) -> None:
        for name in ("short_factor", "long_factor"):
            if (factors := getattr(self, name)) is not None:
                _check_factors(name, factors, head_dim)


AnyRope = (
    Rope
    | LinearRope
    | ProportionalRope
    | Llama3Rope
    | DividedRope
    | YarnRope
    | DynamicRope
    | LongRope
)


def _check_factors(name: str, factors: tuple[float, ...], head_dim: int) -> None:
    if len(factors) != head_dim // 2:
        raise NibbleError(
            f"RoPE's {name} has {len(factors)} entries, but {head_dim} rotated channels "
            f"need {head_dim // 2}."
        )


def as_mapping(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """RoPE's parameters as a config states them under `name`, if it does."""
    if not isinstance(stated := fields.get(name) or {}, dict):
        raise ValueError(f"{name} must be an object, not {stated!r}")
    return stated
