"""The shape and arithmetic of a decoder, whatever checkpoint it came from."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the RoPE frequencies that made few whole turns in the original context."""

    factor: float
    low_freq_factor: float  # below so many turns, a frequency is divided by `factor`
    high_freq_factor: float  # above so many, it is kept; between, the two are blended
    original_context: int

    def apply(self, frequencies: torch.Tensor) -> torch.Tensor:
        turns = frequencies * (self.original_context / math.tau)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(frequencies / self.factor, frequencies, kept.clamp(0, 1))


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope_theta: float
    tied: bool
    rope_scaling: Llama3Scaling | None = None
    layers_without_rope: tuple[int, ...] = ()
    window: int | None = None  # how many positions a token sees, its own included, in these layers:
    windowed_layers: tuple[int, ...] = ()
    qk_norm: bool = False  # RMSNorm on each head of q and k, before RoPE
    attention_multiplier: float | None = None
    embedding_scale: float = 1.0

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or float(self.head_dim**-0.5)

    def has_rope(self, layer: int) -> bool:
        return layer not in self.layers_without_rope

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.windowed_layers else None

    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] by the names that manifests use. A tied model has no "head"."""
        table = (self.vocab_size, self.dim)
        layer = {
            "qkv": ((self.n_heads + 2 * self.n_kv_heads) * self.head_dim, self.dim),
            "out": (self.dim, self.n_heads * self.head_dim),
            "gate_up": (2 * self.hidden_dim, self.dim),
            "down": (self.dim, self.hidden_dim),
        }
        layers = {f"layers.{i}.{name}": layer[name] for i in range(self.n_layers) for name in layer}
        return {"embedding": table, **layers, **({} if self.tied else {"head": table})}

    def rope_frequencies(self) -> torch.Tensor:
        """Radians per position, [head_dim / 2]. Element i turns with element i + head_dim / 2."""
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        frequencies = torch.reciprocal(torch.pow(self.rope_theta, exponents))
        return frequencies if self.rope_scaling is None else self.rope_scaling.apply(frequencies)
