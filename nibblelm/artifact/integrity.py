"""Knowing that an artifact's program is as it was exported, without hashing it at every start."""

import hashlib
import os
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nibblelm.files import cache_folder

MAX_RECORDS = 1000


class Stamp(NamedTuple):
    """What changes with a file's content. No program can set the time of the last status change."""

    device: int
    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp":
        status = os.stat(file)  # noqa: PTH116 (Path takes no descriptor)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)

    @property
    def is_settled(self) -> bool:
        """Whether another write would show: the clock of a file system ticks in steps."""
        tick_ns = 20_000_000 if self.changed_ns % 10**9 else 2 * 10**9
        return abs(time.time_ns() - self.changed_ns) > tick_ns


class ProgramFile:
    """The program at the start of a file. It is held open, so a rename over it changes nothing."""

    def __init__(self, path: Path, size: int) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._size = size

    def stamp(self) -> Stamp:
        return Stamp.of(self._descriptor)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for start in range(0, self._size, 1 << 20):
            digest.update(os.pread(self._descriptor, min(self._size - start, 1 << 20), start))
        return digest.hexdigest()

    def has_digest(self, expected: str) -> bool:
        """A match is recorded in the cache folder, and holds until the file changes."""
        stamp = self.stamp()
        name = hashlib.sha256(repr((*stamp, self._size, expected)).encode()).hexdigest()
        record = cache_folder() / "verified" / name
        if os.access(record, os.F_OK):
            return True
        is_settled = stamp.is_settled
        if self.digest() != expected:
            return False
        if is_settled:
            with suppress(OSError):  # a read-only system hashes at every start
                _keep(record)
        return True


def _keep(record: Path) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    record.touch()
    if len(records := list(record.parent.glob("[0-9a-f]" * 64))) > MAX_RECORDS:
        for old in sorted(records, key=lambda it: it.lstat().st_mtime)[: MAX_RECORDS // 2]:
            old.unlink()
