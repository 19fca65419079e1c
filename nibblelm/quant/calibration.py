"""Rounding a whole model, a layer at a time, for the inputs that it meets on some text."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from nibblelm.models.decoder import embed, head_inputs, layer_forward
from nibblelm.models.weights import Head, Layer, Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.gptq import hessian, round_with_feedback
from nibblelm.quant.matrix import Matrix, ScaleRule, as_float
from nibblelm.quant.plan import Format
from nibblelm.quant.rounding import checked, round_to_format
from nibblelm.quant.store import WeightStore

LOOKUP_SHARE = (
    0.3  # how much a tied table's use as the embedding counts, beside its use as the head
)


def calibrate_weights(
    weights: Weights[Tensor],
    tokens: Tensor,
    plan: Mapping[str, Format],
    rule: ScaleRule,
    store: WeightStore,
    progress: Progress,
) -> None:
    """Fill `store`. Each linear is fitted to the outputs of those already rounded."""

    def fit(name: str, weight: Tensor, inputs: Tensor | None) -> Matrix:
        target = plan[name]
        if inputs is None or target.encoding != "int4":
            return checked(name, round_to_format(weight, target, rule))
        assert target.group_size is not None
        return checked(name, round_with_feedback(weight, inputs, target.group_size, rule))

    def fit_layer(index: int, x: Tensor) -> tuple[Layer[Matrix], Tensor]:
        layer = weights.layer(index)
        names, fitted = iter(layer.linears()), {}

        def fit_linear(x: Tensor, linear: Linear[Tensor]) -> Tensor:
            name = next(names)
            matrix = fit(f"layers.{index}.{name}", linear.weight, _hessian(x))
            fitted[name] = Linear(matrix, linear.bias)
            return functional.linear(x, as_float(matrix), linear.bias)

        x = layer_forward(x, layer, weights.spec, fit_linear)
        return layer.with_linears(fitted), x

    x = embed(weights, tokens)
    for index in progress(weights.spec.n_layers, "Calibrating layers"):
        layer, x = fit_layer(index, x)
        store.save(f"layers.{index}", layer)

    for _ in progress(1, "Calibrating the table"):
        inputs, head, basis = (
            _hessian(head_inputs(weights, x)),
            weights.head(),
            weights.table_basis(),
        )
        if basis is not None:
            lookups = hessian(basis.to_stream.float())
            inputs += lookups * (LOOKUP_SHARE * inputs.trace() / lookups.trace())
        tied = head.weight is None
        store.save("embedding", fit("embedding", weights.embedding(), inputs if tied else None))
        store.save(
            "head",
            Head(head.norm, None if head.weight is None else fit("head", head.weight, inputs)),
        )
        store.save("table_basis", basis)


def _hessian(x: Tensor) -> Tensor:
    """Each sequence's first token is left out: its activations are huge, and would drown the rest."""
    return hessian(x[:, 1:].flatten(0, 1))
