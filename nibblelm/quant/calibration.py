"""Rounding a whole model, a layer at a time, for the inputs that it meets on some text."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nibblelm.models.decoder import embed, float_linear, head_inputs, layer_forward
from nibblelm.models.device import CPU
from nibblelm.models.weights import Head, Layer, Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.gptq import hessian, round_with_feedback
from nibblelm.quant.matrix import Matrix, ScaleRule, as_float
from nibblelm.quant.plan import Format
from nibblelm.quant.rounding import checked, round_to_format
from nibblelm.quant.store import WeightStore

FIRST_TOKEN_SHARE = 0.1


@dataclass(frozen=True)
class Calibrator:
    """Each linear is fitted to inputs that have passed through those already rounded."""

    weights: Weights[Tensor]
    plan: Mapping[str, Format]
    rule: ScaleRule
    device: torch.device = CPU  # for the forward passes and the Hessians

    def fill(self, store: WeightStore, tokens: Tensor, progress: Progress) -> None:
        weights = self.weights
        x = embed(weights, tokens).to(self.device)
        for index in progress(weights.spec.n_layers, "Calibrating layers"):
            layer, x = self._fit_layer(index, x)
            store.save(f"layers.{index}", layer)

        for _ in progress(1, "Calibrating the head"):
            x, head = head_inputs(weights, x), weights.head()
            if head.weight is None:
                store.save("embedding", self._fit("embedding", weights.embedding(), x))
                store.save("head", head)
            else:
                store.save("embedding", self._fit("embedding", weights.embedding(), None))
                store.save("head", Head(head.norm, self._fit("head", head.weight, x)))
            store.save("table_basis", weights.table_basis())

    def _fit_layer(self, index: int, x: Tensor) -> tuple[Layer[Matrix], Tensor]:
        layer = self.weights.layer(index)
        names = iter(layer.linears())
        fitted: dict[str, Linear[Matrix]] = {}

        def fit_and_apply(x: Tensor, linear: Linear[Tensor]) -> Tensor:
            name = next(names)
            matrix = self._fit(f"layers.{index}.{name}", linear.weight, x)
            fitted[name] = Linear(matrix, linear.bias)
            return float_linear(x, Linear(as_float(matrix), linear.bias))

        x = layer_forward(x, layer, self.weights.spec, fit_and_apply)
        return layer.with_linears(fitted), x

    def _fit(self, name: str, weight: Tensor, inputs: Tensor | None) -> Matrix:
        target = self.plan[name]
        if inputs is None or target.encoding != "int4":  # 8 bits leave nothing to gain
            return checked(name, round_to_format(weight, target, self.rule))
        assert target.group_size is not None
        gram = hessian(weigh_tokens(inputs).flatten(0, 1)).cpu()
        return checked(name, round_with_feedback(weight, gram, target.group_size, self.rule))


def weigh_tokens(x: Tensor) -> Tensor:
    """Scale each sequence's first token of [batch, T, width] to a fixed share of its energy.

    Every later token attends to the first, so an error there is felt everywhere. Left as they are,
    its inputs would count for too little after a norm, and drown all others where they are huge.
    """
    energy = x.square().sum(-1, keepdim=True)
    weights = energy.new_ones(energy.shape)
    weights[:, 0] = (FIRST_TOKEN_SHARE * energy[:, 1:].sum(1) / energy[:, 0]).nan_to_num(posinf=0)
    return x * weights.sqrt()
