"""The same float model in bases that suit rounding. The QuaRot and SpinQuant papers have the idea.

RMSNorm without a gain commutes with an orthogonal matrix. So once each gain is folded into the next
linear, the residual stream can be turned, and an outlier in one channel is spread over them all.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nibblelm.models.weights import Head, Layer, Linear, TableBasis, Weights

TABLE_ROWS = 8192  # made float at once
WHITENING_FLOOR = 1e-3  # of the mean eigenvalue; keeps a table of low rank invertible


class RotatedWeights:
    """A `Weights[Tensor]` that computes what `weights` does. Each part is turned when asked for."""

    def __init__(self, weights: Weights[Tensor]) -> None:
        self._weights = weights
        self.spec = spec = weights.spec
        generator = torch.Generator().manual_seed(0)
        self._stream = _random_rotation(spec.dim, generator)
        self._values = _random_rotation(spec.head_dim, generator)
        self._table = self._stream
        self._basis: TableBasis | None = None
        if spec.tied:
            self._whiten_table()

    def embedding(self) -> Tensor:
        return _times(self._weights.embedding(), self._table)

    def layer(self, index: int) -> Layer[Tensor]:
        layer, spec = self._weights.layer(index), self.spec
        first_value = (spec.n_heads + spec.n_kv_heads) * spec.head_dim

        def turn_values(rows: Tensor) -> Tensor:
            heads = rows[first_value:].view(spec.n_kv_heads, spec.head_dim, -1)
            turned = (self._values.T @ heads).view_as(rows[first_value:])
            return torch.cat([rows[:first_value], turned])

        qkv, out = self._reading(layer.qkv, layer.attention_norm), self._writing(layer.out)
        mixed = out.weight.view(spec.dim, spec.n_heads, spec.head_dim) @ self._values
        return replace(
            layer,
            attention_norm=torch.ones(spec.dim),
            qkv=Linear(
                turn_values(qkv.weight), None if qkv.bias is None else turn_values(qkv.bias)
            ),
            out=Linear(mixed.flatten(1), out.bias),
            ffn_norm=torch.ones(spec.dim),
            gate_up=self._reading(layer.gate_up, layer.ffn_norm),
            down=self._writing(layer.down),
        )

    def head(self) -> Head[Tensor]:
        head, ones = self._weights.head(), torch.ones(self.spec.dim)
        if head.weight is None:
            return Head(ones, None)
        return Head(ones, _times(head.weight, head.norm[:, None] * self._stream))

    def table_basis(self) -> TableBasis | None:
        return self._basis

    def _reading(self, linear: Linear[Tensor], gain: Tensor) -> Linear[Tensor]:
        return Linear(linear.weight.float() @ (gain[:, None] * self._stream), linear.bias)

    def _writing(self, linear: Linear[Tensor]) -> Linear[Tensor]:
        bias = None if linear.bias is None else linear.bias @ self._stream
        return Linear(self._stream.T @ linear.weight.float(), bias)

    def _whiten_table(self) -> None:
        """Give a tied table's rows equal variance in all directions.

        The final gain cannot be folded into a tied table, so it needs a linear of its own anyway.
        That frees its basis, and one direction that all rows share no longer sets their scales.
        """
        gram = torch.zeros(self.spec.dim, self.spec.dim, dtype=torch.float64)
        for rows in self._weights.embedding().split(TABLE_ROWS):
            gram += rows.float().T @ rows.float()
        variances, directions = torch.linalg.eigh(gram)
        spreads = (variances / variances.mean() + WHITENING_FLOOR).sqrt()
        stream, gain = self._stream.double(), self._weights.head().norm.double()
        table = (directions / spreads) @ directions.T @ stream
        inverse = stream.T @ (directions * spreads) @ directions.T
        self._table = table.float()
        self._basis = TableBasis(
            to_stream=(inverse @ stream).T.contiguous().half(),
            to_head=((inverse * gain) @ stream).half(),
        )


def _random_rotation(size: int, generator: torch.Generator) -> Tensor:
    rotation: Tensor = torch.linalg.qr(torch.randn(size, size, generator=generator)).Q
    return rotation.contiguous()


def _times(table: Tensor, matrix: Tensor) -> Tensor:
    product = torch.empty(table.shape)
    for rows, out in zip(table.split(TABLE_ROWS), product.split(TABLE_ROWS), strict=True):
        torch.mm(rows.float(), matrix, out=out)
    return product
