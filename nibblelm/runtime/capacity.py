"""How many tokens one sequence may have, and how many the cache holds for all of them."""

import math
from bisect import bisect_right
from numbers import Real
from typing import NamedTuple

from nibblelm.artifact.manifest import Manifest, resident_bytes
from nibblelm.errors import NibbleError, OptionError
from nibblelm.options import check_integer
from nibblelm.runtime.machine import memory_limit
from nibblelm.runtime.programs.program import CacheLayout, Pools

# A short context should not keep sequences from running together, so the cache gets this many
# tokens at least, as long as they fit in this much memory.
_ROOMY_TOKENS, _ROOMY_BYTES = 8192, 256_000_000
_PROCESS_BYTES = 100_000_000  # Python, the tokenizer and a step's buffers
# One long sequence needs few pages of the windowed layers, and many short ones need as many as of
# the others. The pool of them has this share of the positions.
_WINDOW_SHARE = 8
# A running sequence has two states. A few more serve draft tokens and snapshots.
_FEWEST_STATES, _TOKENS_PER_STATE = 6, 512


class Capacity(NamedTuple):
    context: int
    cache_tokens: int


def window_ring(program: CacheLayout) -> int:
    """The most pages of the windowed layers that one sequence uses in a step."""
    positions = program.tail.window - 1 + program.max_step_tokens
    return math.ceil(positions / program.page_tokens) + 1 if program.tail.window else 0


def pools_for(program: CacheLayout, tokens: int) -> Pools:
    pages, states = -(-tokens // program.page_tokens), 0
    if size := program.tail.state_bytes:  # small states may take as much memory as the pages do
        affordable = max(tokens // _TOKENS_PER_STATE, pages * program.page_bytes // size)
        states = _FEWEST_STATES + min(affordable, pages)
    ring = window_ring(program)
    window_pages = min(max(2 * ring, pages // _WINDOW_SHARE), pages) if ring else 0
    return Pools(pages, window_pages, states)


def cache_bytes(program: CacheLayout, tokens: int) -> int:
    """With all of a cache for so many tokens in use."""
    (pages, window_pages, states), tail = pools_for(program, tokens), program.tail
    return pages * program.page_bytes + window_pages * tail.page_bytes + states * tail.state_bytes


def spare_memory(weight_bytes: int) -> int:
    """The bytes left beside a model. Weights that leave little are paged in as they are read."""
    memory = memory_limit()
    return max(memory - weight_bytes - _PROCESS_BYTES, memory // 4)


def require_memory(size: float, spare: float, what: str, remedy: str) -> None:
    """The system would grant the memory, and kill the process once it was used."""
    if size > spare:
        raise NibbleError(
            f"{what} would take {_megabytes(size)}, and this machine or container has only "
            f"{int(spare / 1e6):,} MB for that. {remedy}"
        )


def choose_capacity(
    manifest: Manifest,
    program: CacheLayout,
    context: int | None,
    cache_size: float | None,
    spare: float | None = None,
) -> Capacity:
    """What was asked for must fit in `spare` bytes, and the defaults shrink until they do."""
    if context is not None:
        check_integer("context", context, least=1)
        _check_context(manifest, program, context := int(context))
    if cache_size is not None and not (isinstance(cache_size, Real) and 0 < cache_size < math.inf):
        raise OptionError(f"cache_size must be a number of megabytes above 0, not {cache_size!r}.")
    spare = spare_memory(resident_bytes(manifest)) if spare is None else spare

    def size_of(tokens: int) -> float:
        if program.fixed_cache:  # its one page takes memory only as it fills
            return tokens * program.page_bytes / program.page_tokens
        return cache_bytes(program, tokens)

    def tokens_in(size: float) -> int:
        return bisect_right(range(1, 2**31), size, key=size_of)

    if program.tail.state_bytes:  # they take their memory however short the context is
        what = "The smallest cache of this model"
        require_memory(size_of(1), spare, what, "Use a smaller model.")
        if cache_size is not None and cache_size < size_of(1) / 1e6:
            raise NibbleError(f"{what} takes {_megabytes(size_of(1))}. Raise the cache size.")
    if context is not None:
        fitting = f"Lower the context to {tokens_in(spare):,} or less."
        require_memory(size_of(context), spare, f"A context of {context:,} tokens", fitting)
    default = max(min(manifest.default_context, tokens_in(spare)), 1)
    if program.fixed_cache:
        return _fixed_capacity(program, context or default, cache_size)

    if cache_size is None:
        context, roomy = context or default, tokens_in(min(_ROOMY_BYTES, spare))
        most = _ROOMY_TOKENS * (_WINDOW_SHARE if program.tail.window else 1)
        return Capacity(context, max(context, min(most, roomy)))

    size = min(cache_size, 1e15) * 1e6  # a float cannot hold every integer
    require_memory(size, spare, "The cache", "Lower the cache size.")
    cache_tokens = tokens_in(size)
    context = context or min(default, cache_tokens or program.page_tokens)
    if context > cache_tokens:
        raise NibbleError(
            f"A context of {context:,} tokens needs a cache of {_megabytes(size_of(context))}, "
            f"not {cache_size:g}. Raise the cache size, or lower the context."
        )
    return Capacity(context, cache_tokens)


def _check_context(manifest: Manifest, program: CacheLayout, context: int) -> None:
    if program.fixed_cache and context > program.page_tokens:
        raise NibbleError(
            f"A context of {context:,} tokens is more than the {program.page_tokens:,} that this "
            "file was exported with. Export it with a higher --max-seq-length, or --backend fused."
        )
    if context > manifest.max_context:
        raise NibbleError(
            f"A context of {context:,} tokens is more than this model's {manifest.max_context:,}."
        )


def _fixed_capacity(program: CacheLayout, context: int, cache_size: float | None) -> Capacity:
    if cache_size is not None and cache_size < program.page_bytes / 1e6:
        raise NibbleError(
            f"This file's cache was sized at export: {_megabytes(program.page_bytes)}, "
            f"not {cache_size:g}. Export it with a lower --max-seq-length, or --backend fused."
        )
    return Capacity(min(context, program.page_tokens), program.page_tokens)


def _megabytes(size: float) -> str:
    return f"{math.ceil(size / 1e6):,} MB"
