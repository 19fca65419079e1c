"""The output of a batch, which is also its checkpoint: its whole lines are the rows that are done.

A small file beside it records what the results came from, so that a resumed run cannot mix two.
"""

import fcntl
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NotRequired, TypedDict

import msgspec

from nibblelm.batch.rows import Result, Settings
from nibblelm.batch.source import Source
from nibblelm.errors import NibbleError
from nibblelm.files import naming_full_disk, parse_json, read_json, replacing
from nibblelm.runtime.model import Model

Origin = dict[str, Any]


class _Error(TypedDict):
    message: str


class _Written(TypedDict):
    """What resuming reads of a result."""

    index: int
    error: NotRequired[_Error]


@dataclass
class Results:
    """Writes results, and counts them with those that the file already had."""

    file: BinaryIO
    rows: int = 0
    failed: int = 0
    first_error: str | None = None

    def write(self, result: Result) -> None:
        self.file.write(json.dumps(result, ensure_ascii=False).encode(errors="replace") + b"\n")
        self.file.flush()
        self.count(result)

    def count(self, result: Mapping[str, Any]) -> None:
        self.rows += 1
        if "error" in result:
            self.failed += 1
            self.first_error = self.first_error or result["error"]["message"]


def describe_origin(model: Model, source: Source, settings: Settings) -> Origin:
    """All that decides what the rows say. Threads, batch size and cache size do not."""
    text, shared = model.manifest.text, asdict(settings)
    # It holds the checksum of the weights. The template may be the user's, so it stands apart.
    manifest = replace(model.manifest, text=replace(text, chat_template=None))
    return {
        "artifact": hashlib.sha256(msgspec.json.encode(manifest)).hexdigest(),
        "input": source.sha256,
        "context": model.context,
        "kv_cache": model.kv_cache,
        "chat_template": text.chat_template,
        **shared.pop("options"),
        **shared,
    }


@contextmanager
def open_results(path: Path, origin: Origin, resume: bool) -> Iterator[Results]:
    """Start `path` afresh or, with `resume`, after its last whole row."""
    if path.exists() and not path.is_file():
        if resume:
            raise NibbleError(f"{path} is not a regular file, so it cannot be resumed.")
        with naming_full_disk(path), path.open("wb") as device:
            yield Results(device)
        return
    record = Path(f"{path.resolve()}.resume")
    with naming_full_disk(path), path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NibbleError(f"Another run is still writing {path}.") from None
        results = Results(file)
        if resume and path.stat().st_size:
            _check_origin(path, record, origin)
            file.truncate(_count_whole_rows(path, results))
        else:
            file.truncate(0)  # first, or a kill could leave old rows under a new record
            with replacing(record) as draft:
                draft.write_text(json.dumps(origin, indent=2) + "\n", encoding="utf-8")
        yield results


def _check_origin(path: Path, record: Path, origin: Origin) -> None:
    try:
        earlier = read_json(record, Origin)
    except (FileNotFoundError, NibbleError):
        raise _refusal(path, f"{record.name}, its record, is missing or damaged") from None
    # Compared as text, since the order of a schema's properties is the order of the reply's.
    changed = [
        name
        for name in origin | earlier
        if json.dumps(origin.get(name)) != json.dumps(earlier.get(name))
    ]
    if changed:
        raise _refusal(path, f"these have changed since it was begun: {', '.join(changed)}")


def _count_whole_rows(path: Path, results: Results) -> int:
    """Returns the bytes that they take. What follows is a row that a kill cut short."""
    size = 0
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                break
            misfit = f"its line {results.rows + 1} is not the result of row {results.rows}"
            try:
                result = parse_json(line.decode("utf-8-sig"), _Written)
            except ValueError as error:
                raise _refusal(path, f"{misfit} ({error})") from None
            if result["index"] != results.rows:
                raise _refusal(path, misfit)
            results.count(result)
            size += len(line)
    return size


def _refusal(path: Path, cause: str) -> NibbleError:
    return NibbleError(f"Cannot resume {path}: {cause}. Leave out --resume to start over.")
