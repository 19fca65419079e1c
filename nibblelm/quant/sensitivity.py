"""How much an error in each matrix's outputs would raise the KL divergence.

To second order, an error e costs ½·(g·e)², where g is the output's gradient from `logit_gradient`.
One backward pass, a layer at a time, gives every g.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.artifact.manifest import LAYER_TABLE
from nibblelm.models.backward import Trace, logit_gradient
from nibblelm.models.decoder import head_inputs, head_matrix
from nibblelm.models.device import CPU
from nibblelm.models.weights import Linear, Weights
from nibblelm.progress import Progress
from nibblelm.quant.hessian import Hessian, damp, factor, gram, transformed
from nibblelm.quant.kernel_linear import int8_linear
from nibblelm.quant.plan import Format
from nibblelm.quant.rotation import TABLE_ROWS

COUPLED_ROWS = 1024  # at most, in one block of a coupling
HEAD_MULTIPLE = 128  # blocks end at multiples of this, so that few attention heads lie in two
MOST_TRUST = 0.7  # in a coupling: longer texts than calibration's have other ones
LEAST_GAIN = 0.05  # of a matrix's loss, for its coupling to be worth the memory and the time


@dataclass
class Sensitivity:
    # How the gradients of a linear's outputs vary together: [blocks, size, size], in bf16.
    couplings: dict[str, Tensor] = field(default_factory=dict)
    # The mean Hessian of a looked-up row, and what a mean Hessian of the head's inputs is worth.
    lookup: Tensor | None = None
    head_weight: float = 1.0
    # Each row's KL, in nats a token, if its error had the same mean square as its weights.
    losses: dict[str, Tensor] = field(default_factory=dict)


def measure_sensitivity(
    weights: Weights[Tensor],
    tokens: Tensor,
    priced: Mapping[str, Format],
    progress: Progress,
    device: torch.device = CPU,
) -> Sensitivity:
    """On [batch, T] tokens. Only the matrices in `priced` get `losses`, which take long."""
    spec, result = weights.spec, Sensitivity()
    trace = Trace(weights, tokens, device, progress, lambda x, it: int8_linear(it, device)(x))
    head = "embedding" if spec.tied else "head"
    gradient = _through_head(weights, trace.stream, result, head, priced.get(head))

    for call, g in trace.backward(gradient, progress, "Measuring sensitivity"):
        coupling, share = _coupling(g)
        if share < 1 - LEAST_GAIN:
            result.couplings[call.name] = coupling.bfloat16()
        if format := priced.get(call.name):
            by_row = g.square() * _row_sizes(call.linear.weight).to(g)
            loss = _loss(call.inputs, by_row.sum(-1), format.hadamard)
            result.losses[call.name] = _shared_out(loss * share, by_row.sum((0, 1)))

    gradient = trace.embedding_gradient().cpu() * spec.embedding_scale
    if basis := weights.table_basis():
        gradient = gradient @ basis.to_stream.float()
    result.lookup = Hessian.of(gradient).regularized() / tokens.numel()
    if "embedding" in priced:
        losses = _lookup_losses(tokens, weights.embedding()[tokens], gradient, spec.vocab_size)
        result.losses["embedding"] = losses + result.losses.get("embedding", 0)
    if LAYER_TABLE in priced:
        rows, gradient = weights.layer_rows(tokens.flatten()), trace.layer_rows_gradient().cpu()
        result.losses[LAYER_TABLE] = _lookup_losses(tokens, rows, gradient, spec.vocab_size)
    return result


def _through_head(
    weights: Weights[Tensor], stream: Tensor, result: Sensitivity, name: str, format: Format | None
) -> Tensor:
    """The stream's gradient."""
    with torch.enable_grad():
        inputs = head_inputs(weights, stream.requires_grad_())
    table, generator = head_matrix(weights), torch.Generator().manual_seed(0)
    product, sizes = int8_linear(Linear(table), stream.device), _row_sizes(table).to(stream)
    gradients, by_token, by_row = [], [], torch.zeros_like(sizes)
    for x in inputs.detach():  # all the logits at once would be gigabytes
        with torch.enable_grad():
            logits = product(x.requires_grad_())
        by_logit = logit_gradient(logits.detach(), weights.spec, generator)
        gradients += torch.autograd.grad(logits, x, by_logit)
        by_token.append(by_logit.square_() @ sizes)
        by_row += by_logit.sum(0)
    result.head_weight = float(by_row.sum()) / inputs[..., 0].numel()
    if format:
        loss = _loss(inputs.detach(), torch.stack(by_token), format.hadamard)
        result.losses[name] = _shared_out(loss, by_row * sizes)
    return torch.autograd.grad(inputs, stream, torch.stack(gradients))[0]


def _coupling(gradients: Tensor) -> tuple[Tensor, float]:
    """From [batch, T, rows]. Also the share of the loss that is left once rounding uses it.

    It is trusted as far as two halves of the text agree on it.
    """
    rows = gradients.shape[-1]
    blocks = -(-rows // COUPLED_ROWS)
    size = min(rows, -(-rows // (blocks * HEAD_MULTIPLE)) * HEAD_MULTIPLE)
    halves = [
        torch.stack([gram(it) for it in functional.pad(half, (0, -rows % size)).split(size, 1)])
        for half in gradients[:, 1:].flatten(0, 1).tensor_split(2)
    ]
    total, disagreement = (halves[0] + halves[1]).cpu(), (halves[0] - halves[1]).cpu()
    diagonal = total.diagonal(dim1=1, dim2=2).clone()
    spreads = diagonal.sqrt()[:, :, None] * diagonal.sqrt()[:, None]
    seen, chance = (_off_diagonal((it / spreads).nan_to_num(0)) for it in (total, disagreement))
    total *= (1 - chance / seen).nan_to_num(0).clamp(0, MOST_TRUST)
    total.diagonal(dim1=1, dim2=2).copy_(diagonal)
    total = damp(total / diagonal.mean().clamp(min=torch.finfo().tiny), 0)
    return total, float(factor(total)[1].sum() / total.diagonal(dim1=1, dim2=2).sum())


def _off_diagonal(matrices: Tensor) -> Tensor:
    return matrices.square().sum() - matrices.diagonal(dim1=1, dim2=2).square().sum()


def _row_sizes(weight: Tensor) -> Tensor:
    return torch.cat([rows.float().square().mean(1) for rows in weight.split(TABLE_ROWS)])


def _loss(inputs: Tensor, exposures: Tensor, hadamard: int) -> float:
    """From [batch, T, width] inputs and, for each token, the sum of g² · row size over the rows.

    The pivots are what GPTQ leaves of an error.
    """
    hessian = Hessian.of(inputs * exposures[..., None].sqrt())
    _, pivots = factor(transformed(hessian.regularized(is_mixed=not hadamard), hadamard))
    return float(pivots.sum() / hessian.tokens / 2)


def _shared_out(loss: float, shares: Tensor) -> Tensor:
    return (loss * shares / shares.sum()).nan_to_num(0).cpu()


def _lookup_losses(tokens: Tensor, rows: Tensor, gradient: Tensor, vocab_size: int) -> Tensor:
    losses = gradient.square().sum(-1).flatten() * _row_sizes(rows.flatten(0, -2))
    return torch.zeros(vocab_size).index_add_(0, tokens.flatten(), losses) / tokens.numel() / 2
