"""Rounding that keeps a linear's outputs close, rather than its weights (GPTQ, Frantar et al.).

Columns are rounded in turn. With the inputs' Hessian factored as Lᵀ·diag(pivots)·L, a column aims
at its weight plus L times the errors of those before it, and a row's loss is then the sum of
pivot · (how far the column missed its aim)². native/rounding has that loop.

Rows can make up for each other in the same way, where the model is more sensitive to some
combinations of outputs than to others (YAQA, Tseng et al.).
"""

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm._native import round_columns
from nibblelm.quant.codecs import IntegerCodec, ScaleRule
from nibblelm.quant.hessian import damp, factor
from nibblelm.quant.kernel_linear import kernel_settings
from nibblelm.quant.matrix import BLOCK, QuantizedMatrix, concatenate, select_rows
from nibblelm.quant.rounding import round_matrix

CHUNK_WEIGHTS = 2**22  # rounded at once
STAGE_ROWS = 32  # of a block of coupled rows. They are rounded together, and blind to each other.
ROW_DAMPING = 0.01


class ColumnRounder:
    """Rounds any rows whose inputs have this Hessian, which must be positive definite."""

    def __init__(self, hessian: Tensor, group_size: int, rule: ScaleRule) -> None:
        self._columns, self._group_size, self._rule = len(hessian), group_size, rule
        self._padding = -self._columns % BLOCK
        if self._padding:
            hessian = torch.block_diag(hessian, torch.finfo().eps * torch.eye(self._padding))
        self._order = _column_order(hessian.diagonal(), group_size)
        self._feedback, self._pivots = factor(hessian[self._order[:, None], self._order])

    def round(self, weight: Tensor, codec: IntegerCodec) -> QuantizedMatrix:
        chunks = weight.split(max(BLOCK, CHUNK_WEIGHTS // self._columns // BLOCK * BLOCK))
        return concatenate([self._round(it.float(), codec) for it in chunks])

    def round_coupled(
        self, weight: Tensor, coupling: Tensor, codec: IntegerCodec
    ) -> QuantizedMatrix:
        """`coupling` is [blocks, size, size]: the outputs' Hessian, for each run of `size` rows."""
        blocks, size, _ = coupling.shape
        rows = functional.pad(weight.float(), (0, 0, 0, blocks * size - len(weight)))
        # A row's errors grow with its length, so rows are compared at unit length.
        lengths = rows.norm(dim=1).view(blocks, size)
        coupling = damp(coupling * lengths[:, :, None] * lengths[:, None], ROW_DAMPING)
        order = coupling.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
        feedback, _ = factor(
            torch.stack([it[at[:, None], at] for it, at in zip(coupling, order, strict=True)])
        )
        order = order + size * torch.arange(blocks)[:, None]
        lengths = lengths.flatten()[order, None]

        errors, stages = rows.new_empty(blocks, size, self._columns), []
        for start in range(0, size, STAGE_ROWS):
            stage = slice(start, start + STAGE_ROWS)
            own, owed = rows[order[:, stage]], feedback[:, stage, :start] @ errors[:, :start]
            shift = torch.linalg.solve_triangular(feedback[:, stage, stage], owed, upper=False)
            aims = own + shift * lengths[:, stage]
            stages.append(self._round(aims.flatten(0, 1), codec))
            missed = own - stages[-1].dequantize().view_as(own)
            errors[:, stage] = (missed / lengths[:, stage]).nan_to_num(0, 0, 0)
        rounded = torch.cat([it.flatten() for it in order.split(STAGE_ROWS, dim=1)])
        matrix = select_rows(concatenate(stages), rounded.argsort()[: len(weight)])
        assert isinstance(matrix, QuantizedMatrix)
        return matrix

    def _round(self, weight: Tensor, codec: IntegerCodec) -> QuantizedMatrix:
        rule, order, group_size = self._rule, self._order, self._group_size
        row_scales = codec.choose_row_scales(weight, rule)
        aims = functional.pad(weight, (0, self._padding))[:, order]
        aims = aims if row_scales is None else aims.div_(row_scales)
        allowed = codec.trial_scales(aims, rule)
        if not allowed.isfinite().all():  # for the caller to report
            return round_matrix(weight, codec, group_size, rule)

        codes = torch.empty(aims.shape, dtype=torch.int8)
        scales = torch.empty(len(aims), len(order) // group_size)
        threads, kernels = kernel_settings()
        round_columns(
            aims.numpy(),
            self._feedback.numpy(),
            self._pivots.numpy(),
            codec.lowest,
            codec.highest,
            group_size,
            allowed.tolist(),
            codes.numpy(),
            scales.numpy(),
            threads,
            kernels,
        )

        codes = codes[:, order.argsort()]
        codes[:, self._columns :] = 0
        scales = scales[:, order[::group_size].argsort()].to(codec.scale_dtype(rule))
        return QuantizedMatrix(codes, scales, codec, self._columns, row_scales)


def _column_order(energy: Tensor, group_size: int) -> Tensor:
    """Loud inputs first, while most columns can still make up for them. Groups stay whole."""
    columns = energy.view(-1, group_size).argsort(dim=1, descending=True, stable=True)
    groups = energy.view(-1, group_size).sum(1).argsort(descending=True, stable=True)
    return (columns[groups] + group_size * groups[:, None]).flatten()
