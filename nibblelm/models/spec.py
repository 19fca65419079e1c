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
        return torch.reciprocal(torch.pow(self.rope_theta, exponents))
