"""The cache of a `fused` or `aoti` program: a buffer for each group of layers that are alike."""

import math
from collections.abc import Sequence

from nibblelm import _native
from nibblelm.artifact.manifest import GroupKind, Layer, PageShape, StateLayer, group_kind
from nibblelm.runtime.programs.native import bytes_at, reserve
from nibblelm.runtime.programs.program import Pools, Step, TailShape


class PagedProgram:
    """The part of a `Program` whose buffers are [pages, layers, bytes], owned by the runtime."""

    page_tokens: int
    fixed_cache = False
    last_row_only = False

    def __init__(self, kv_cache: str, groups: dict[Layer, int], shapes: list[PageShape]) -> None:
        self.kv_cache = kv_cache
        self._kinds, self._shapes = list(map(group_kind, groups)), shapes

        def size(kind: GroupKind) -> int:
            pairs = zip(self._kinds, shapes, strict=True)
            return sum(math.prod(shape) for own, shape in pairs if own == kind)

        windows = (it.window or 0 for it in groups if not isinstance(it, StateLayer))
        self.page_bytes = size("full")
        self.tail = TailShape(max(windows, default=0), size("windowed"), size("state"))

    def allocate_cache(self, pools: Pools) -> None:
        counts = {"full": pools.pages, "windowed": pools.window_pages, "state": pools.states}
        self._caches = [
            reserve((counts[kind], *shape), "B", huge_pages=True)
            for kind, shape in zip(self._kinds, self._shapes, strict=True)
        ]

    def copy_page(self, source: int, target: int) -> None:
        self._copy("full", source, target)

    def copy_window_page(self, source: int, target: int) -> None:
        self._copy("windowed", source, target)

    def slot_bytes(self, kind: GroupKind, slot: int) -> list[memoryview]:
        """One page or state, which has a part in each group of that kind."""
        pairs = zip(self._kinds, self._caches, strict=True)
        return [bytes_at(cache, slot) for own, cache in pairs if own == kind]

    def _copy(self, kind: GroupKind, source: int, target: int) -> None:
        for old, new in zip(
            self.slot_bytes(kind, source), self.slot_bytes(kind, target), strict=True
        ):
            new[:] = old

    def _tables(self, step: Step) -> list[Sequence[list[int]]]:
        tables = {"full": step.page_tables, "windowed": step.window_tables, "state": step.slots}
        return [tables[kind] for kind in self._kinds]


def page_shapes(groups: dict[Layer, int], kv_cache: str) -> list[PageShape]:
    def layer_bytes(layer: Layer) -> int:
        if isinstance(layer, StateLayer):
            return 4 * layer.floats
        return _native.cache_layer_bytes(layer.kv_heads, layer.head_dim, kv_cache == "int8")

    return [(count, layer_bytes(layer)) for layer, count in groups.items()]
