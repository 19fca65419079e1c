"""The JSON files in results/: lists of records, each with a `key` that says what was measured."""

from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from nibblelm.errors import NibbleError
from nibblelm.files import replacing


class Keyed(Protocol):
    @property
    def key(self) -> Hashable: ...


Record = TypeVar("Record", bound=Keyed)


def read_records(path: Path, kind: type[Record]) -> list[Record]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[kind])  # type: ignore[valid-type]
    except msgspec.DecodeError as error:
        raise NibbleError(f"{path} does not hold this benchmark's results: {error}") from None


def merge_records(path: Path, kind: type[Record], new: Iterable[Record]) -> None:
    """A new record replaces an older one with the same key."""
    old = read_records(path, kind) if path.exists() else []
    merged = {record.key: record for record in (*old, *new)}
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode([*merged.values()])) + b"\n")
