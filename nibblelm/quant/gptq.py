"""Rounding that keeps a linear's outputs close, rather than its weights (GPTQ, Frantar et al.).

Columns are rounded in turn, and each one's error is made up by those still to come. With the
inputs' Hessian factored as U·diag(pivots)·Uᵀ, U upper triangular with a unit diagonal, a row's
loss is the sum over columns of pivot · (how far the column was rounded)².
"""

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.errors import NibbleError
from nibblelm.quant.codecs import IntegerCodec, ScaleRule
from nibblelm.quant.matrix import BLOCK, QuantizedMatrix

DAMPING = 0.02  # of the Hessian's mean diagonal
CHUNK_WEIGHTS = 2**17  # of one group, in all the rows that are rounded at once
GRAM_COLUMNS = 192


def hessian(x: Tensor) -> Tensor:
    """xᵀx for [tokens, width]. It is symmetric, so only half is computed."""
    width = x.shape[1]
    gram = x.new_empty(width, width)
    for start in range(0, width, GRAM_COLUMNS):
        end = start + GRAM_COLUMNS
        strip = x[:, start:].T @ x[:, start:end]
        gram[start:, start:end], gram[start:end, start:] = strip, strip.T
    return gram


def damped(hessian: Tensor) -> Tensor:
    damping = DAMPING * hessian.diagonal().mean() + torch.finfo().tiny ** 0.5
    if not damping.isfinite():
        raise NibbleError(
            "The model's activations overflow on the calibration text. "
            "Check the checkpoint, or export with --calibrate off."
        )
    return hessian.diagonal_scatter(hessian.diagonal() + damping)


def factor(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """U and the pivots of the damped Hessian."""
    upper = torch.linalg.cholesky(damped(hessian).flip(0, 1)).flip(0, 1)
    roots = upper.diagonal().clone()
    return upper.div_(roots), roots.square()


def round_with_feedback(
    weight: Tensor, hessian: Tensor, codec: IntegerCodec, group_size: int, rule: ScaleRule
) -> QuantizedMatrix:
    """Round [rows, columns], for inputs with that Hessian."""
    rows, columns = weight.shape
    padding = -columns % BLOCK
    hessian = functional.pad(hessian, (0, padding, 0, padding))
    order = _column_order(hessian.diagonal(), group_size)
    upper, pivots = factor(hessian[order][:, order])

    row_scales = codec.choose_row_scales(weight, rule)
    codes = torch.empty(rows, columns + padding, dtype=torch.int8)
    scales = torch.empty(rows, len(order) // group_size, dtype=codec.scale_dtype(rule))
    step = max(256, CHUNK_WEIGHTS // group_size)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        ordered = functional.pad(weight[chunk].float(), (0, padding)).T[order]
        if row_scales is not None:
            ordered /= row_scales[chunk].T
        chunk_codes, chunk_scales = _round_columns(ordered, upper, pivots, codec, group_size, rule)
        codes[chunk, order] = chunk_codes.T
        scales[chunk, order[::group_size] // group_size] = chunk_scales.T
    codes[:, columns:] = 0
    return QuantizedMatrix(codes, scales, codec, columns, row_scales)


def _column_order(energy: Tensor, group_size: int) -> Tensor:
    """Loud inputs first, while most columns can still make up for them. Groups stay whole."""
    columns = energy.view(-1, group_size).argsort(dim=1, descending=True, stable=True)
    groups = energy.view(-1, group_size).sum(1).argsort(descending=True, stable=True)
    return (columns[groups] + group_size * groups[:, None]).flatten()


def _round_columns(
    weight: Tensor,
    upper: Tensor,
    pivots: Tensor,
    codec: IntegerCodec,
    group_size: int,
    rule: ScaleRule,
) -> tuple[Tensor, Tensor]:
    """Codes [columns, rows] and scales [groups, rows] for a transposed weight."""
    errors = torch.empty_like(weight)
    codes, scales = [], []
    for start in range(0, len(weight), group_size):
        group = slice(start, start + group_size)
        identity = torch.eye(group_size)
        inverse = torch.linalg.solve_triangular(upper[group, group], identity, upper=True)
        # Where the group's weights should be, given all that has been rounded.
        wanted = weight[group] + inverse.T @ (upper[:start, group].T @ errors[:start])
        code, scale = _round_group(wanted, (identity - inverse).T, pivots[group], codec, rule)
        errors[group] = weight[group] - code * scale
        codes.append(code.to(torch.int8))
        scales.append(scale.to(codec.scale_dtype(rule)))
    return torch.cat(codes), torch.stack(scales)


def _round_group(
    wanted: Tensor, feedback: Tensor, pivots: Tensor, codec: IntegerCodec, rule: ScaleRule
) -> tuple[Tensor, Tensor]:
    """Round [group, rows] under every candidate scale at once, and keep each row's best."""
    scales = _candidate_scales(wanted, codec, rule)  # [candidates, rows]
    misses = (wanted[:, None] / scales).flatten(1)  # in steps; each becomes its rounding error
    codes = torch.empty_like(misses)
    for start in range(0, len(misses), BLOCK):
        block = slice(start, start + BLOCK)
        misses[block].addmm_(feedback[block, :start], misses[:start])
        for column in range(start, start + BLOCK):
            miss = misses[column].addmv_(misses[start:column].T, feedback[column, start:column])
            miss -= torch.round(miss, out=codes[column]).clamp_(codec.lowest, codec.highest)
    losses = (pivots @ misses.square_()).view_as(scales) * scales.square()
    best, rows = losses.min(0).indices, torch.arange(scales.shape[1])
    return codes.view(-1, *scales.shape)[:, best, rows], scales[best, rows]


def _candidate_scales(wanted: Tensor, codec: IntegerCodec, rule: ScaleRule) -> Tensor:
    low, high = wanted.amin(0), wanted.amax(0)
    # A signed scale sends the largest weight to the negative side, which has the extra level.
    signs = torch.where((high > -low) & rule.signed, -1.0, 1.0)
    below, above = torch.where(signs < 0, high, -low), torch.where(signs < 0, -low, high)
    unclipped = torch.maximum(below / (0.5 - codec.lowest), above / (0.5 + codec.highest))
    # The longer a group, the rarer its largest weight, and the more it pays to clip it.
    return codec.candidate_scales(signs * unclipped * (BLOCK / len(wanted)) ** 0.05, rule)
