"""The weight formats. Each is one object, which holds all that sets it apart from the others.

Recipes name them before PyTorch is loaded, so this module imports it only where it must.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class ScaleRule:
    """What a back end accepts as a scale. Weights are rounded against the scale as stored."""

    dtype: torch.dtype
    signed: bool

    def storable(self, magnitudes: Tensor) -> Tensor:
        """Round to the dtype, never to zero, so that an all-zero group divides safely."""
        from torch import finfo

        smallest = finfo(self.dtype).smallest_normal * (finfo(self.dtype).eps if self.signed else 1)
        return magnitudes.clamp(min=smallest).to(self.dtype).float()


@dataclass(frozen=True)
class FloatCodec:
    name: str
    bits: int
    torch_name: str

    @property
    def dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.torch_name)
        return dtype


@dataclass(frozen=True)
class IntegerCodec:
    """A weight is a code, from `lowest` to `highest`, times its group's scale."""

    name: str
    bits: int
    lowest: int
    highest: int

    scale_bits: ClassVar[int] = 16  # of each group
    row_scale_bytes: ClassVar[int] = 0
    input_block: ClassVar[int | None] = 32  # inputs that share a scale; None for the whole token

    @property
    def needs_calibration(self) -> bool:
        return self.bits < 8  # at 8 there is too little to gain

    def row_bytes(self, columns: int, group_size: int) -> int:
        """Of a row of whole groups, with its scales."""
        scale_bytes = -(-(columns // group_size) * self.scale_bits // 8)
        return self.row_scale_bytes + scale_bytes + columns * self.bits // 8

    def scale_dtype(self, rule: ScaleRule) -> torch.dtype:
        return rule.dtype

    def choose_row_scales(self, weight: Tensor, rule: ScaleRule) -> Tensor | None:
        """[rows, 1], if the codec has them. The other methods see rows that are divided by them."""
        return None

    def choose_scales(self, groups: Tensor, rule: ScaleRule) -> Tensor:
        """[..., group_size] -> [..., 1]: fp32 scales that `scale_dtype` holds exactly."""
        return rule.storable(groups.abs().amax(-1, keepdim=True) / self.highest)

    def trial_scales(self, weight: Tensor, rule: ScaleRule) -> Tensor:
        """In rising order, the scales that calibration may give these rows' groups."""
        import torch

        largest = 1.1 * weight.abs().max() / self.highest
        ladder = rule.storable(largest * 1.05 ** -torch.arange(300))  # down to a millionth of it
        flips = rule.signed and self.lowest != -self.highest  # which wins the extra level
        scales: Tensor = torch.cat([-ladder, ladder] if flips else [ladder]).unique()
        return scales

    def nearest(self, groups: Tensor, scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(self.lowest, self.highest)


class NarrowCodec(IntegerCodec):
    """So few levels that the extra one on the negative side is worth using."""

    # How far past the highest code a group's largest weight may land, under an unsigned scale.
    OVERSHOOTS = (0.5, 0.0, 1.0, 1.5)

    def choose_scales(self, groups: Tensor, rule: ScaleRule) -> Tensor:
        import torch

        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        peak = torch.maximum(-low, high)
        if rule.signed:
            # The largest weight goes to the negative side, which has the extra level. A search from
            # here lowers the weights' error but raises the model's KL, so there is none.
            return torch.where(high > -low, -1.0, 1.0) * rule.storable(peak / -self.lowest)
        candidates = (rule.storable(peak / (self.highest + it)) for it in self.OVERSHOOTS)
        return self._least_error(groups, candidates)

    def _least_error(self, groups: Tensor, candidates: Iterable[Tensor]) -> Tensor:
        """For each group, the best of some [..., 1] scales."""
        import torch

        def error(scales: Tensor) -> Tensor:
            residual = self.nearest(groups, scales).mul_(scales).sub_(groups)
            return residual.square_().sum(-1, keepdim=True)

        tried = list(candidates)
        best = torch.cat([error(scales) for scales in tried], -1).argmin(-1, keepdim=True)
        return torch.cat(tried, -1).gather(-1, best)


@dataclass(frozen=True)
class IntegerScaleCodec(NarrowCodec):
    """A group's scale is a whole number, its multiplier, and each row has one float scale.

    A code times its multiplier fits int8, and a token's inputs share one scale. So the product of a
    row and a token is one exact integer sum, which never stops for floats.
    """

    multipliers: tuple[int, ...] = ()  # in order. A file holds each group's index in this table.

    scale_bits, row_scale_bytes, input_block = 4, 2, None

    MAX_WIDTH = 2**17  # so that a row's sum fits int32

    def scale_dtype(self, rule: ScaleRule) -> torch.dtype:
        import torch

        return torch.int8

    def choose_row_scales(self, weight: Tensor, rule: ScaleRule) -> Tensor:
        """Under the largest multiplier, a row's largest weight lands on the outermost code."""
        low, high = weight.aminmax(dim=1, keepdim=True)
        peak = high.where(high > -low, low).float() / (self.lowest * self.multipliers[-1])
        return rule.storable(peak.abs()).copysign(peak)

    def choose_scales(self, groups: Tensor, rule: ScaleRule) -> Tensor:
        """The table is coarse, so the multiplier nearest to the ideal scale may clip a lot."""
        shape = (*groups.shape[:-1], 1)
        return self._least_error(groups, (groups.new_full(shape, it) for it in self.multipliers))

    def trial_scales(self, weight: Tensor, rule: ScaleRule) -> Tensor:
        return weight.new_tensor(self.multipliers)


Codec = IntegerCodec | FloatCodec

INT8 = IntegerCodec("int8", 8, -127, 127)
INT3 = NarrowCodec("int3", 3, -4, 3)
INT4 = NarrowCodec("int4", 4, -8, 7)
INT5 = NarrowCodec("int5", 5, -16, 15)
INT6 = NarrowCodec("int6", 6, -32, 31)

# native/kernels/codecs.h has the same tables.
_UP_TO_4_BITS = (-15, -13, -11, -10, -9, -8, -7, -5, 4, 6, 8, 9, 10, 12, 14, 16)
INT3I = IntegerScaleCodec("int3i", 3, -4, 3, multipliers=_UP_TO_4_BITS)
INT4I = IntegerScaleCodec("int4i", 4, -8, 7, multipliers=_UP_TO_4_BITS)
INT5I = IntegerScaleCodec("int5i", 5, -16, 15, multipliers=(*range(-7, 0), *range(1, 9)))
INT6I = IntegerScaleCodec("int6i", 6, -32, 31, multipliers=(-3, -2, -1, 1, 2, 3, 4))

FP32 = FloatCodec("fp32", 32, "float32")
FP16 = FloatCodec("fp16", 16, "float16")
BF16 = FloatCodec("bf16", 16, "bfloat16")

# Operators take the index.
CODECS: tuple[Codec, ...] = (
    *(INT4, INT8, FP32, FP16, BF16),
    *(INT4I, INT3, INT5, INT6, INT3I, INT5I, INT6I),
)
# What a bit width means, with each kind of scale.
INTEGER_CODECS = {codec.bits: codec for codec in (INT3, INT4, INT5, INT6, INT8)}
INTEGER_SCALE_CODECS = {codec.bits: codec for codec in (INT3I, INT4I, INT5I, INT6I)}
FLOAT_CODECS = {codec.name: codec for codec in CODECS if isinstance(codec, FloatCodec)}


def float_codec(dtype: torch.dtype) -> FloatCodec:
    return next(codec for codec in FLOAT_CODECS.values() if codec.dtype == dtype)
