"""Any supported checkpoint, as one spec and checked weights that load a block at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibblelm.artifact.manifest import (
    FORMAT_VERSION,
    LAYER_TABLE,
    CacheLayer,
    Manifest,
    Source,
    StateLayer,
    TextConfig,
)
from nibblelm.checkpoints.foreign_formats import QUANTIZED_PARTS, already_quantized
from nibblelm.errors import NibbleError
from nibblelm.models.grid import GridMatrix, Rows, stack
from nibblelm.models.layout import Layout
from nibblelm.models.mixers.mixer import LinearShape, Mixer, Shape
from nibblelm.models.spec import Block, ModelSpec
from nibblelm.models.weights import BlockWeights, Head, Linear, is_finite

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOAT_BITS = 16  # the fewest that one of those has


@dataclass(frozen=True)
class StoredTensors:
    shapes: dict[str, Shape]
    read: Callable[[str], Tensor]  # into memory that is freed with the tensor
    # The codes and scales of some rows of those that lie on a grid, which `read` gives as floats.
    quantized: Mapping[str, Callable[[Rows], GridMatrix]] = field(default_factory=dict)
    row_reader: Callable[[str, Tensor], Tensor] | None = None  # if it can spare reading all rows
    # Of each weight, for a format that has quantized types which are no grid of ours.
    bits: Mapping[str, int] = field(default_factory=dict)

    def is_quantized(self, name: str) -> bool:
        return name in self.quantized or self.bits.get(name, FLOAT_BITS) < FLOAT_BITS

    def read_rows(self, name: str, rows: Tensor) -> Tensor:
        return self.row_reader(name, rows) if self.row_reader else self.read(name)[rows]


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A `Weights[Tensor]` whose matrices keep their stored dtype."""

    name: str
    spec: ModelSpec
    text: TextConfig
    tokenizer_file: bytes
    layout: Layout
    tensors: StoredTensors
    adapter: str | None = None  # the name of one that `tensors` merges in
    base_dtype: torch.dtype | None = None  # the model's own, where merging gives fp32
    source: Source = field(default_factory=Source)
    files: tuple[Path, ...] = ()  # all that was read for it, or will be
    notes: tuple[str, ...] = ()  # what its user should know of how it was read

    @cached_property
    def dtype(self) -> torch.dtype:
        # Of a matrix, since some checkpoints keep their gains in higher precision.
        name = next(name for name in self._parts if name.startswith("layers."))
        return self.base_dtype or self._read(next(iter(self._parts[name]))).dtype

    def embedding(self) -> Tensor:
        return self._read(f"{self.layout.embedding}.weight")

    def layer_rows(self, tokens: Tensor) -> Tensor:
        name = f"{self.layout.layer_table}.weight"
        return self._sound(name, self.tensors.read_rows(name, tokens))

    def block(self, block: Block[Mixer]) -> BlockWeights[Tensor]:
        layout, dim = self.layout, self.spec.dim

        def read(part: str, kind: str = "weight") -> Tensor:
            return layout.reorder(self._read(layout.tensor(block, part, kind)), block.mixer, part)

        def linear(name: str, shape: LinearShape) -> Linear[Tensor]:
            parts = layout.parts(name, shape)
            biases = [read(part, "bias").float() for part in parts if shape.has_bias]
            weight = torch.cat([read(part) for part in parts])
            return Linear(weight, torch.cat(biases) if biases else None)

        linears = {name: linear(name, it) for name, it in block.mixer.linears(dim).items()}
        floats = {
            name: read(name).float() + (layout.gain_offset if name.endswith("norm") else 0)
            for name in block.floats(dim)
        }
        return BlockWeights(linears, floats)

    def head(self) -> Head[Tensor]:
        layout = self.layout
        weight = None if self.spec.tied else self._read(f"{layout.head}.weight")
        gain = self._read(f"{layout.norm}.weight").float() + layout.gain_offset
        return Head(gain * layout.logit_scale, weight)

    def table_basis(self) -> None:
        return None

    def matrix(self, name: str) -> Tensor:
        """By its name in the manifest."""
        parts = [order(self._read(part)) for part, order in self._parts[name].items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @property
    def is_quantized(self) -> bool:
        return any(map(self.tensors.is_quantized, self.tensors.shapes))

    def has_quantized_part(self, name: str) -> bool:
        return any(map(self.tensors.is_quantized, self._parts[name]))

    def stated_bits(self, name: str) -> int | None:
        """Those of the matrix's widest part, if the format states them."""
        return max(self.tensors.bits.get(part, 0) for part in self._parts[name]) or None

    def grid_matrix(self, name: str) -> GridMatrix | None:
        """The matrix as codes and scales, if all of it is stored so."""
        if not all(part in self.tensors.quantized for part in self._parts[name]):
            return None
        return stack([part for _, part in self.grid_parts(name)])

    def grid_parts(self, name: str) -> Iterator[tuple[slice, GridMatrix]]:
        """The matrix's parts that are stored as codes and scales, each with its rows."""
        end = 0
        for part, order in self._parts[name].items():
            start, end = end, end + self.tensors.shapes[part][0]
            if read := self.tensors.quantized.get(part):
                yield slice(start, end), read(slice(None)).map_rows(order)

    def layer_grid(self, tokens: Rows) -> GridMatrix | None:
        """As `layer_rows`, if they are stored as codes and scales."""
        read = self.tensors.quantized.get(f"{self.layout.layer_table}.weight")
        return read(tokens) if read else None

    def describe(self, context: int, **program: Any) -> Manifest:
        """The manifest of a program made from it, given the keys that depend on that program."""
        spec = self.spec
        return Manifest(
            format_version=FORMAT_VERSION,
            exported_by=f"nibblelm {version('nibblelm')}",
            model=self.name,
            adapter=self.adapter,
            source=self.source,
            spec=spec.describe(),
            vocab_size=spec.vocab_size,
            default_context=context,
            cache=tuple(it for it in spec.cache_layers if isinstance(it, CacheLayer)),
            states=tuple(it for it in spec.cache_layers if isinstance(it, StateLayer)),
            text=self.text,
            **program,
        )

    def read_from(self, *files: Path | None) -> "Checkpoint":
        """With these among its files."""
        return replace(self, files=tuple(dict.fromkeys(filter(None, (*self.files, *files)))))

    def checked(self) -> "Checkpoint":
        """With every tensor's name and shape checked, and the tying as the tensors have it."""
        _check_shapes(self)
        return _settle_tying(self)

    @cached_property
    def _parts(self) -> dict[str, dict[str, Callable[[Tensor], Tensor]]]:
        """The tensors that each matrix is stacked from, with what puts their rows in our order."""
        layout = self.layout

        def order(mixer: Mixer, part: str) -> Callable[[Tensor], Tensor]:
            return lambda rows: layout.reorder(rows, mixer, part)

        return {
            "embedding": {f"{layout.embedding}.weight": lambda rows: rows},
            "head": {f"{layout.head}.weight": lambda rows: rows},
            LAYER_TABLE: {f"{layout.layer_table}.weight": lambda rows: rows},
        } | {
            block.name_of(name): {
                layout.tensor(block, it): order(block.mixer, it)
                for it in layout.parts(name, linear)
            }
            for block in self.spec.blocks
            for name, linear in block.mixer.linears(self.spec.dim).items()
        }

    def _read(self, name: str) -> Tensor:
        return self._sound(name, self.tensors.read(name))

    def _sound(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1:
            raise already_quantized(f"{name} of {self.name} is {tensor.dtype}")
        if tensor.dtype not in FLOAT_TYPES:
            raise NibbleError(
                f"{name} of {self.name} is {tensor.dtype}. Export needs fp32, fp16 or bf16 weights."
            )
        if not is_finite(tensor):
            raise NibbleError(f"{name} of {self.name} holds NaN or infinity: it is damaged.")
        return tensor


def _check_shapes(checkpoint: Checkpoint) -> None:
    stored = checkpoint.tensors.shapes
    expected = _expected_shapes(checkpoint.spec, checkpoint.layout)
    head = f"{checkpoint.layout.head}.weight"
    if checkpoint.spec.tied and head not in stored:
        del expected[head]
    if packed := next((name for name in stored if name.endswith(QUANTIZED_PARTS)), None):
        raise already_quantized(f"{checkpoint.name} has the tensor {packed}")
    for name, shape in expected.items():
        if name not in stored:
            raise NibbleError(f"{checkpoint.name} lacks the tensor {name}.")
        if stored[name] != shape:
            raise NibbleError(
                f"{name} of {checkpoint.name} has the shape {list(stored[name])}, "
                f"but the model's config implies {list(shape)}."
            )
    if unused := sorted(stored.keys() - expected.keys()):
        raise NibbleError(
            f"{checkpoint.name} has {len(unused)} tensor(s) that its config has no use for, "
            f"such as {unused[0]}. The model would give wrong text without them."
        )


def _expected_shapes(spec: ModelSpec, names: Layout) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {
        f"{names.embedding}.weight": (spec.vocab_size, spec.dim),
        f"{names.norm}.weight": (spec.dim,),
        f"{names.head}.weight": (spec.vocab_size, spec.dim),
    }
    if spec.layer_table_width:
        shapes[f"{names.layer_table}.weight"] = spec.matrix_shapes()[LAYER_TABLE]
    for block in spec.blocks:
        shapes |= {names.tensor(block, name): it for name, it in block.floats(spec.dim).items()}
        for name, linear in block.mixer.linears(spec.dim).items():
            for part, rows in names.parts(name, linear).items():
                shapes[names.tensor(block, part)] = (rows, linear.columns)
                if linear.has_bias:
                    shapes[names.tensor(block, part, "bias")] = (rows,)
    return shapes


def _settle_tying(checkpoint: Checkpoint) -> Checkpoint:
    """A model that claims a tied table but stores a different head means that head."""
    head = f"{checkpoint.layout.head}.weight"
    if not checkpoint.spec.tied or head not in checkpoint.tensors.shapes:
        return checkpoint
    tied = torch.equal(checkpoint.tensors.read(head), checkpoint.embedding())
    return replace(checkpoint, spec=replace(checkpoint.spec, tied=tied))
