"""Spending bytes where they lower the KL divergence most."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from nibblelm.artifact.manifest import LAYER_TABLE
from nibblelm.models.spec import ModelSpec
from nibblelm.quant.codecs import INT8, INTEGER_CODECS, INTEGER_SCALE_CODECS, Codec, IntegerCodec
from nibblelm.quant.gptq import ColumnRounder
from nibblelm.quant.matrix import BLOCK
from nibblelm.quant.packing import PANEL_SCALES
from nibblelm.quant.plan import ANY_FORMAT, Format, Storage
from nibblelm.quant.recipe import Scheme

TABLES = ("embedding", "head")
MOST_RANGES = 16  # of one table
SHORTEST_RANGE = 256  # rows, so that a range rests on more than a few tokens
TABLE_BITS = 4
ROTATED_INT8_GROUP = 256  # rotated weights have no outliers, so they need few scales


@dataclass
class _Part:
    """Rows that get one format."""

    name: str
    rows: int
    loss: float  # as in `Sensitivity.losses`
    choices: list[Format]  # from the narrowest
    costs: list[int]  # in bytes
    chosen: int = 0


class Allocator:
    """Chooses widths for the matrices in `names`. The rest of `plan` stays as it is."""

    def __init__(
        self,
        plan: Mapping[str, Format],
        names: Iterable[str],
        spec: ModelSpec,
        storage: Storage = ANY_FORMAT,
        may_narrow: bool = True,
    ) -> None:
        self._plan, self._spec, self._storage = plan, spec, storage
        self._choices = {
            name: [
                format
                for format in _choices(plan, name, spec, storage)
                if may_narrow or format.codec.bits >= plan[name].codec.bits
            ]
            for name in names
        }

    def narrowest(self) -> dict[str, Format]:
        return {**self._plan, **{name: choices[0] for name, choices in self._choices.items()}}

    def spend(self, spare_bytes: int, losses: Mapping[str, Tensor]) -> dict[str, Format]:
        """Widen `narrowest()` a step at a time, where a byte saves the most, while the steps fit.

        Calibration text has few control tokens and few scripts, and cannot speak for their rows.
        So where all could have 4 bits, no row of a table has fewer.
        """
        parts = [part for name in self._choices for part in self._parts(name, losses[name])]

        def widen(part: _Part, to: int) -> int:
            cost, part.chosen = part.costs[to] - part.costs[part.chosen], to
            return cost

        plain = [sum(it.codec.bits < TABLE_BITS for it in part.choices) for part in parts]
        if (
            sum(it.costs[at] - it.costs[0] for it, at in zip(parts, plain, strict=True))
            <= spare_bytes
        ):
            for part, at in zip(parts, plain, strict=True):
                spare_bytes -= widen(part, at) if part.name in (*TABLES, LAYER_TABLE) else 0

        steps = list[tuple[float, int, int]]()

        def offer(index: int) -> None:
            part = parts[index]
            if (now := part.chosen) + 1 < len(part.choices):
                before, after = (_noise(it.codec, it.group_size) for it in part.choices[now:][:2])
                saved = part.loss * (before - after)
                cost = part.costs[now + 1] - part.costs[now]
                heapq.heappush(steps, (-saved / max(cost, 1), index, cost))

        for index in range(len(parts)):
            offer(index)
        while steps:
            _, index, cost = heapq.heappop(steps)
            if cost <= spare_bytes:
                spare_bytes -= widen(parts[index], parts[index].chosen + 1)
                offer(index)
        return self._as_plan(parts)

    def _parts(self, name: str, losses: Tensor) -> Iterator[_Part]:
        spec, choices = self._spec, self._choices[name]
        height, width = spec.matrix_shapes()[name]
        has_ranges = name in TABLES and self._storage.has_ranges
        for start, stop in pairwise(_range_bounds(losses) if has_ranges else (0, height)):
            costs = [self._storage.cost(spec, name, it, (stop - start, width)) for it in choices]
            yield _Part(name, stop - start, float(losses[start:stop].sum()), choices, costs)

    def _as_plan(self, parts: list[_Part]) -> dict[str, Format]:
        plan = dict(self._plan)
        for name, own in groupby(parts, lambda part: part.name):
            runs = groupby(own, lambda part: part.choices[part.chosen])
            ranges = [(sum(it.rows for it in run), key) for key, run in runs]
            _, longest = max(ranges, key=lambda it: it[0])
            plan[name] = replace(longest, ranges=tuple(ranges) if len(ranges) > 1 else ())
        return plan


def _choices(
    plan: Mapping[str, Format], name: str, spec: ModelSpec, storage: Storage
) -> list[Format]:
    planned = plan[name]
    is_rotated = planned.codec in INTEGER_SCALE_CODECS.values()
    codecs = (INTEGER_SCALE_CODECS if is_rotated else INTEGER_CODECS).values()
    usable = (it for it in codecs if it.needs_calibration and it not in storage.lacking)
    asked = planned.asked_group_size or planned.group_size
    scheme = Scheme(INT8.bits, ROTATED_INT8_GROUP if is_rotated else asked)
    widest = storage.quantized(spec, name, scheme, spec.matrix_shapes()[name][1])
    if is_rotated:
        widest = replace(widest, asked_group_size=None, hadamard=planned.hadamard)
    return [*(replace(planned, codec=codec) for codec in usable), widest]


def _range_bounds(losses: Tensor) -> list[int]:
    """Cuts a table where its rows' losses change, wherever a vocabulary has its common tokens.

    Each bit quarters a loss, so a range needs bits in step with rows · log(its mean loss).
    """
    # Below the floor, a range gets the fewest bits whatever its loss.
    floor = losses.double().mean() / 4 + torch.finfo().tiny
    totals = functional.pad((losses.double() + floor).cumsum(0), (1, 0))

    def bits(start: Tensor, stop: Tensor) -> Tensor:
        return (stop - start) * ((totals[stop] - totals[start]) / (stop - start)).log()

    def best_cut(start: Tensor, stop: Tensor) -> tuple[float, int]:
        cuts = torch.arange(int(start) + SHORTEST_RANGE, int(stop) - SHORTEST_RANGE + 1, BLOCK)
        gains = bits(start, stop) - bits(start, cuts) - bits(cuts, stop)
        return float(gains.max()), int(cuts[gains.argmax()])

    bounds = [0, len(losses)]
    while len(bounds) <= MOST_RANGES:
        spans = (it for it in pairwise(torch.tensor(bounds)) if it[1] - it[0] >= 2 * SHORTEST_RANGE)
        if not (cuts := [best_cut(*span) for span in spans]):
            break
        bounds = sorted([*bounds, max(cuts)[1]])
    return bounds


@cache
def _noise(codec: Codec, group_size: int) -> float:
    """The mean square error of rounding weights that are normal, with a variance of 1."""
    assert isinstance(codec, IntegerCodec)
    group_size = min(group_size, 512)  # beyond which it hardly grows
    width = 512 // group_size * group_size
    weight = torch.randn(2 * BLOCK, width, generator=torch.Generator().manual_seed(0))
    rounded = ColumnRounder(torch.eye(width), group_size, PANEL_SCALES).round(weight, codec)
    return float((rounded.dequantize() - weight).square().mean())
