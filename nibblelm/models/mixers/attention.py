"""Causal grouped-query attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.artifact.manifest import CacheLayer
from nibblelm.errors import NibbleError
from nibblelm.models.mixers.mixer import InnerRotation, LinearShape, Mixer, Product, Run
from nibblelm.models.norm import rms_norm
from nibblelm.models.rope import LongRope, Rope


@dataclass(frozen=True)
class Attention(Mixer):
    kind = "attention"

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None  # how many positions a token sees, its own included
    qk_norm_eps: float | None = None  # for an RMSNorm on each head of q and k, before RoPE
    multiplier: float | None = None  # of the scores, in place of the usual one
    qkv_bias: bool = False
    out_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise NibbleError(
                f"The model's {self.heads} heads cannot share {self.kv_heads} KV heads evenly."
            )
        if self.head_dim == 0 or self.head_dim % 2:
            raise NibbleError(f"RoPE needs an even head size, and the model's is {self.head_dim}.")
        if isinstance(self.rope, LongRope) and len(self.rope.short_factor) != self.head_dim // 2:
            raise NibbleError(
                f"RoPE's short_factor has {len(self.rope.short_factor)} entries, but a head of "
                f"size {self.head_dim} needs {self.head_dim // 2}."
            )

    @property
    def scale(self) -> float:
        usual = self.multiplier or float(self.head_dim**-0.5)
        return usual * self.rope.score_scale if self.rope else usual

    @property
    def cache(self) -> CacheLayer:
        return CacheLayer("attention", self.kv_heads, self.head_dim)

    def linears(self, dim: int) -> dict[str, LinearShape]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "qkv": LinearShape({"q": q, "k": kv, "v": kv}, dim, "reads", self.qkv_bias),
            "out": LinearShape({"out": dim}, q, "writes", self.out_bias),
        }

    def gains(self) -> dict[str, int]:
        return dict.fromkeys(("q_norm", "k_norm") if self.qk_norm_eps else (), self.head_dim)

    def inner_rotations(self) -> list[InnerRotation]:
        first_value = (self.heads + self.kv_heads) * self.head_dim
        return [InnerRotation("qkv", first_value, "out", self.head_dim)]

    def forward(
        self, x: Tensor, linear: Product, gains: Mapping[str, Tensor], runs: Sequence[Run]
    ) -> Tensor:
        qkv = linear("qkv", x)
        mixed = [self._attend(qkv[:, run.rows], gains, run) for run in runs]
        return linear("out", torch.cat(mixed, dim=1))

    def _attend(self, qkv: Tensor, gains: Mapping[str, Tensor], run: Run) -> Tensor:
        """[batch, T, q + k + v] -> [batch, T, q]"""
        heads = torch.unflatten(qkv, -1, (-1, self.head_dim)).transpose(1, 2)
        q, k, v = heads.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], dim=1)
        if eps := self.qk_norm_eps:
            q, k = rms_norm(q, gains["q_norm"], eps), rms_norm(k, gains["k_norm"], eps)
        if self.rope:
            q, k = self.rope.rotate(q, run.start), self.rope.rotate(k, run.start)
        k, v = run.remember(k, v)
        seen = None
        if run.start or self.window:
            seen = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(run.start)
            seen = seen.triu(run.start + 1 - self.window) if self.window else seen
        mixed = functional.scaled_dot_product_attention(
            q, k, v, seen, is_causal=seen is None, scale=self.scale, enable_gqa=True
        )
        return mixed.transpose(1, 2).flatten(2)

    @classmethod
    def describe(cls, layers: Mapping[int, Self]) -> dict[str, Any]:
        first = layers[min(layers)]
        rope = next((mixer.rope for mixer in layers.values() if mixer.rope), None)
        windows = {layer: mixer.window for layer, mixer in layers.items() if mixer.window}
        return {
            "n_heads": first.heads,
            "n_kv_heads": first.kv_heads,
            "head_dim": first.head_dim,
            "rope_theta": rope and rope.rope_theta,
            "rope_scaling": rope and rope.describe_scaling(),
            "layers_without_rope": [layer for layer, mixer in layers.items() if not mixer.rope],
            "window": min(windows.values(), default=None),
            "windowed_layers": list(windows),
            "qk_norm": first.qk_norm_eps is not None,
            "attention_multiplier": first.multiplier,
        }
