"""The start of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package's own reader makes NumPy arrays for every token and merge. For Gemma 3's
vocabulary that takes over 10 s and 700 MB, and it cannot say that a file is truncated.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from nibblelm.checkpoints.download import printable
from nibblelm.checkpoints.source import GGUF_MAGIC
from nibblelm.errors import NibbleError
from nibblelm.models.mixers.mixer import Shape

_VERSIONS = (2, 3)
_NUMBERS = {  # as `struct` spells them
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    offset: int  # from the start of the file
    type: GGMLQuantizationType
    shape: Shape  # in PyTorch's order, which is the reverse of the file's

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_weights * block_bytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_headers(parts: list[Path]) -> Header:
    """Those of a model's parts as one. The first part has the metadata."""
    if missing := next((part for part in parts if not part.is_file()), None):
        raise NibbleError(f"{missing} does not exist. Put all {len(parts)} parts in one folder.")
    headers = list(map(_read_header, parts))
    for number, (path, header) in enumerate(zip(parts, headers, strict=True)):
        own, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (own, count) != (number, len(parts)):
            raise NibbleError(
                f"{path} has split.no = {own} and split.count = {count}, which its name does not "
                "say. Give the parts their first names, such as NAME-00001-of-00002.gguf."
            )
    tensors = {name: info for header in headers for name, info in header.tensors.items()}
    found = {len(tensors), sum(len(header.tensors) for header in headers)}
    if found != {headers[0].metadata.get("split.tensors.count", len(tensors))}:
        raise NibbleError(f"The parts of {parts[0]} are not of one model. Download them again.")
    return Header(headers[0].metadata, tensors)


def _read_header(path: Path) -> Header:
    with path.open("rb") as file:
        reader = _Reader(path, file)
        try:
            return reader.header()
        except (ValueError, RecursionError) as error:
            raise NibbleError(f"{path} is damaged: {error}. Download it again.") from None


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size, self._position = path.stat().st_size, 0

    def header(self) -> Header:
        if self._bytes(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise ValueError("it does not start as a GGUF file does")
        if (version := self._number("I")) not in _VERSIONS:
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise NibbleError(
                f"{self._path} is {kind}. nibblelm reads little-endian files of versions 2 and 3."
            )
        tensor_count, key_count = self._numbers("Q", 2)
        metadata = {self._name(): self._value(self._number("I")) for _ in range(key_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r}")
        start = self._position + -self._position % alignment
        tensors = {
            name: TensorInfo(self._path, start + offset, kind, shape)
            for name, offset, kind, shape in entries
        }
        if (len(metadata), len(tensors)) != (key_count, tensor_count):
            raise ValueError("it has a key or a tensor twice")
        ends = (info.offset + info.rows * info.row_bytes for info in tensors.values())
        if (end := max(ends, default=0)) > self._size:
            raise self._truncated(f"of {end:,}")
        return Header(metadata, tensors)

    def _tensor_entry(self) -> tuple[str, int, GGMLQuantizationType, Shape]:
        name, shape = self._name(), self._numbers("Q", self._number("I"))[::-1]
        number, offset = self._number("I"), self._number("Q")
        if number not in GGML_QUANT_SIZES:
            raise NibbleError(
                f"{name} of {self._path} has the type {number}, which the gguf package does not "
                "know. Upgrade that package, or use another file of the model."
            )
        kind = GGMLQuantizationType(number)
        if not shape or not all(shape) or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{name} cannot have the shape {list(shape)} in {kind.name}")
        return name, offset, kind, shape

    def _value(self, number: int) -> Any:
        if number == GGUFValueType.ARRAY:
            return self._values(GGUFValueType(self._number("I")), self._number("Q"))
        [value] = self._values(GGUFValueType(number), 1)
        # An epsilon of 1e-5 should read as that, and not as 9.999999747e-06.
        return float(str(np.float32(value))) if number == GGUFValueType.FLOAT32 else value

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind in _NUMBERS:
            return list(self._numbers(_NUMBERS[kind], count))
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        return [self._value(kind) for _ in range(count)]

    def _name(self) -> str:
        return printable(self._text())

    def _text(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        content = self._bytes(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", content)

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > self._size:
            raise self._truncated("within its header")
        return self._file.read(count)

    def _truncated(self, where: str) -> NibbleError:
        return NibbleError(
            f"{self._path} is truncated at {self._size:,} bytes, {where}. Download it again."
        )
