"""The peak memory of a Python process that runs an artifact, estimated from its manifest."""

import math
from typing import NamedTuple

from nibblelm.artifact.manifest import LAYER_TABLE, Manifest
from nibblelm.artifact.reader import Artifact
from nibblelm.runtime.capacity import cache_bytes, choose_capacity, window_ring
from nibblelm.runtime.programs.layouts import layout_of
from nibblelm.runtime.programs.program import CacheLayout

# As measured on x86-64 Linux.
_PYTHON_BYTES = 33_000_000  # the interpreter, our modules and the kernels
_TORCH_BYTES = 200_000_000
_PARSED_TOKENIZER_GROWTH = 17
_STATES_IN_USE = 3  # the one that a step reads, the one that it writes, and a snapshot


class Footprint(NamedTuple):
    """In bytes, for one sequence that fills the context."""

    weights: int
    cache: int
    rest: int
    cache_growth: int  # if many sequences fill the default cache, as in a server or a batch

    @property
    def peak(self) -> int:
        return self.weights + self.cache + self.rest


def footprint(artifact: Artifact, context: int, kv_cache: str | None = None) -> Footprint:
    manifest = artifact.manifest
    layout = layout_of(manifest, kv_cache)
    # The estimate may be for another machine, so this one's memory is no limit.
    capacity = choose_capacity(manifest, layout, context, None, spare=math.inf)
    cache = _sequence_bytes(layout, context)
    return Footprint(
        weights=manifest.program.bytes - _unread_bytes(manifest),
        cache=cache,
        rest=_PYTHON_BYTES
        + (_TORCH_BYTES if manifest.backend == "aoti" else 0)
        + _tokenizer_bytes(artifact)
        + _step_bytes(manifest, min(context, layout.max_step_tokens)),
        cache_growth=0
        if layout.fixed_cache
        else cache_bytes(layout, capacity.cache_tokens) - cache,
    )


def _sequence_bytes(layout: CacheLayout, tokens: int) -> int:
    if layout.fixed_cache:
        return tokens * layout.page_bytes // layout.page_tokens
    pages, tail = math.ceil(tokens / layout.page_tokens), layout.tail
    windows = min(window_ring(layout), pages) * tail.page_bytes
    return pages * layout.page_bytes + windows + _STATES_IN_USE * tail.state_bytes


def _unread_bytes(manifest: Manifest) -> int:
    """A table that is only looked up in is paged in as it is used.

    The per-layer one comes a row at a time. An embedding that is not the head comes in huge pages,
    so a text brings in anything from a little to all of it.
    """
    sizes = {matrix.name: matrix.bytes for matrix in manifest.matrices}
    return sizes.get(LAYER_TABLE, 0) + (sizes["embedding"] // 2 if "head" in sizes else 0)


def _tokenizer_bytes(artifact: Artifact) -> int:
    if (compiled := artifact.compiled_tokenizer()) is not None:
        return len(compiled)
    return _PARSED_TOKENIZER_GROWTH * len(artifact.read("tokenizer"))


def _step_bytes(manifest: Manifest, tokens: int) -> int:
    """The floats that go into and come out of the widest linear of a layer."""
    linears = (it for it in manifest.matrices if it.name.startswith("layers."))
    return 4 * tokens * max((it.rows + it.columns for it in linears), default=0)
