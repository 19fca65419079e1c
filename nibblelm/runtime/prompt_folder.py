"""The files of a prompt cache: private, bounded, and shared between processes without a lock.

A file's name says what it holds, so two writers write the same bytes. It is renamed into place, so
a kill leaves no part of one under its name. A checksum finds what a power cut left, which spares
each write a wait for the disk.
"""

import os
import re
import stat
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nibblelm.errors import NibbleError

MAX_FILES = 10_000  # so that a look at all of them stays quick
_CHECKSUM_BYTES = 4
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{40}\.(full|windowed|state)(\.\w+\.partial)?")


class PromptFolder:
    def __init__(self, parent: Path, max_bytes: int) -> None:
        """`parent` may be anyone's, as /tmp is. The files lie in a folder of this user's own."""
        self.path = parent.expanduser().absolute() / f"prompts-{os.geteuid()}"
        self.max_bytes = max_bytes
        try:
            self._make()
            self.trim()  # the limit may have been higher
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise NibbleError(f"{error.filename} cannot hold a prompt cache: {cause}.") from None

    def has(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.F_OK)

    def read(self, name: str, buffers: Sequence[memoryview]) -> bool:
        """Whether the file filled them as it was written. If not, they may hold anything."""
        try:
            with (self.path / name).open("rb") as file:
                sizes = [file.readinto(buffer) for buffer in buffers]
                checksum = file.read(_CHECKSUM_BYTES + 1)
        except OSError:
            return False
        return sizes == list(map(len, buffers)) and checksum == _checksum(name, buffers)

    def write(self, name: str, buffers: Sequence[memoryview], used_ns: int) -> None:
        self._make()  # it is a cache, and so may have been deleted
        descriptor, draft = tempfile.mkstemp(".partial", f"{name}.", self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([*buffers, _checksum(name, buffers)])
            with suppress(FileNotFoundError):  # another process needed the room
                os.utime(draft, ns=(used_ns, used_ns))
                Path(draft).replace(self.path / name)
        finally:
            Path(draft).unlink(missing_ok=True)

    def touch(self, name: str, used_ns: int) -> bool:
        """Note a use. Returns whether the file is there."""
        try:
            os.utime(f"{self.path}/{name}", ns=(used_ns, used_ns))
        except FileNotFoundError:
            return False
        return True

    def trim(self) -> None:
        """Delete the least recently used files, until the rest are within the limits."""
        total = 0
        for count, (_, size, name) in enumerate(sorted(self._files(), reverse=True), 1):
            total += size
            if total > self.max_bytes or count > MAX_FILES:
                (self.path / name).unlink(missing_ok=True)

    def remove(self, prefix: str) -> None:
        for _, _, name in self._files():
            if name.startswith(prefix):
                (self.path / name).unlink(missing_ok=True)

    def _files(self) -> list[tuple[int, int, str]]:
        """The time of last use, the size and the name of each."""
        found = []
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _OURS.fullmatch(entry.name):
                        status = entry.stat()
                        found.append((status.st_mtime_ns, status.st_size, entry.name))
        return found

    def _make(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        status = self.path.lstat()
        if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise PermissionError(0, "it is not this user's alone (mode 700)", self.path)


def _checksum(name: str, buffers: Sequence[memoryview]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for buffer in buffers:
        checksum = zlib.crc32(buffer, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")
