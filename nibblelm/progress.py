"""How long work reports its progress, so that only the command line prints."""

from collections.abc import Iterable
from typing import Protocol


class Progress(Protocol):
    def __call__(self, steps: int, description: str, /) -> Iterable[int]:
        """Yield 0 to `steps` - 1. A step counts as done when the next is asked for."""


def silent(steps: int, description: str, /) -> Iterable[int]:
    return range(steps)
