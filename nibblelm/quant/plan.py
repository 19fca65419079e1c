"""A recipe fitted to one model: the format of each of its matrices."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import gcd
from statistics import mode

import torch

from nibblelm.artifact.manifest import LAYER_TABLE
from nibblelm.errors import NibbleError
from nibblelm.models.spec import ModelSpec
from nibblelm.quant.codecs import (
    FLOAT_CODECS,
    FP32,
    INT4I,
    INTEGER_SCALE_CODECS,
    Codec,
    IntegerCodec,
    float_codec,
)
from nibblelm.quant.matrix import BLOCK
from nibblelm.quant.recipe import Recipe, Scheme

MAX_HADAMARD = 128


@dataclass(frozen=True)
class Format:
    codec: Codec
    group_size: int | None = None  # None for floats
    asked_group_size: int | None = None  # set only where the recipe's size did not fit
    hadamard: int = 0  # how many inputs are transformed together at run time, if any
    # A table's runs of rows, where those differ. The fields above are then those of the longest.
    ranges: tuple[tuple[int, "Format"], ...] = ()

    def slices(self) -> list[tuple[slice, "Format"]]:
        ends = accumulate(rows for rows, _ in self.ranges)
        runs = zip(self.ranges, ends, strict=True)
        return [(slice(end - rows, end), it) for (rows, it), end in runs] or [(slice(None), self)]

    @property
    def codecs(self) -> set[Codec]:
        return {format.codec for _, format in self.slices()}

    @property
    def needs_calibration(self) -> bool:
        return isinstance(self.codec, IntegerCodec) and self.codec.needs_calibration

    def stored_bytes(self, rows: int, columns: int) -> int:
        """With its scales, and both sides padded to whole blocks."""
        if self.ranges:
            return sum(format.stored_bytes(count, columns) for count, format in self.ranges)
        codec, rows, columns = self.codec, rows + -rows % BLOCK, columns + -columns % BLOCK
        row_bytes = columns * codec.bits // 8
        if isinstance(codec, IntegerCodec) and self.group_size:
            row_bytes = codec.row_bytes(columns, self.group_size)
        return rows * row_bytes


@dataclass(frozen=True)
class Storage:
    """What a back end can store, so that a plan is fitted and priced before anything is rounded."""

    without_groups: tuple[Codec, ...] = ()  # a linear in one of these has one fp32 scale a row
    lacking: tuple[Codec, ...] = ()
    shared_table: bool = True  # if not, a tied table is stored for the lookup and for the head
    has_ranges: bool = True  # whether the rows of one table may differ in format

    def quantized(self, spec: ModelSpec, name: str, scheme: Scheme, width: int) -> Format:
        if scheme.codec in self.lacking:
            raise NibbleError(
                f"The recipe puts {name} in {scheme.codec.name}, which this back end cannot store. "
                "Use a bitwidth of 4 or 8, or --backend fused."
            )
        padded = width + -width % BLOCK
        asked = scheme.group_size or padded
        sizes = range(BLOCK, min(asked, padded) + 1, BLOCK)
        size = max((size for size in sizes if padded % size == 0), default=BLOCK)
        if self._has_row_scales(spec, name, scheme.codec):
            size = padded
        return Format(scheme.codec, size, None if size == asked else asked)

    def floating(self, asked: str | None, checkpoint_dtype: torch.dtype) -> Format:
        codec = FLOAT_CODECS[asked] if asked else float_codec(checkpoint_dtype)
        if asked and codec in self.lacking:
            raise NibbleError(
                f"The recipe leaves weights in {asked}, which this back end cannot store. "
                "Quantize them, or use --dtype fp16 or fp32."
            )
        return Format(FP32 if codec in self.lacking else codec)

    def cost(self, spec: ModelSpec, name: str, format: Format, shape: tuple[int, int]) -> int:
        """The most bytes that a matrix takes in the file."""
        copies = 2 if name == "embedding" and spec.tied and not self.shared_table else 1
        wider_scales = 2 * shape[0] if self._has_row_scales(spec, name, format.codec) else 0
        return copies * format.stored_bytes(*shape) + wider_scales

    def _has_row_scales(self, spec: ModelSpec, name: str, codec: Codec) -> bool:
        return codec in self.without_groups and (name != "embedding" or spec.tied)


ANY_FORMAT = Storage()


def plan_formats(
    recipe: Recipe, spec: ModelSpec, checkpoint_dtype: torch.dtype, storage: Storage = ANY_FORMAT
) -> dict[str, Format]:
    """Formats by the matrices' names in the manifest. A tied model has no "head"."""

    def fit(name: str, scheme: Scheme | None, width: int) -> Format:
        if scheme is None:
            return storage.floating(recipe.dtype, checkpoint_dtype)
        return storage.quantized(spec, name, scheme, width)

    tables = {
        "embedding": recipe.embedding or (recipe.head if spec.tied else None),
        "head": recipe.head,
        LAYER_TABLE: recipe.embedding,
    }
    return {
        name: fit(name, tables.get(name, recipe.layers), width)
        for name, (_, width) in spec.matrix_shapes().items()
    }


def for_rotated_model(
    plan: dict[str, Format], spec: ModelSpec, storage: Storage = ANY_FORMAT
) -> dict[str, Format]:
    """`plan` with integer scales, for the narrow matrices whose inputs can be rid of outliers.

    One scale for all of a token's inputs is too coarse for the others.
    """
    if INT4I in storage.lacking:
        return plan
    unrotated, plan = _unrotated_inputs(spec), dict(plan)
    for name, (_, width) in spec.matrix_shapes().items():
        if name == LAYER_TABLE:  # it is never multiplied
            continue
        size = gcd(width, MAX_HADAMARD) if name in unrotated else 0
        codec = INTEGER_SCALE_CODECS.get(plan[name].codec.bits)
        if codec and width <= INT4I.MAX_WIDTH and size % BLOCK == 0:
            is_needed = size > unrotated.get(name, 0)
            plan[name] = replace(plan[name], codec=codec, hadamard=size if is_needed else 0)
    return plan


def _unrotated_inputs(spec: ModelSpec) -> dict[str, int]:
    """The linears that read no rotated stream, and how many of their inputs are already mixed."""
    mixed = {} if spec.can_rotate_stream else {"head": 1}
    for block in spec.blocks:
        widths = {pair.target: pair.width for pair in block.mixer.inner_rotations()}
        for name, shape in block.mixer.linears(spec.dim).items():
            if shape.stream != "reads" or not spec.can_rotate_stream:
                mixed[block.name_of(name)] = widths.get(name, 1)
    return mixed


def nearest_recipe(recipe: Recipe, plan: dict[str, Format], spec: ModelSpec) -> Recipe:
    """`recipe` with the schemes of `plan`. Where layers differ, theirs is the commonest."""

    def scheme(name: str) -> Scheme | None:
        bits, size, width = plan[name].codec.bits, plan[name].group_size, shapes[name][1]
        return None if size is None else Scheme(bits, size if size < width else None)

    shapes = spec.matrix_shapes()
    return replace(
        recipe,
        embedding=scheme("embedding"),
        layers=mode(scheme(name) for name in plan if name.startswith("layers.")),
        head=scheme("embedding" if spec.tied else "head"),
    )
