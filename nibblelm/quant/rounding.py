"""Round-to-nearest quantization, which looks at the weights alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.artifact.manifest import LAYER_TABLE
from nibblelm.errors import NibbleError
from nibblelm.models.mixers.mixer import Mixer
from nibblelm.models.spec import Block, ModelSpec
from nibblelm.models.weights import BlockWeights, Head, Linear, TableBasis, Weights, is_finite
from nibblelm.quant.codecs import FloatCodec, IntegerCodec, ScaleRule, float_codec
from nibblelm.quant.hadamard import hadamard
from nibblelm.quant.matrix import BLOCK, Matrix, QuantizedMatrix, ranges_of
from nibblelm.quant.plan import Format

CHUNK_WEIGHTS = 2**17  # rounded at once: the fp32 temporaries stay in cache


@dataclass(frozen=True)
class RoundedWeights:
    """A `Weights[Matrix]` that loads and rounds each part when it is asked for."""

    weights: Weights[Tensor]
    plan: Mapping[str, Format]
    rule: ScaleRule

    @property
    def spec(self) -> ModelSpec:
        return self.weights.spec

    def embedding(self) -> Matrix:
        return self.matrix("embedding", self.weights.embedding())

    def layer_rows(self, tokens: Tensor) -> Matrix:
        return self.matrix(LAYER_TABLE, self.weights.layer_rows(tokens))

    def block(self, block: Block[Mixer]) -> BlockWeights[Matrix]:
        own = self.weights.block(block)
        linears = {
            name: Linear(self.matrix(block.name_of(name), linear.weight), linear.bias)
            for name, linear in own.linears.items()
        }
        return BlockWeights(linears, own.floats)

    def head(self) -> Head[Matrix]:
        head = self.weights.head()
        return Head(head.norm, None if head.weight is None else self.matrix("head", head.weight))

    def table_basis(self) -> TableBasis | None:
        return self.weights.table_basis()

    def matrix(self, name: str, weight: Tensor) -> Matrix:
        return checked(name, round_to_format(weight, self.plan[name], self.rule))


def round_to_format(weight: Tensor, target: Format, rule: ScaleRule) -> Matrix:
    if isinstance(target.codec, FloatCodec):
        return weight.to(target.codec.dtype)
    assert target.group_size is not None and not target.ranges  # only calibration fits those
    matrix = round_matrix(hadamard(weight, target.hadamard), target.codec, target.group_size, rule)
    return replace(matrix, hadamard=target.hadamard)


def checked(name: str, matrix: Matrix) -> Matrix:
    """Refuse a matrix whose numbers do not fit the type that they are stored in."""
    if isinstance(matrix, Tensor):
        if not is_finite(matrix):
            encoding = float_codec(matrix.dtype).name
            raise NibbleError(f"{name} overflows {encoding}. Export with --dtype fp32.")
    elif not all(
        is_finite(it.scales if it.row_scales is None else it.row_scales) for it in ranges_of(matrix)
    ):
        raise NibbleError(
            f"{name} has weights so large that their scales overflow 16 bits. "
            "Check the checkpoint, or export with --quantize none."
        )
    return matrix


def round_matrix(
    weight: Tensor, codec: IntegerCodec, group_size: int, rule: ScaleRule
) -> QuantizedMatrix:
    rows, columns = weight.shape
    padded = columns + -columns % BLOCK
    row_scales = codec.choose_row_scales(weight, rule)
    codes = torch.empty(rows, padded, dtype=torch.int8)
    scales = torch.empty(rows, padded // group_size, dtype=codec.scale_dtype(rule))
    step = max(1, CHUNK_WEIGHTS // padded)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        groups = functional.pad(weight[chunk].float(), (0, padded - columns))
        if row_scales is not None:
            groups = groups / row_scales[chunk]
        groups = torch.unflatten(groups, 1, (-1, group_size))
        scale = codec.choose_scales(groups, rule)
        codes[chunk] = codec.nearest(groups, scale).flatten(1)
        scales[chunk] = scale.squeeze(-1)
    return QuantizedMatrix(codes, scales, codec, columns, row_scales)
