"""Gradients of the float decoder, with one layer's weights in memory at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nibblelm.models.decoder import block_forward, capped, embed, float_linear
from nibblelm.models.mixers.mixer import Carry
from nibblelm.models.mixers.per_layer_input import EMBEDDED, LAYER_ROWS
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import BlockWeights, Linear, Weights
from nibblelm.progress import Progress


class LinearCall(NamedTuple):
    name: str  # as in the manifest
    linear: Linear[Tensor]
    inputs: Tensor
    outputs: Tensor


class Trace:
    """A forward pass that has kept each layer's inputs, so that it can be run backward once."""

    def __init__(
        self,
        weights: Weights[Tensor],
        tokens: Tensor,
        device: torch.device,
        progress: Progress,
        product: Callable[[Tensor, Linear[Tensor]], Tensor] = float_linear,
    ) -> None:
        self._weights, self._product, spec = weights, product, weights.spec
        self._inputs: list[tuple[Tensor, Carry]] = []
        self._gradients: Carry = {}  # of the carry's entries, summed over the layers so far
        x, carry = embed(weights, tokens, device)
        for layer in progress(spec.n_layers, "Tracing the float model"):
            self._inputs.append((x, carry.copy()))
            for block in spec.layer(layer):
                own = weights.block(block)
                x = block_forward(x, carry, block, own, spec, partial(self._apply, own))
        self.stream = x

    def backward(
        self, gradient: Tensor, progress: Progress, description: str
    ) -> Iterator[tuple[LinearCall, Tensor]]:
        """From the gradient of `stream`: each product with a weight, and its outputs' gradient."""
        self._gradient, layers = gradient, self._weights.spec.n_layers
        for step in progress(layers, description):
            yield from self._through_layer(layers - 1 - step)

    def embedding_gradient(self) -> Tensor:
        """Of the first stream, after `backward`."""
        return self._gradient + self._gradients.get(EMBEDDED, 0)

    def layer_rows_gradient(self) -> Tensor:
        return self._gradients[LAYER_ROWS]

    def _apply(self, own: BlockWeights[Tensor], name: str, x: Tensor) -> Tensor:
        return self._product(x, own.linears[name])

    def _through_layer(self, layer: int) -> Iterator[tuple[LinearCall, Tensor]]:
        spec, (stream, given) = self._weights.spec, self._inputs.pop()
        given = {name: it.detach().requires_grad_() for name, it in given.items()}
        x = stream = stream.detach().requires_grad_()
        carry, calls = given.copy(), list[LinearCall]()

        def record(name: str, x: Tensor) -> Tensor:
            outputs = self._apply(own, name, x)
            calls.append(LinearCall(block.name_of(name), own.linears[name], x.detach(), outputs))
            return calls[-1].outputs

        with torch.enable_grad():
            for block in spec.layer(layer):
                own = self._weights.block(block)
                x = block_forward(x, carry, block, own, spec, record)
        added = [name for name in carry if name in self._gradients and name not in given]
        self._gradient, *gradients = torch.autograd.grad(
            [x, *(carry[name] for name in added)],
            [stream, *given.values(), *(call.outputs for call in calls)],
            [self._gradient, *map(self._gradients.pop, added)],
            allow_unused=True,
        )
        for name, gradient in zip(given, gradients, strict=False):
            if gradient is not None:
                self._gradients[name] = gradient + self._gradients.get(name, 0)
        detached = (call._replace(outputs=call.outputs.detach()) for call in calls)
        return zip(detached, gradients[len(given) :], strict=True)


def logit_gradient(products: Tensor, spec: ModelSpec, generator: torch.Generator) -> Tensor:
    """A gradient of the head's [T, vocabulary] whose square, on average, is the KL's curvature.

    That of a token drawn from the model would do too, but the odd rare token would dominate it.
    """
    logits = capped(products.clone(), spec) if spec.logit_cap else products
    probabilities, (tokens, width) = logits.softmax(-1), logits.shape
    signs = torch.randint(2, (2 * width,), generator=generator) * 2.0 - 1
    signs = signs.unfold(0, width, 1)[torch.randint(width, (tokens,), generator=generator)]
    gradient = probabilities.sqrt().mul_(signs.to(logits))
    gradient.addcmul_(probabilities, gradient.sum(-1, keepdim=True), value=-1)
    return gradient * (1 - (logits / spec.logit_cap).square()) if spec.logit_cap else gradient
