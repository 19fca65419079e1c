"""Recovering the codes and scales of a quantized matrix that was saved as floats.

Whatever rule chose a group's scale, the group's largest weight is a whole number of steps from
zero. So each such number is tried, and the right one puts all the other weights on steps too.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nibblelm.models.grid import GridMatrix

BIT_WIDTHS = (4, 8)  # what training uses, and every back end stores. Others fit the next wider.
SMALLEST_GROUP = 16  # a few weights would lie on some grid by chance
SAMPLE_ROWS = 16
_CHUNK_WEIGHTS = 2**18  # tried at once, each candidate counted


def find_grid(weight: Tensor) -> GridMatrix | None:
    """The fewest bits, and then the largest groups, that give `weight` to within its precision."""
    rows, columns = weight.shape
    sample = weight[:: max(1, rows // SAMPLE_ROWS)].float()
    # A matrix that is nearly all zeros lies on every grid, and shows no sign of being quantized.
    if columns < SMALLEST_GROUP or sample.count_nonzero() < sample.numel() / 4:
        return None
    dtype = _precision(sample)
    # Part of a group lies on the widest grid, whatever the group's own. Ordinary weights end here.
    if _fit(sample[:, :SMALLEST_GROUP], SMALLEST_GROUP, max(BIT_WIDTHS), dtype) is None:
        return None
    sizes = [size for size in range(columns, SMALLEST_GROUP - 1, -1) if columns % size == 0]
    for bits in BIT_WIDTHS:
        for size in sizes:
            if _fit(sample, size, bits, dtype) and (found := _fit(weight, size, bits, dtype)):
                return found
    return None


def _precision(values: Tensor) -> torch.dtype:
    """Told from the values, since a 16-bit model may have been saved in fp32."""
    narrow = (it for it in (torch.bfloat16, torch.float16) if torch.equal(values.to(it), values))
    return next(narrow, torch.float32)


def _fit(weight: Tensor, group_size: int, bits: int, dtype: torch.dtype) -> GridMatrix | None:
    groups = weight.reshape(-1, group_size)
    codes, scales = torch.empty_like(groups, dtype=torch.int8), torch.empty(len(groups))
    unsolved = torch.arange(len(groups))
    for peak_codes in _peak_codes(bits):
        left = []
        for chunk in unsolved.split(max(1, _CHUNK_WEIGHTS // (group_size * len(peak_codes)))):
            codes[chunk], scales[chunk], fits = _try(groups[chunk].float(), peak_codes, bits, dtype)
            left.append(chunk[~fits])
        if not len(unsolved := torch.cat(left)):
            return GridMatrix(codes.view(weight.shape), scales.view(len(weight), -1), bits)
    return None


def _peak_codes(bits: int) -> Iterator[Sequence[int]]:
    """What a group's largest magnitude may be in steps, from the likeliest."""
    levels = 2 ** (bits - 1)
    yield levels - 1, levels
    yield range(levels - 2, 0, -1)  # scales that were learned, or are shared with other groups
    yield (-levels,)  # a negative scale gives the extra level to a positive weight


def _try(
    groups: Tensor, peak_codes: Sequence[int], bits: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """For each of [groups, size], the best candidate's codes and scale, and whether they fit."""
    levels, precision = 2 ** (bits - 1), torch.finfo(dtype)
    weights = groups[:, None]  # [groups, candidates, size] from here on
    peaks = weights.abs().amax(-1, keepdim=True)
    scales = peaks.where(peaks > 0, 1) / torch.tensor(peak_codes)[:, None]
    # The peak was itself rounded to `dtype`, which can put large 8-bit codes off by one. So the
    # scale is first refined from the small codes, and then from them all.
    for trusted in (32, levels) if levels > 32 else (levels,):
        codes = (weights / scales).round_().clamp_(-levels, levels - 1)
        is_used = (codes != 0) & (codes.abs() <= trusted)
        misses = (weights / codes - scales).where(is_used, 0).sum(-1, keepdim=True)
        scales = scales + misses / is_used.sum(-1, keepdim=True).clamp(min=1)

    # A 16-bit model's scales mostly have its own type, and then they can be had exactly.
    narrow = scales.to(dtype).float()
    scales = narrow.where(((codes * narrow).to(dtype) == weights).all(-1, keepdim=True), scales)

    errors = (codes * scales - weights).abs_()
    allowed = 2 * precision.eps * (weights.abs() + precision.smallest_normal)
    fits = (errors <= allowed).all(-1)
    # Errors as small as fp32's own are a tie, which goes to the likelier candidate.
    worst = errors.amax(-1).maximum(peaks[..., 0] * 2**-20)
    best = torch.arange(len(groups)), worst.masked_fill(~fits, torch.inf).argmin(1)
    return codes[best].to(torch.int8), scales[best][:, 0], fits[best]
