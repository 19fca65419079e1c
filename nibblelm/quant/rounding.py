"""Round-to-nearest quantization, which looks at the weights alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.errors import NibbleError
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Head, Layer, Linear, TableBasis, Weights, is_finite
from nibblelm.quant.matrix import BLOCK, Matrix, QuantizedMatrix, ScaleRule
from nibblelm.quant.plan import FLOAT_DTYPES, FLOAT_NAMES, Format

CHUNK_WEIGHTS = 2**17  # rounded at once: the fp32 temporaries stay in cache
CODE_RANGES = {4: (-8, 7), 8: (-127, 127)}
# Where a 4-bit group's largest weight may land under an unsigned scale, in steps from zero.
REACHES = (7.5, 7.0, 8.0, 8.5)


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
        return self._matrix("embedding", self.weights.embedding())

    def layer(self, index: int) -> Layer[Matrix]:
        layer = self.weights.layer(index)
        return layer.with_linears(
            {
                name: Linear(self._matrix(f"layers.{index}.{name}", linear.weight), linear.bias)
                for name, linear in layer.linears().items()
            }
        )

    def head(self) -> Head[Matrix]:
        head = self.weights.head()
        return Head(head.norm, None if head.weight is None else self._matrix("head", head.weight))

    def table_basis(self) -> TableBasis | None:
        return self.weights.table_basis()

    def _matrix(self, name: str, weight: Tensor) -> Matrix:
        return checked(name, round_to_format(weight, self.plan[name], self.rule))


def round_to_format(weight: Tensor, target: Format, rule: ScaleRule) -> Matrix:
    if target.encoding == "int4" or target.encoding == "int8":
        assert target.group_size is not None
        return round_matrix(weight, target.bits, target.group_size, rule)
    return weight.to(FLOAT_DTYPES[target.encoding])


def checked(name: str, matrix: Matrix) -> Matrix:
    """Refuse a matrix whose numbers do not fit the type that they are stored in."""
    if isinstance(matrix, Tensor):
        if not is_finite(matrix):
            encoding = FLOAT_NAMES[matrix.dtype]
            raise NibbleError(f"{name} overflows {encoding}. Export with --dtype fp32.")
    elif not is_finite(matrix.scales):
        raise NibbleError(
            f"{name} has weights so large that their scales overflow {matrix.scales.dtype}. "
            "Check the checkpoint, or export with --quantize none."
        )
    return matrix


def round_matrix(weight: Tensor, bits: int, group_size: int, rule: ScaleRule) -> QuantizedMatrix:
    rows, columns = weight.shape
    padded = columns + -columns % BLOCK
    codes = torch.empty(rows, padded, dtype=torch.int8)
    scales = torch.empty(rows, padded // group_size, dtype=rule.dtype)
    step = max(1, CHUNK_WEIGHTS // padded)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        groups = functional.pad(weight[chunk].float(), (0, padded - columns))
        groups = torch.unflatten(groups, 1, (-1, group_size))
        scale = choose_scales(groups, bits, rule)
        codes[chunk] = nearest_codes(groups, scale, bits).flatten(1)
        scales[chunk] = scale.squeeze(-1)
    return QuantizedMatrix(codes, scales, bits, columns)


def choose_scales(groups: Tensor, bits: int, rule: ScaleRule) -> Tensor:
    """[..., group_size] -> [..., 1]: fp32 scales that the rule's dtype holds exactly."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.maximum(-low, high)
    if bits == 8:
        return storable(peak / 127, rule)
    if rule.signed:
        # The largest weight goes to the negative side, which has the extra level. A search from
        # here lowers the weights' error but raises the model's KL, so there is none.
        return torch.where(high > -low, -1.0, 1.0) * storable(peak / 8, rule)

    def error(scales: Tensor) -> Tensor:
        residual = nearest_codes(groups, scales, bits).mul_(scales).sub_(groups)
        return residual.square_().sum(-1, keepdim=True)

    candidates = [storable(peak / reach, rule) for reach in REACHES]
    best = torch.cat([error(scales) for scales in candidates], -1).argmin(-1, keepdim=True)
    return torch.cat(candidates, -1).gather(-1, best)


def nearest_codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (groups / scales).round_().clamp_(*CODE_RANGES[bits])


def storable(magnitudes: Tensor, rule: ScaleRule) -> Tensor:
    """Round to the rule's dtype, never to zero, so that an all-zero group divides safely."""
    limits = torch.finfo(rule.dtype)
    smallest = limits.smallest_normal * (limits.eps if rule.signed else 1)
    return magnitudes.clamp(min=smallest).to(rule.dtype).float()
