"""The same float model in bases that suit rounding. The QuaRot and SpinQuant papers have the idea.

RMSNorm without a gain commutes with an orthogonal matrix. So once each gain is folded into the next
linear, the residual stream can be rotated, and an outlier in one channel is spread over them all.
A model with post-norms keeps its stream as it is, and gains only the other changes of basis.
"""

import torch
from torch import Tensor

from nibblelm.models.mixers.mixer import Mixer
from nibblelm.models.spec import Block
from nibblelm.models.weights import BlockWeights, Head, Linear, TableBasis, Weights

TABLE_ROWS = 8192  # made float at once
WHITENING_FLOOR = 1e-3  # of the mean eigenvalue; keeps a table of low rank invertible


class RotatedWeights:
    """A `Weights[Tensor]` that computes what `weights` does. It rotates each part on request.

    A tied table gets a basis that suits `tokens`, unless it is to have a file's `basis`.
    """

    def __init__(
        self,
        weights: Weights[Tensor],
        tokens: Tensor | None = None,
        basis: TableBasis | None = None,
    ) -> None:
        self._weights = weights
        self.spec = spec = weights.spec
        generator = torch.Generator().manual_seed(0)
        self._stream = _random_rotation(spec.dim, generator)
        widths = (pair.width for block in spec.blocks for pair in block.mixer.inner_rotations())
        self._inner = {size: _random_rotation(size, generator) for size in dict.fromkeys(widths)}
        self._table: Tensor | None = self._stream if spec.can_rotate_stream else None
        self._basis = basis
        if basis is not None:
            self._table = (self._into_stream() @ basis.to_stream.double().T.inverse()).float()
        elif spec.tied:
            self._whiten_table(torch.arange(spec.vocab_size) if tokens is None else tokens)

    def embedding(self) -> Tensor:
        table = self._weights.embedding()
        return table if self._table is None else _times(table, self._table)

    def layer_rows(self, tokens: Tensor) -> Tensor:
        return self._weights.layer_rows(tokens)

    def block(self, block: Block[Mixer]) -> BlockWeights[Tensor]:
        own = self._weights.block(block)
        linears = {name: Linear(it.weight.float(), it.bias) for name, it in own.linears.items()}
        floats = dict(own.floats)
        if self.spec.can_rotate_stream:
            gain, floats["norm"] = floats["norm"], torch.ones(self.spec.dim)
            for name, shape in block.mixer.linears(self.spec.dim).items():
                linear, reads = linears[name], shape.stream == "reads"
                linears[name] = self._reading(linear, gain) if reads else self._writing(linear)
        for source, first_row, target, width in block.mixer.inner_rotations():
            if source:
                linears[source] = _rotate_outputs(linears[source], first_row, self._inner[width])
            weight, bias = linears[target].weight, linears[target].bias
            heads = weight.view(len(weight), -1, width) @ self._inner[width]
            linears[target] = Linear(heads.flatten(1), bias)
        return BlockWeights(linears, floats)

    def head(self) -> Head[Tensor]:
        head, ones = self._weights.head(), torch.ones(self.spec.dim)
        if head.weight is None:
            return Head(ones, None)
        if not self.spec.can_rotate_stream:
            return head
        return Head(ones, _times(head.weight, head.norm[:, None] * self._stream))

    def table_basis(self) -> TableBasis | None:
        return self._basis

    def _reading(self, linear: Linear[Tensor], gain: Tensor) -> Linear[Tensor]:
        return Linear(linear.weight @ (gain[:, None] * self._stream), linear.bias)

    def _writing(self, linear: Linear[Tensor]) -> Linear[Tensor]:
        bias = None if linear.bias is None else linear.bias @ self._stream
        return Linear(self._stream.T @ linear.weight, bias)

    def _into_stream(self) -> Tensor:
        return (self._stream if self.spec.can_rotate_stream else torch.eye(self.spec.dim)).double()

    def _whiten_table(self, tokens: Tensor) -> None:
        """Give a tied table's rows equal variance in all directions.

        The final gain cannot be folded into a tied table, so it needs a linear of its own anyway.
        That frees its basis, and one direction that all rows share no longer sets their scales.
        A row's error counts as often as its token occurs, so half of the variance is that of
        `tokens`. The other half is that of all rows alike, for the sake of other text.
        """
        vocabulary, dim = self.spec.vocab_size, self.spec.dim
        shares = tokens.flatten().bincount(minlength=vocabulary) / tokens.numel() + 1 / vocabulary
        gram, table = torch.zeros(dim, dim, dtype=torch.float64), self._weights.embedding()
        for rows, share in zip(table.split(TABLE_ROWS), shares.split(TABLE_ROWS), strict=True):
            gram += (rows * share[:, None]).T @ rows.float()
        variances, directions = torch.linalg.eigh(gram)
        spreads = (variances / variances.mean() + WHITENING_FLOOR).sqrt()
        rotation, gain = self._stream.double(), self._weights.head().norm.double()
        stream = self._into_stream()
        inverse = rotation.T @ (directions * spreads) @ directions.T
        self._table = ((directions / spreads) @ directions.T @ rotation).float()
        self._basis = TableBasis(
            to_stream=(inverse @ stream).T.contiguous().half(),
            to_head=((inverse * gain) @ stream).half(),
        )


def _rotate_outputs(linear: Linear[Tensor], first_row: int, rotation: Tensor) -> Linear[Tensor]:
    def rotated(rows: Tensor) -> Tensor:
        heads = rows[first_row:].view(-1, len(rotation), rows[0].numel())
        return torch.cat([rows[:first_row], (rotation.T @ heads).view_as(rows[first_row:])])

    return Linear(rotated(linear.weight), None if linear.bias is None else rotated(linear.bias))


def _random_rotation(size: int, generator: torch.Generator) -> Tensor:
    rotation: Tensor = torch.linalg.qr(torch.randn(size, size, generator=generator)).Q
    return rotation.contiguous()


def _times(table: Tensor, matrix: Tensor) -> Tensor:
    product = torch.empty(table.shape)
    for rows, out in zip(table.split(TABLE_ROWS), product.split(TABLE_ROWS), strict=True):
        torch.mm(rows.float(), matrix, out=out)
    return product
