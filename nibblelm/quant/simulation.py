"""The quantized model in PyTorch: what a back end computes, but for the order of its sums."""

from collections.abc import Callable

import torch
from torch import Tensor

from nibblelm.models.decoder import (
    block_forward,
    capped,
    first_carry,
    float_linear,
    head_inputs,
    head_matrix,
    into_stream,
)
from nibblelm.models.weights import Linear, Weights
from nibblelm.quant.matrix import Matrix, QuantizedMatrix, as_float, ranges_of, select_rows

HEAD_ROWS = 8192  # made float at once

InputRounding = Callable[[Tensor, QuantizedMatrix], Tensor]


def simulated_linear(x: Tensor, linear: Linear[Matrix], round_inputs: InputRounding) -> Tensor:
    """Each range of rows has the inputs rounded as its own codec asks."""
    if isinstance(linear.weight, Tensor):
        return float_linear(x, Linear(linear.weight.float(), linear.bias))
    ranges = ranges_of(linear.weight)
    parts = [float_linear(round_inputs(x, it), Linear(it.dequantize())) for it in ranges]
    y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    return y if linear.bias is None else y.add_(linear.bias.to(y))


def simulated_logits(
    weights: Weights[Matrix],
    tokens: Tensor,
    round_inputs: InputRounding,
    start: int = 0,
) -> Tensor:
    """[batch, T] token ids -> [batch, T - start, vocabulary], a block at a time."""

    def linear(x: Tensor, linear: Linear[Matrix]) -> Tensor:
        return simulated_linear(x, linear, round_inputs)

    spec = weights.spec
    x = as_float(select_rows(weights.embedding(), tokens.flatten())).view(*tokens.shape, -1)
    x = into_stream(weights, x)
    carry = first_carry(weights, tokens, x, as_float)
    for block in spec.blocks:
        own = weights.block(block)
        x = block_forward(x, carry, block, own, spec, lambda it, x: linear(x, own.linears[it]))  # noqa: B023

    x, head = head_inputs(weights, x[:, start:]), head_matrix(weights)
    logits = torch.empty(*x.shape[:2], spec.vocab_size)
    for first in range(0, spec.vocab_size, HEAD_ROWS):
        rows = slice(first, first + HEAD_ROWS)
        logits[..., rows] = linear(x, Linear(select_rows(head, rows)))
    return capped(logits, spec)
