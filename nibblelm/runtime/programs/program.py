"""The one call through which the runtime sees every back end."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

# A float32 for each token of the vocabulary. It is no NumPy array, since importing NumPy takes
# longer than a small model's first token. `np.asarray` makes it one, without a copy.
Logits: TypeAlias = "memoryview[float]"


class Step(NamedTuple):
    """A flat list of tokens to run. Prefill, decode and batching differ only in what it holds."""

    tokens: list[int]
    positions: list[int]
    sequences: list[int]  # for each token, its index in `page_tables`
    page_tables: list[list[int]]  # for each sequence, the cache pages that hold it, in order
    logit_rows: list[int]  # indices in `tokens` whose logits are wanted; may be empty
    window_tables: Sequence[list[int]] = ()  # as `page_tables`, with -1 before the window
    # For each token, two slots of states, or -1: the one that its sequence starts this step from,
    # and the one for the state after the token.
    slots: Sequence[list[int]] = ()


class TailShape(NamedTuple):
    """What a model's windowed and recurrent layers keep, which is only of the recent past."""

    window: int = 0  # the widest, in positions
    page_bytes: int = 0
    state_bytes: int = 0

    def first_page(self, position: int, page_tokens: int) -> int:
        """Of the windowed layers' pages that the token at `position` sees."""
        return max(position + 1 - self.window, 0) // page_tokens if self.window else 0


class Pools(NamedTuple):
    pages: int
    window_pages: int = 0
    states: int = 0


class CacheLayout(Protocol):
    """What decides the memory of a program's cache."""

    kv_cache: str  # the type of the cached keys and values: fp16, int8 or fp32
    page_tokens: int  # positions in a cache page
    page_bytes: int  # in the layers that see every position
    tail: TailShape
    max_step_tokens: int
    fixed_cache: bool  # it has one page, sized at export


class Program(CacheLayout, Protocol):
    """A model's forward pass and its cache. One thread at a time may use it."""

    kernels: str  # what computes it, for reports
    threads: int  # which may be fewer than were asked for
    last_row_only: bool  # each row of logits but a step's last costs another pass

    def allocate_cache(self, pools: Pools) -> None:
        """Reserve the cache. A page takes memory only once it is written."""

    def copy_page(self, source: int, target: int) -> None: ...

    def copy_window_page(self, source: int, target: int) -> None: ...

    def time_operators(self, on: bool) -> dict[str, float]:
        """Start or stop timing, and return the seconds in each operator since the last call."""

    def step(self, step: Step) -> list[Logits]:
        """Write the tokens to the cache and return the logits of each of `logit_rows`.

        They lie in the program's own buffer: writable, and valid until the next step.
        """
