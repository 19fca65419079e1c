"""Exporting a model that is already quantized, without rounding its weights a second time."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from nibblelm.artifact.manifest import LAYER_TABLE
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.export.backend import Backend
from nibblelm.models.grid import Grid, GridMatrix
from nibblelm.progress import Progress
from nibblelm.quant.codecs import INT4, INTEGER_CODECS
from nibblelm.quant.grid_search import find_grid
from nibblelm.quant.keeping import holds, keep, keep_rows
from nibblelm.quant.matrix import BLOCK, Matrix, QuantizedMatrix
from nibblelm.quant.plan import Format, plan_formats
from nibblelm.quant.recipe import Recipe, Scheme, parse_recipe
from nibblelm.quant.rounding import RoundedWeights, checked

NEGLIGIBLE_MOVE = 1e-6  # as much as fp32's own rounding accounts for
# Rounding again with so many more bits adds about a sixteenth to a weight's squared error.
SPARE_BITS = 2


@dataclass(frozen=True)
class TrainedGrids:
    checkpoint: Checkpoint
    backend: Backend
    grids: Mapping[str, Grid | None]  # None if some of a quantized matrix lies on no grid

    @classmethod
    def survey(cls, checkpoint: Checkpoint, backend: Backend, progress: Progress) -> "TrainedGrids":
        # A per-layer table is too large to read whole, so its first rows speak for it.
        shapes = checkpoint.spec.matrix_shapes()
        names = [name for name in shapes if name != LAYER_TABLE]
        grids = dict[str, Grid | None]()
        if checkpoint.is_quantized:
            for name in filter(checkpoint.has_quantized_part, shapes):
                is_table = name == LAYER_TABLE
                matrix = (
                    checkpoint.layer_grid(slice(32)) if is_table else checkpoint.grid_matrix(name)
                )
                grids[name] = matrix.grid if matrix else None
        elif any(find_grid(checkpoint.matrix(name)) for name in _telling_matrices(checkpoint)):
            for index in progress(len(names), "Recovering quantized weights"):
                if matrix := find_grid(checkpoint.matrix(names[index])):
                    grids[names[index]] = matrix.grid
        return cls(checkpoint, backend, grids)

    def kept_by(self, plan: Mapping[str, Format]) -> frozenset[str]:
        shapes, rule = self._shapes, self.backend.scales
        return frozenset(
            name
            for name, format in plan.items()
            if (grid := self.grids.get(name)) and holds(format, rule, grid, shapes[name][1])
        )

    def carries_over(self, plan: Mapping[str, Format]) -> bool:
        """Whether the weights should stay where they are, with no rotation or calibration."""
        near = self._near_formats
        is_wide = all(plan[name].codec.bits >= it.codec.bits for name, it in near.items())
        return bool(self.kept_by(plan) or (near and is_wide))

    def own_plans(self, recipe: Recipe) -> list[dict[str, Format]]:
        """What may stand in for the default recipe, the most faithful first.

        They differ in the matrices that cannot be kept. A float checkpoint has not said that those
        should stay float, but without calibration 4 bits would cost them more than training won.
        """
        spec, storage = self.checkpoint.spec, self.backend.storage
        own = {}
        for name, grid in self.grids.items():
            if grid:
                width = self._shapes[name][1]
                size = grid.group_size if grid.group_size < width else None
                own[name] = self._narrowest(name, grid.bits, size)
        own = {name: own[name] for name in self.kept_by(own)}
        if self.checkpoint.is_quantized:
            rests = ["none", "int4"]
        else:  # 8-bit weights that were saved as floats are as good as any for the default recipe
            rests = ["int8", "int4"] if any(it.codec == INT4 for it in own.values()) else []
        recipes = (parse_recipe(rest, recipe.dtype) for rest in rests)
        plans = [plan_formats(it, spec, self.checkpoint.dtype, storage) for it in recipes]
        return [plan | (self._near_formats if plan is plans[0] else {}) | own for plan in plans]

    def why_uncalibrated(self, plan: Mapping[str, Format], is_plain: bool) -> Iterator[str]:
        """A note, unless the checkpoint says that it is quantized and all goes as it says.

        `is_plain` is false if the user has chosen a text or a number of tokens to calibrate on.
        """
        kept = self.kept_by(plan)
        carried = kept | self._widened(plan, kept)
        rounded = [name for name in plan if plan[name].group_size and name not in carried]
        if self.checkpoint.is_quantized and not rounded and is_plain:
            return
        note = (
            f"{self.checkpoint.name} has {count(carried)} already on a quantization grid. Export "
            f"kept {'those weights' if kept == carried else 'close to those weights'}, and skipped "
            "rotation and calibration, which would move them."
        )
        if rounded:
            codecs = " or ".join(sorted({plan[name].codec.name for name in rounded}))
            note += f" It rounded {count(rounded)}, such as {rounded[0]}, to the nearest {codecs}."
        yield note

    def losses(
        self, plan: Mapping[str, Format], kept: Collection[str], recipe: Recipe
    ) -> Iterator[str]:
        """Notes on the quantized matrices that were not kept."""
        widened = self._widened(plan, kept)
        lost = [name for name in self.grids if name not in kept and name not in widened]
        if rounded := [name for name in lost if plan[name].group_size]:
            grid = self.grids[rounded[0]]
            flag = "--bits" if recipe.is_bits_limit else "--quantize"
            remedy = "" if recipe.is_default else f" Without {flag}, export keeps what it can."
            if grid and grid.bits > plan[rounded[0]].codec.bits and not recipe.is_bits_limit:
                remedy = " `--quantize int8` has room for 8-bit weights."
            yield (
                f"{self._describe(rounded)} The formats chosen for them cannot hold that, so they "
                f"were rounded again, which loses what training fitted to it.{remedy}"
            )
        if recipe.is_default and (floats := [name for name in lost if name not in rounded]):
            yield (
                f"{self._describe(floats)} The {self.backend.name} back end has no such format, so "
                "they are stored as floats. `--quantize int8` rounds them again for a smaller file."
            )

    @cached_property
    def _near_formats(self) -> dict[str, Format]:
        """A format for each matrix that loses little more, if the checkpoint states its bits."""
        stated = {name: self.checkpoint.stated_bits(name) for name in self.grids}
        return {
            name: self._narrowest(name, bits + SPARE_BITS, BLOCK)
            for name, bits in stated.items()
            if bits
        }

    def _widened(self, plan: Mapping[str, Format], kept: Collection[str]) -> set[str]:
        """The matrices that are rounded again, but with bits to spare."""
        return {
            name
            for name, near in self._near_formats.items()
            if name not in kept and plan[name].codec.bits >= near.codec.bits
        }

    def _narrowest(self, name: str, bits: int, group_size: int | None) -> Format:
        """With at least so many bits, or else with the most that the back end has."""
        spec, storage = self.checkpoint.spec, self.backend.storage
        widths = [width for width, it in INTEGER_CODECS.items() if it not in storage.lacking]
        bits = min((width for width in widths if width >= bits), default=max(widths))
        return storage.quantized(spec, name, Scheme(bits, group_size), self._shapes[name][1])

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        return self.checkpoint.spec.matrix_shapes()

    def _describe(self, names: list[str]) -> str:
        grid, columns = self.grids[names[0]], self._shapes[names[0]][1]
        bits = self.checkpoint.stated_bits(names[0])
        how = f"in up to {bits} bits" if bits else "quantized only in part"
        if grid:
            groups = "a scale per row" if grid.group_size == columns else None
            how = f"in {grid.bits} bits with {groups or f'groups of {grid.group_size}'}"
            how += " and signed scales" if grid.signed else ""
        return (
            f"{self.checkpoint.name} has already quantized {count(names)}, such as {names[0]}, "
            f"which is {how}."
        )


@dataclass(frozen=True)
class KeptWeights(RoundedWeights):
    """Rounds only the matrices that are not among `kept`."""

    weights: Checkpoint
    backend: Backend
    kept: Collection[str]
    moves: dict[str, float] = field(default_factory=dict)  # of those that have been read

    def layer_rows(self, tokens: Tensor) -> Matrix:
        if LAYER_TABLE in self.kept and (source := self.weights.layer_grid(tokens)):
            return self._keep(LAYER_TABLE, source)
        return super().layer_rows(tokens)

    def matrix(self, name: str, weight: Tensor) -> Matrix:
        if name in self.kept:
            source = self.weights.grid_matrix(name) or find_grid(weight)
            assert source is not None
            return self._keep(name, source)
        rounded = super().matrix(name, weight)
        if isinstance(rounded, QuantizedMatrix) and name != LAYER_TABLE:
            for rows, part in self.weights.grid_parts(name):
                keep_rows(rounded, rows, part, self.plan[name], self.rule)
        return rounded

    def _keep(self, name: str, source: GridMatrix) -> Matrix:
        target, rule = self.plan[name], self.rule
        if name != "embedding" and target.codec in self.backend.storage.without_groups:
            rule = replace(rule, dtype=torch.float32)  # as such a linear stores its rows' scales
        matrix, self.moves[name] = keep(source, target, rule)
        return checked(name, matrix)

    def notes(self) -> Iterator[str]:
        if moved := [name for name, move in self.moves.items() if move > NEGLIGIBLE_MOVE]:
            kind = str(self.rule.dtype).removeprefix("torch.")
            yield (
                f"The codes of {self.weights.name} were kept, but the {self.backend.name} back end "
                f"stores scales in {kind}, which moved {count(moved)} by up to "
                f"{max(self.moves.values()):.3%} (root mean square). Scales that are trained in "
                f"{kind} do not move."
            )


def added_loss(
    checkpoint: Checkpoint, plan: Mapping[str, Format], kept: Collection[str], kl: float
) -> Iterator[str]:
    """A note of what it cost to round quantized weights again, given the KL that was measured."""
    again = [
        name
        for name, format in plan.items()
        if format.group_size and name not in kept and checkpoint.has_quantized_part(name)
    ]
    if again:
        codecs = " or ".join(sorted({plan[name].codec.name for name in again}))
        yield (
            f"Export dequantized {count(again)} of {checkpoint.name}, such as {again[0]}, and "
            f"stored the weights in {codecs}. On the probes, the file's weights have a KL of "
            f"{kl:.2g} from the checkpoint's."
        )


def count(names: Collection[str]) -> str:
    return "1 matrix" if len(names) == 1 else f"{len(names)} matrices"


def _telling_matrices(checkpoint: Checkpoint) -> list[str]:
    """Enough to notice a quantized model, without reading all of an ordinary one."""
    spec = checkpoint.spec
    blocks = (it for it in spec.blocks if it.layer in (0, spec.n_layers // 2))
    return [
        *(it.name_of(name) for it in blocks for name in it.mixer.linears(spec.dim)),
        "embedding",
    ]
