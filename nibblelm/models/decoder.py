"""The float decoder: the definition that every back end is held to. All arithmetic is fp32."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.models.device import CPU
from nibblelm.models.mixers.mixer import Mixer, Product, Run
from nibblelm.models.norm import rms_norm
from nibblelm.models.spec import Block, ModelSpec
from nibblelm.models.weights import BlockWeights, Linear, Weights

M = TypeVar("M")

WHOLE_SEQUENCES = (Run(),)


def float_linear(x: Tensor, linear: Linear[Tensor]) -> Tensor:
    bias = None if linear.bias is None else linear.bias.to(x)
    return functional.linear(x, linear.weight.to(x), bias)


def block_forward(
    x: Tensor,
    block: Block[Mixer],
    own: BlockWeights[Any],
    spec: ModelSpec,
    linear: Product | None = None,
    runs: Sequence[Run] = WHOLE_SEQUENCES,
) -> Tensor:
    """One block on the residual stream, [batch, T, dim].

    Every product with a weight goes through `linear`, so a caller can record its inputs or
    compute it as a quantized kernel would.
    """
    linear = linear or (lambda name, x: float_linear(x, own.linears[name]))
    return x + block.mixer.forward(rms_norm(x, own.norm, spec.norm_eps), linear, own.gains, runs)


def embed(weights: Weights[Tensor], tokens: Tensor) -> Tensor:
    """[batch, T] token ids -> the residual stream, [batch, T, dim]."""
    return into_stream(weights, weights.embedding()[tokens].float())


def into_stream(weights: Weights[M], rows: Tensor) -> Tensor:
    rows, basis = rows * weights.spec.embedding_scale, weights.table_basis()
    return rows if basis is None else float_linear(rows, Linear(basis.to_stream))


def head_inputs(weights: Weights[M], x: Tensor) -> Tensor:
    x, basis = rms_norm(x, weights.head().norm, weights.spec.norm_eps), weights.table_basis()
    return x if basis is None else float_linear(x, Linear(basis.to_head))


def head_matrix(weights: Weights[M]) -> M:
    weight = weights.head().weight
    return weights.embedding() if weight is None else weight


def decoder_states(weights: Weights[Tensor], tokens: Tensor, device: torch.device = CPU) -> Tensor:
    """[batch, T] token ids -> the head's inputs, with one block in memory at a time."""
    x = embed(weights, tokens).to(device)
    for block in weights.spec.blocks:
        x = block_forward(x, block, weights.block(block), weights.spec)
    return head_inputs(weights, x)


def decoder_logits(weights: Weights[Tensor], tokens: Tensor, start: int = 0) -> Tensor:
    """[batch, T] token ids -> [batch, T - start, vocabulary]."""
    return float_linear(decoder_states(weights, tokens)[:, start:], Linear(head_matrix(weights)))
