"""A recipe fitted to one model: the format of each of its matrices."""

from dataclasses import dataclass, replace
from statistics import mode

import torch

from nibblelm.errors import NibbleError
from nibblelm.models.spec import ModelSpec
from nibblelm.quant.codecs import FLOAT_CODECS, FP32, Codec, IntegerCodec, float_codec
from nibblelm.quant.matrix import BLOCK
from nibblelm.quant.recipe import Recipe, Scheme


@dataclass(frozen=True)
class Format:
    codec: Codec
    group_size: int | None = None  # None for floats
    asked_group_size: int | None = None  # set only where the recipe's size did not fit

    @property
    def needs_calibration(self) -> bool:
        return isinstance(self.codec, IntegerCodec) and self.codec.needs_calibration

    def stored_bytes(self, rows: int, columns: int) -> int:
        """With a 16-bit scale for each group, and both sides padded to whole blocks."""
        weights = (rows + -rows % BLOCK) * (columns + -columns % BLOCK)
        scales = weights // self.group_size if self.group_size else 0
        return weights * self.codec.bits // 8 + 2 * scales


@dataclass(frozen=True)
class Storage:
    """What a back end can store, so that a plan is fitted and priced before anything is rounded."""

    without_groups: tuple[Codec, ...] = ()  # a linear in one of these has one fp32 scale a row
    lacking: tuple[Codec, ...] = ()
    shared_table: bool = True  # if not, a tied table is stored for the lookup and for the head

    def quantized(self, spec: ModelSpec, name: str, scheme: Scheme, width: int) -> Format:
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
    }
    return {
        name: fit(name, tables.get(name, recipe.layers), width)
        for name, (_, width) in spec.matrix_shapes().items()
    }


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
