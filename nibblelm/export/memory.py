"""Keeping an export's resident memory near what it really holds."""

import ctypes
from collections.abc import Iterator

from nibblelm.progress import Progress


def releasing_memory(progress: Progress) -> Progress:
    """`progress`, which also hands freed memory back to the system around each step.

    A layer's result lies between its freed temporaries, and glibc would keep those: as much again
    as the whole file. Other allocators have no such call, and need none.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: 0)

    def track(steps: int, description: str, /) -> Iterator[int]:
        trim(0)
        for step in progress(steps, description):
            yield step
            trim(0)

    return track
