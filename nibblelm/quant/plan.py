"""A recipe fitted to one model: the format of each of its matrices."""

from dataclasses import dataclass
from typing import Literal

import torch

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


def plan_formats(
    recipe: Recipe, spec: ModelSpec, checkpoint_dtype: torch.dtype
) -> dict[str, Format]:
    """Formats by the matrices' names in the manifest. A tied model has no "head"."""
    stored = FLOAT_NAMES[checkpoint_dtype]

    def fit(scheme: Scheme | None, width: int) -> Format:
        return Format(recipe.dtype or stored) if scheme is None else _fit_groups(scheme, width)

    tables = {
        "embedding": recipe.embedding or (recipe.head if spec.tied else None),
        "head": recipe.head,
    }
    return {
        name: fit(tables.get(name, recipe.layers), width)
        for name, (_, width) in spec.matrix_shapes().items()
    }


def _fit_groups(scheme: Scheme, width: int) -> Format:
    padded = width + -width % BLOCK
    asked = scheme.group_size or padded
    sizes = range(BLOCK, min(asked, padded) + 1, BLOCK)
    size = max((size for size in sizes if padded % size == 0), default=BLOCK)
    return Format("int4" if scheme.bits == 4 else "int8", size, None if size == asked else asked)
