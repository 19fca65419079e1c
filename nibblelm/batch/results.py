"""The output of a batch, which is also its checkpoint: its whole rows are the finished ones."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import msgspec

from nibblelm.artifact.manifest import OPTIONAL_TEXT_KEYS, Manifest
from nibblelm.batch.record import Origin, differences, read_record, record_path, write_record
from nibblelm.batch.rows import Result, Settings
from nibblelm.batch.source import Source
from nibblelm.errors import NibbleError
from nibblelm.files import lock, make_parent, naming_full_disk
from nibblelm.runtime.model import Model


class Output(Protocol):
    """A form in which results are stored."""

    header: bytes

    def encode(self, result: Result) -> bytes: ...

    def read_back(self, file: BinaryIO) -> Iterator[Mapping[str, Any]]:
        """Each whole result, with `file` at its end. Anything foreign is a ValueError."""


@dataclass
class Results:
    """Writes results, and counts them with those that the file already had."""

    file: BinaryIO
    output: Output
    rows: int = 0
    cut: int = 0  # at their length limit
    failed: int = 0
    first_error: str | None = None

    def begin(self) -> None:
        self.file.write(self.output.header)
        self.file.flush()

    def write(self, result: Result) -> None:
        self.file.write(self.output.encode(result))
        self.file.flush()
        self.count(result)

    def count(self, result: Mapping[str, Any]) -> None:
        self.rows += 1
        self.cut += result.get("finish_reason") == "length"
        if "error" in result:
            self.failed += 1
            self.first_error = self.first_error or result["error"]["message"]


def describe_origin(model: Model, source: Source, settings: Settings) -> Origin:
    """All that decides what the rows say. Threads, batch size and cache size do not."""
    shared = asdict(settings)
    return {
        "artifact": _fingerprint(model.manifest),
        "input": source.sha256,
        "context": model.context,
        "kv_cache": model.kv_cache,
        "chat_template": model.manifest.text.chat_template,
        **shared.pop("options"),
        **shared,
    }


def _fingerprint(manifest: Manifest) -> str:
    """Stored records hold it, so a key that the manifest gains must not change an older file's."""
    # It holds the checksum of the weights. The template may be the user's, so it stands apart.
    fields = msgspec.to_builtins(replace(manifest, text=replace(manifest.text, chat_template=None)))
    gained = [
        (fields, ["source", "default_kv_cache", "states"]),
        (fields["program"].get("package") or {}, ["further_groups"]),
        *((layer, ["window"]) for layer in fields["cache"]),
        *((matrix, ["kept", "hadamard"]) for matrix in fields["matrices"]),
    ]
    for part, keys in gained:
        for key in keys:
            part.pop(key, None)
    text = fields["text"]
    fields["text"] = {key: it for key, it in text.items() if it or key not in OPTIONAL_TEXT_KEYS}
    return hashlib.sha256(msgspec.json.encode(fields)).hexdigest()


@contextmanager
def open_results(path: Path, output: Output, origin: Origin, overwrite: bool) -> Iterator[Results]:
    """Continue `path` after its last whole row or, if it is empty or with `overwrite`, start it."""
    if path.exists() and not path.is_file():
        with naming_full_disk(path), path.open("wb") as device:
            results = Results(device, output)
            results.begin()
            yield results
        return
    record = record_path(path)
    read_record(record)  # so that a refusal leaves no empty output behind
    make_parent(record)
    with naming_full_disk(path), path.open("a+b") as file:
        lock(file, if_held=partial(_refuse_second_run, path))
        results, status = Results(file, output), os.fstat(file.fileno())
        if status.st_size and not overwrite:
            _check_origin(path, record, origin)
            if (size := _count_whole_rows(path, results)) < status.st_size:
                file.truncate(size)
        else:
            file.truncate(0)  # first, or a kill could leave old rows under a new record
            write_record(record, origin, status.st_mode)
        if not results.rows:
            results.begin()
        yield results


def _refuse_second_run(path: Path) -> None:
    raise NibbleError(f"Another run is still writing {path}.")


def _check_origin(path: Path, record: Path, origin: Origin) -> None:
    if (earlier := read_record(record)) is None:
        raise _refusal(path, f"it has no record of a run, {record.name}, beside it")
    if changed := differences(origin, earlier):
        raise _refusal(path, f"these have changed since it was begun: {', '.join(changed)}")


def _count_whole_rows(path: Path, results: Results) -> int:
    """Returns the bytes that they take. What follows is a row that a kill cut short."""
    size = 0
    with path.open("rb") as file:
        try:
            for result in results.output.read_back(file):
                results.count(result)
                size = file.tell()
        except ValueError as misfit:
            raise _refusal(path, str(misfit)) from None
    return size


def _refusal(path: Path, cause: str) -> NibbleError:
    return NibbleError(
        f"{path} is not empty, and this run cannot resume it: {cause}. "
        "Choose another --output, or add --overwrite to replace it."
    )
