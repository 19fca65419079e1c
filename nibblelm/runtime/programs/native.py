"""What the programs share in calling native code: its buffers, and its failures."""

import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nibblelm.artifact.archive import damaged
from nibblelm.errors import NibbleError
from nibblelm.host import blaming


class PagedProgram:
    """The part of a `Program` whose KV cache is [pages, layers, bytes], owned by the runtime."""

    fixed_cache = False
    last_row_only = False

    def __init__(self, kv_cache: str, page_shape: tuple[int, int]) -> None:
        self.kv_cache = kv_cache
        self.page_bytes = math.prod(page_shape)
        self._page_shape = page_shape

    def allocate_cache(self, pages: int) -> None:
        self._cache = reserve((pages, *self._page_shape), np.uint8, huge_pages=True)

    def copy_page(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]


@contextmanager
def calling_kernels(path: Path) -> Iterator[None]:
    """Around a call of our extensions, whose exceptions say by their type what is at fault."""
    with (
        blaming(partial(damaged, path), RuntimeError),
        blaming(lambda cause: NibbleError(f"NIBBLELM_KERNELS: {cause}."), ValueError),
    ):
        yield


def reserve(shape: tuple[int, ...], dtype: DTypeLike, huge_pages: bool = False) -> NDArray[Any]:
    """An array straight from the system, so that it takes memory only where it is written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise NibbleError(
            f"The system refused to reserve {size / 1e9:,.1f} GB. Ask for a smaller context."
        ) from None
    if huge_pages and sys.platform == "linux":
        with suppress(OSError):  # a kernel may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
