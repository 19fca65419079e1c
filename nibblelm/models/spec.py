"""The shape and arithmetic of a decoder, whatever checkpoint it came from."""

from dataclasses import dataclass

import torch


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

    @property
    def attention_scale(self) -> float:
        return float(self.head_dim**-0.5)

    def rope_frequencies(self) -> torch.Tensor:
        """Radians per position, [head_dim / 2]. Element i turns with element i + head_dim / 2."""
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        return torch.reciprocal(torch.pow(self.rope_theta, exponents))
