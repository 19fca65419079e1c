"""The matrices of a `fused` .pte, read back one at a time from the calls that use them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nibblelm.artifact.archive import damaged
from nibblelm.artifact.manifest import LAYER_TABLE
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.models.weights import TableBasis
from nibblelm.quant.hadamard import hadamard
from nibblelm.quant.matrix import Matrix, RangedMatrix, as_float
from nibblelm.quant.packing import PackedMatrix, PackedRanges, unpack, unpack_ranges


class _Place(NamedTuple):
    offset: int  # in the file
    shape: tuple[int, ...]  # panels, bytes. With ranges, only bytes.
    swiglu: bool
    hadamard: int
    encoding: int = 0
    group_size: int = 0
    ranges: Tensor | None = None  # in place of those two


class StoredMatrices:
    """By the names in the manifest."""

    def __init__(self, artifact: Artifact) -> None:
        self._path, manifest = artifact.path, artifact.manifest
        if manifest.backend != "fused":
            raise NibbleError(
                f"--layers cannot read the matrices of {self._path}, which has the "
                f"{manifest.backend} back end. Export the same recipe with --backend fused, and "
                "measure that file."
            )
        self._stored = {matrix.name: matrix for matrix in manifest.matrices}
        layers = [name for name in self._stored if name.startswith("layers.")]
        names, (places, layer_table) = ["embedding", *layers, "head"], _find_places(artifact)
        # The linears into and out of a tied table's own basis.
        self._basis = (places.pop(1), places.pop(-2)) if len(places) == len(names) + 2 else None
        self._places = dict(zip(names, places, strict=False))
        self._places |= {LAYER_TABLE: layer_table} if layer_table else {}
        sizes = {name: np.prod(place.shape) for name, place in self._places.items()}
        if len(places) != len(names) or any(
            sizes.get(name) != it.bytes for name, it in self._stored.items()
        ):
            raise damaged(self._path, "its program has other matrices than its manifest lists")

    def read(self, name: str) -> Matrix:
        return self._read(self._places[name], self._stored[name].rows, self._stored[name].columns)

    def table_basis(self) -> TableBasis | None:
        if self._basis is None:
            return None
        dim = self._stored["embedding"].columns
        return TableBasis(*(as_float(self._read(place, dim, dim)) for place in self._basis))

    def layer_rows(self, tokens: Tensor) -> Matrix:
        place = self._places[LAYER_TABLE]
        table = np.memmap(self._path, np.uint8, "r", place.offset, place.shape)
        packed = PackedMatrix(torch.tensor(table[tokens.numpy()]), place.encoding, place.group_size)
        return unpack(packed, len(tokens), self._stored[LAYER_TABLE].columns, panel_rows=1)

    def _read(self, place: _Place, rows: int, columns: int) -> Matrix:
        data = np.fromfile(self._path, np.uint8, math.prod(place.shape), offset=place.offset)
        panels = torch.from_numpy(data).view(place.shape)
        if place.ranges is not None:
            ranged = unpack_ranges(PackedRanges(panels, place.ranges), rows, columns)
            return RangedMatrix(tuple(replace(it, hadamard=place.hadamard) for it in ranged.ranges))
        packed = PackedMatrix(panels, place.encoding, place.group_size)
        matrix = unpack(packed, rows, columns, swiglu=place.swiglu)
        if isinstance(matrix, Tensor):
            return hadamard(matrix, place.hadamard)
        return replace(matrix, hadamard=place.hadamard)


def _find_places(artifact: Artifact) -> tuple[list[_Place], _Place | None]:
    """Of the lookup's and the linears' weights, in the order that they run, and any other table."""
    # Slow to import. `deserialize_pte_binary` is not used, since it copies all the weights.
    from executorch.exir._serialize._program import _flatbuffer_to_program, _get_extended_header

    with artifact.path.open("rb") as file:
        header = _get_extended_header(file.read(64))
        file.seek(0)
        program = _flatbuffer_to_program(file.read(header.program_size))
    plan, constants = program.execution_plan[0], program.constant_segment
    start = header.segment_base_offset + program.segments[constants.segment_index].offset

    def offset_of(tensor: Any) -> int:
        return int(start + constants.offsets[tensor.data_buffer_idx])

    def place(arguments: list[Any], first: int, swiglu: bool = False, hadamard: int = 0) -> _Place:
        weight, second, third = arguments[first : first + 3]
        found = _Place(offset_of(weight), tuple(weight.sizes), swiglu, hadamard)
        if len(weight.sizes) == 2:
            return found._replace(encoding=second.int_val, group_size=third.int_val)
        table = np.fromfile(artifact.path, np.int32, 3 * second.sizes[0], offset=offset_of(second))
        return found._replace(ranges=torch.from_numpy(table).view(-1, 3))

    places, layer_table = [], None
    for call in (instruction.instr_args for instruction in plan.chains[0].instructions):
        operator = plan.operators[call.op_index].name.removeprefix("nibblelm::")
        arguments = [plan.values[index].val for index in call.args]
        if operator.startswith("embedding_"):
            places.append(place(arguments, 3))
        elif operator == "linear_v4":
            places.append(place(arguments, 2, hadamard=arguments[8].int_val))
        elif operator.startswith("linear_"):
            size = 0 if operator == "linear_v1" else arguments[10].int_val
            places.append(place(arguments, 3, arguments[2].bool_val, size))
        elif operator == "layer_input_v1":
            layer_table = place(arguments, 5)
    return places, layer_table
