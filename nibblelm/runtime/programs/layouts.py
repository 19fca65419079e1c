"""The cache that an artifact's program will have, known without loading any of its code."""

from nibblelm import _native
from nibblelm.artifact.manifest import Manifest, cache_groups_of
from nibblelm.errors import NibbleError
from nibblelm.runtime.programs.paged import PagedProgram, page_shapes
from nibblelm.runtime.programs.program import CacheLayout, TailShape

# An xnnpack file takes a whole context at once, but XNNPACK would keep the working memory for it.
_XNNPACK_STEP_TOKENS = 256


class PagedLayout(PagedProgram):
    page_tokens = _native.PAGE_TOKENS

    def __init__(self, manifest: Manifest, kv_cache: str | None) -> None:
        groups, chosen = cache_groups_of(manifest), kv_cache or manifest.default_kv_cache
        super().__init__(chosen, groups, page_shapes(groups, chosen))
        self.max_step_tokens = manifest.program.max_step_tokens


class FixedLayout:
    """One page as long as the context: sequences take turns, and resume in place."""

    kv_cache = "fp32"
    fixed_cache = True
    tail = TailShape()  # its windowed layers keep every position

    def __init__(self, manifest: Manifest, kv_cache: str | None) -> None:
        if kv_cache is not None:
            raise NibbleError(
                "The cache of an xnnpack file is fp32, and part of its program. "
                f"For an {kv_cache} cache, export with --backend fused."
            )
        self.page_tokens = manifest.max_context
        floats = sum(2 * layer.kv_heads * layer.head_dim for layer in manifest.cache)
        self.page_bytes = 4 * floats * self.page_tokens
        self.max_step_tokens = min(manifest.program.max_step_tokens, _XNNPACK_STEP_TOKENS)


def layout_of(manifest: Manifest, kv_cache: str | None) -> CacheLayout:
    return (FixedLayout if manifest.backend == "xnnpack" else PagedLayout)(manifest, kv_cache)
