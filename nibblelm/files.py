"""Writing a file so that a reader sees the old one or the new one, never a part."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty draft beside `path`, which takes that name if the block succeeds."""
    if path.exists() and not path.is_file():  # renaming would destroy a device such as /dev/null
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
