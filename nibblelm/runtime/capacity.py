"""How many tokens one sequence may have, and how many the cache holds for all of them."""

import math
from numbers import Real
from typing import NamedTuple

from nibblelm.errors import NibbleError, OptionError
from nibblelm.runtime.manifest import Manifest
from nibblelm.runtime.options import check_integer
from nibblelm.runtime.program import Program

# A short context should not keep sequences from running together, so the cache gets this many
# tokens at least, as long as they fit in this much memory.
_ROOMY_TOKENS, _ROOMY_BYTES = 8192, 256_000_000


class Capacity(NamedTuple):
    context: int
    cache_tokens: int


def choose_capacity(
    manifest: Manifest, program: Program, context: int | None, cache_size: float | None
) -> Capacity:
    if context is not None:
        check_integer("context", context, least=1)
    if cache_size is not None and not (isinstance(cache_size, Real) and 0 < cache_size < math.inf):
        raise OptionError(f"cache_size must be a number of megabytes above 0, not {cache_size!r}.")
    if program.fixed_cache:
        return _fixed_capacity(program, int(context or manifest.default_context), cache_size)
    if context is not None and context > manifest.max_context:
        raise NibbleError(
            f"A context of {context:,} tokens is more than this model's {manifest.max_context:,}."
        )

    def tokens_in(size: float) -> int:
        return int(size // program.page_bytes) * program.page_tokens

    if cache_size is None:
        context = int(context or manifest.default_context)
        return Capacity(context, max(context, min(_ROOMY_TOKENS, tokens_in(_ROOMY_BYTES))))

    cache_tokens = tokens_in(cache_size * 1e6)
    context = int(context or min(manifest.default_context, cache_tokens or program.page_tokens))
    if context > cache_tokens:
        needed = math.ceil(context / program.page_tokens) * program.page_bytes
        raise NibbleError(
            f"A context of {context:,} tokens needs a cache of {math.ceil(needed / 1e6):,} MB, "
            f"not {cache_size:g}. Raise the cache size, or lower the context."
        )
    return Capacity(context, cache_tokens)


def _fixed_capacity(program: Program, context: int, cache_size: float | None) -> Capacity:
    if context > program.page_tokens:
        raise NibbleError(
            f"A context of {context:,} tokens is more than the {program.page_tokens:,} that this "
            "file was exported with. Export it with a higher --max-seq-length, or --backend fused."
        )
    if cache_size is not None and cache_size * 1e6 < program.page_bytes:
        raise NibbleError(
            f"This file's cache was sized at export: {math.ceil(program.page_bytes / 1e6):,} MB, "
            f"not {cache_size:g}. Export it with a lower --max-seq-length, or --backend fused."
        )
    return Capacity(context, program.page_tokens)
