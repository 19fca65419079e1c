"""Reading users' text files, and writing so that a reader never sees a part of a file."""

import errno
import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, TextIO, TypeVar

import msgspec
from platformdirs import user_cache_path

from nibblelm.errors import NibbleError

T = TypeVar("T")
File = Path | TextIO

MAX_TEXT_BYTES = 256 << 20
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")  # of a file that has a JSON value on each line

_WORK_PREFIX, _WORK_SUFFIX, _OWNER = ".nibblelm-", ".work", ".owner"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_folder() -> Path:
    return Path(os.environ.get("NIBBLELM_CACHE") or user_cache_path("nibblelm")).absolute()


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    with path.open("rb") as file:
        return read_stream(file, path, max_bytes)


def read_stream(file: BinaryIO, path: Path | str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, with or without a BOM, and with any system's line endings."""
    content = bytearray()  # a pipe does not tell its size, and one read would reserve the limit
    while len(content) <= max_bytes and (chunk := file.read(1 << 20)):
        content += chunk
    if len(content) > max_bytes:
        raise NibbleError(f"{path} is over the limit of {max_bytes >> 20} MiB for such a file.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, _line_at(error.object, error.start)) from None
    if "\0" in text:  # UTF-16 without a BOM is valid UTF-8, of other characters
        raise _not_utf8(path, _line_at(content, content.index(0)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_utf8(path: Path | str, line: int) -> NibbleError:
    return NibbleError(f"{path} is not UTF-8 text, at line {line:,}. Save it as UTF-8.")


def parse_json(text: str, shape: type[T]) -> T:
    """Every fault is a ValueError, whose message gives the line if there are several."""
    try:
        return msgspec.json.decode(text, type=shape)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None
    except msgspec.DecodeError as error:
        message = str(error) if text.strip() else "It is empty"
        if "\n" in text and (place := re.search(r"\(byte (\d+)\)$", message)):
            message = f"{message[: place.start()]}(line {_line_at(text.encode(), int(place[1]))})"
        raise ValueError(message) from None


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return parse_json(read_text(path), shape)
    except ValueError as error:
        raise NibbleError(f"Cannot read {path}: {error}") from None


def read_json_lines(path: Path, row_type: Any, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[Any]:
    """The rows of a JSON Lines file, each checked against `row_type`."""
    for number, line in enumerate(read_text(path, max_bytes).split("\n"), 1):
        if line.strip():
            try:
                yield parse_json(line, row_type)
            except ValueError as error:
                raise NibbleError(f"{path}, line {number} (read as one row): {error}") from None


def refuse_overwriting(outputs: Iterable[File], inputs: Iterable[File]) -> None:
    """No output may be an input, by whatever link or name."""
    read = {_identity(file): file for file in inputs}
    for output in outputs:
        if (identity := _identity(output)) and identity in read:
            written, given = (
                it if isinstance(it, Path) else it.name for it in (output, read[identity])
            )
            alias = "" if given == written else f" as {given}"
            raise NibbleError(
                f"The output would overwrite {written}, which this run reads{alias}. "
                "Name another file."
            )


def make_parent(path: Path) -> None:
    """Not the `new` of new/../file, or that path would come to name a file that nobody checked."""
    with suppress(FileExistsError):  # a file is in the way, as writing `path` will report
        Path(os.path.realpath(path.parent)).mkdir(parents=True, exist_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of `path` if the block succeeds.

    The file keeps its mode and owner, and a link to it stays a link.
    """
    if path.exists() and not path.is_file():  # renaming would destroy a device such as /dev/null
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    new_folders = [folder for folder in path.parents if not folder.exists()]
    try:
        make_parent(path)
        with work_folder(beside=path) as folder:
            draft = folder / "draft.partial"
            draft.touch()
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            _copy_permissions(path, draft)
            draft.replace(path)
    finally:
        with suppress(OSError):  # they go only if the file did not come to be
            for new_folder in new_folders:
                new_folder.rmdir()


@contextmanager
def work_folder(beside: Path | None = None) -> Iterator[Path]:
    """A temporary folder beside a file, or among the system's.

    Its owner holds a lock in it. So one that a killed process left is known, and goes as soon as
    another is made in the same place.
    """
    parent = beside.parent if beside else Path(tempfile.gettempdir())
    # Named before it is made, so that Ctrl-C cannot come between making it and minding it.
    folder = parent.absolute() / f"{_WORK_PREFIX}{os.urandom(8).hex()}{_WORK_SUFFIX}"
    try:
        try:
            _remove_abandoned(parent)
            folder.mkdir(mode=0o700)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(beside or parent)) from None
        with naming_full_disk(beside or parent), (folder / ".new").open("wb") as owner:
            with suppress(OSError):  # a folder without an owner never counts as abandoned
                if lock(owner):  # first, so that nobody finds it before it is held
                    Path(owner.name).rename(folder / _OWNER)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def lock(file: BinaryIO, if_held: Callable[[], object] = lambda: None) -> bool:
    """Hold the file until it is closed or this process dies. `if_held` comes before any wait.

    Returns False on a file system without locks, as some clusters have.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if_held()
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


@contextmanager
def naming_full_disk(name: Path | str) -> Iterator[None]:
    """The error of a write does not say which file, and so which disk, had no room."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and error.filename is None:
            error.filename = str(name)
        raise


def regular_status(file: Path | IO[Any]) -> os.stat_result | None:
    """None unless it is a regular file: for a terminal, a pipe or a stream in memory."""
    try:
        status = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _identity(file: File) -> tuple[int, int] | None:
    status = regular_status(file)  # writing to anything else destroys nothing
    return status and (status.st_dev, status.st_ino)


def _copy_permissions(earlier: Path, draft: Path) -> None:
    with suppress(FileNotFoundError):
        status = earlier.stat()
        with suppress(OSError):  # only root may give a file away, and only to a user it knows
            os.chown(draft, -1, status.st_gid)
            os.chown(draft, status.st_uid, -1)
        with suppress(OSError):  # FAT has no modes
            draft.chmod(stat.S_IMODE(status.st_mode))


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_WORK_PREFIX}*{_WORK_SUFFIX}"):
        with suppress(OSError), (folder / _OWNER).open("r+b") as owner:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def _line_at(content: bytes | bytearray, offset: int) -> int:
    return content.count(b"\n", 0, offset) + 1
