"""The feed-forward mixer: SwiGLU, or the same with GELU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from nibblelm.models.mixers.mixer import Inputs, LinearShape, Mixer


@dataclass(frozen=True)
class GatedMLP(Mixer):
    kind = "mlp"

    width: int
    has_bias: bool = False
    gelu: bool = False  # in its tanh form, in place of SiLU

    def linears(self, dim: int) -> dict[str, LinearShape]:
        gate_up = {"gate": self.width, "up": self.width}
        return {
            "gate_up": LinearShape(gate_up, dim, "reads", self.has_bias),
            "down": LinearShape({"down": dim}, self.width, "writes", self.has_bias),
        }

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return inputs.linear("down", self._gated(inputs.linear("gate_up", x)))

    def _gated(self, gate_up: Tensor) -> Tensor:
        """Apart from `forward`, so that its large temporaries are gone when `down` is fitted."""
        gate, up = gate_up.chunk(2, dim=-1)
        gate = functional.gelu(gate, approximate="tanh") if self.gelu else functional.silu(gate)
        return gate.mul_(up)

    @classmethod
    def describe(cls, layers: Mapping[int, Self]) -> dict[str, Any]:
        return {"hidden_dim": max(mixer.width for mixer in layers.values())}
