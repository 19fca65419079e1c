"""The feed-forward mixer, SwiGLU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from nibblelm.models.mixers.mixer import LinearShape, Mixer, Product, Run


@dataclass(frozen=True)
class GatedMLP(Mixer):
    kind = "mlp"

    width: int
    has_bias: bool = False

    def linears(self, dim: int) -> dict[str, LinearShape]:
        gate_up = {"gate": self.width, "up": self.width}
        return {
            "gate_up": LinearShape(gate_up, dim, "reads", self.has_bias),
            "down": LinearShape({"down": dim}, self.width, "writes", self.has_bias),
        }

    def forward(
        self, x: Tensor, linear: Product, gains: Mapping[str, Tensor], runs: Sequence[Run]
    ) -> Tensor:
        gate, up = linear("gate_up", x).chunk(2, dim=-1)
        return linear("down", functional.silu(gate) * up)

    @classmethod
    def describe(cls, layers: Mapping[int, Self]) -> dict[str, Any]:
        return {"hidden_dim": max(mixer.width for mixer in layers.values())}
