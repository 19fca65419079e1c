"""The small file beside a batch's results that says what they came from, so no run mixes two."""

import json
import os
from pathlib import Path
from typing import Any

from nibblelm.errors import NibbleError
from nibblelm.files import read_text, replacing

Origin = dict[str, Any]


def differences(origin: Origin, earlier: Origin) -> list[str]:
    # Compared as text, since the order of a schema's properties is the order of the reply's.
    return [
        name
        for name in origin | earlier
        if json.dumps(origin.get(name)) != json.dumps(earlier.get(name))
    ]


def record_path(output: Path) -> Path:
    return Path(f"{os.path.realpath(output)}.resume")


def read_record(record: Path) -> Origin | None:
    """None if there is none. Any other file under its name is refused, to keep it from harm."""
    if not (record.is_symlink() or record.exists()):
        return None
    try:
        origin = json.loads(read_text(record)) if record.is_file() else None
    except (NibbleError, ValueError, RecursionError):
        origin = None
    if not (isinstance(origin, dict) and origin.keys() >= {"artifact", "input", "kv_cache"}):
        raise NibbleError(
            f"{record} is where this run would keep its record, but it is another file, or "
            "damaged. Move it away, or choose another --output."
        )
    return origin


def write_record(record: Path, origin: Origin, mode: int) -> None:
    """It quotes the system prompt, so it takes the `mode` of the results."""
    mode &= 0o666
    if record.exists():
        record.unlink()  # or the new one would keep its mode
    with replacing(record) as draft:
        draft.write_text(json.dumps(origin, indent=2) + "\n", encoding="utf-8")
        draft.chmod(mode)
