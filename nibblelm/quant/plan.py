"""A recipe fitted to one model: the format of each of its matrices."""

from dataclasses import dataclass
from typing import Literal

import torch

from nibblelm.errors import NibbleError
from nibblelm.models.spec import ModelSpec
from nibblelm.quant.matrix import BLOCK
from nibblelm.quant.recipe import FloatType, Recipe, Scheme

FLOAT_DTYPES: dict[FloatType, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
FLOAT_NAMES = {dtype: name for name, dtype in FLOAT_DTYPES.items()}


@dataclass(frozen=True)
class Format:
    encoding: Literal["int4", "int8", "fp32", "fp16", "bf16"]
    group_size: int | None = None  # None for floats
    asked_group_size: int | None = None  # set only where the recipe's size did not fit

    @property
    def bits(self) -> int:
        return {"int4": 4, "int8": 8, "fp32": 32, "fp16": 16, "bf16": 16}[self.encoding]

    def stored_bytes(self, rows: int, columns: int) -> int:
        """With a 16-bit scale for each group, and both sides padded to whole blocks."""
        weights = (rows + -rows % BLOCK) * (columns + -columns % BLOCK)
        return weights * self.bits // 8 + (2 * weights // self.group_size if self.group_size else 0)


@dataclass(frozen=True)
class Storage:
    """What a back end can store, so that a plan is fitted and priced before anything is rounded."""

    int8_linear_groups: bool = True  # if not, an int8 linear has one fp32 scale a row
    bf16: bool = True
    shared_table: bool = True  # if not, a tied table is stored for the lookup and for the head

    def quantized(self, spec: ModelSpec, name: str, scheme: Scheme, width: int) -> Format:
        padded = width + -width % BLOCK
        asked = scheme.group_size or padded
        sizes = range(BLOCK, min(asked, padded) + 1, BLOCK)
        size = max((size for size in sizes if padded % size == 0), default=BLOCK)
        if self._has_row_scales(spec, name, scheme.bits):
            size = padded
        return Format(
            "int4" if scheme.bits == 4 else "int8", size, None if size == asked else asked
        )

    def floating(self, asked: FloatType | None, checkpoint_dtype: torch.dtype) -> Format:
        if asked == "bf16" and not self.bf16:
            raise NibbleError(
                "The recipe leaves weights in bf16, which this back end cannot store. "
                "Quantize them, or use --dtype fp16 or fp32."
            )
        encoding = asked or FLOAT_NAMES[checkpoint_dtype]
        return Format("fp32" if encoding == "bf16" and not self.bf16 else encoding)

    def cost(self, spec: ModelSpec, name: str, format: Format, shape: tuple[int, int]) -> int:
        """The most bytes that a matrix takes in the file."""
        copies = 2 if name == "embedding" and spec.tied and not self.shared_table else 1
        wider_scales = 2 * shape[0] if self._has_row_scales(spec, name, format.bits) else 0
        return copies * format.stored_bytes(*shape) + wider_scales

    def _has_row_scales(self, spec: ModelSpec, name: str, bits: int) -> bool:
        is_linear = name != "embedding" or spec.tied
        return bits == 8 and is_linear and not self.int8_linear_groups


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
