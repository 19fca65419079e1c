"""Rotary position embeddings. The fields are those of `rope_parameters` in a config.json."""

import math
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct
from torch import Tensor

from nibblelm.artifact.manifest import Count

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, forbid_unknown_fields=True, tag_field="rope_type", tag="default"):
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] | None = None

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position, [head_dim / 2]. Element i pairs with element i + head_dim / 2."""
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return torch.reciprocal(torch.pow(self.rope_theta, exponents))

    def rotate(self, x: Tensor, start: int) -> Tensor:
        """Each head of [batch, heads, T, head_dim], by its position, counted from `start`."""
        positions = torch.arange(start, start + x.shape[2], dtype=torch.float32)
        angles = torch.outer(positions, self.frequencies(x.shape[3]))
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def describe_scaling(self) -> dict[str, Any] | None:
        return None


class Llama3Rope(Rope, frozen=True, kw_only=True, tag="llama3"):
    """Slows the frequencies that made few whole turns in the original context."""

    factor: Positive
    low_freq_factor: Positive  # below so many turns, a frequency is divided by `factor`
    high_freq_factor: Positive  # above so many, it is kept; between, the two are blended
    original_max_position_embeddings: Count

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
