"""The books of the paged cache: which page holds which token ids. The program has the memory."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

_tokens_of = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    """A node in a tree of prefixes. While it is being written it is private, and has no parent."""

    index: int
    users: int = 1
    tokens: tuple[int, ...] = ()
    parent: Page | None = None
    children: list[Page] = field(default_factory=list)  # sorted by their tokens

    def closest_child(self, tokens: tuple[int, ...]) -> tuple[Page, int]:
        """The child that starts with the most of `tokens`, and that count; else self and 0."""
        at = bisect_left(self.children, tokens, key=_tokens_of)
        best, most = self, 0
        # In sorted order, the longest common prefix is with a neighbour.
        for child in self.children[max(at - 1, 0) : at + 1]:
            if (shared := common_length(child.tokens, tokens)) > most:
                best, most = child, shared
        return best, most


class PageCache:
    """A fixed pool of pages. One that nobody uses keeps its tokens until its room is needed."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._root = Page(index=-1)
        # A stack, so that memory which is already resident is used first.
        self._free = list(reversed(range(pages)))
        # Least recently used first. A child always precedes its parent, so eviction takes leaves.
        self._idle: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def match(self, tokens: list[int]) -> tuple[list[Page], int]:
        """The pages that hold the longest cached prefix, and its length, which may end mid-page."""
        pages, length, page = [], 0, self._root
        while True:
            page, shared = page.closest_child(tuple(tokens[length : length + self._page_tokens]))
            if shared:
                pages.append(page)
                length += shared
            if shared < self._page_tokens:
                return pages, length

    def hold(self, page: Page) -> None:
        page.users += 1
        self._idle.pop(page, None)

    def allocate(self) -> Page:
        """A private page. One must be `available`."""
        if not self._free:
            self._forget(next(iter(self._idle)))
        return Page(self._free.pop())

    def publish(self, page: Page, parent: Page | None, tokens: tuple[int, ...]) -> Page:
        """Offer a private page, which holds `tokens` and follows `parent`, for others to reuse.

        Returns the page to use from now on: another, if the tree has these tokens already.
        """
        parent = parent or self._root
        sibling, shared = parent.closest_child(tokens)
        if shared == len(tokens):
            self._free.append(page.index)
            self.hold(sibling)
            return sibling
        if sibling in self._idle and shared == len(sibling.tokens):
            self._forget(sibling)  # a partial page that this one extends
        page.tokens, page.parent = tokens, parent
        insort(parent.children, page, key=_tokens_of)
        return page

    def release(self, pages: list[Page]) -> None:
        """Let go of all the pages of one sequence."""
        for page in reversed(pages):
            page.users -= 1
            if page.parent is None:
                self._free.append(page.index)
            elif not page.users:
                self._idle[page] = None

    def _forget(self, page: Page) -> None:
        assert page.parent is not None and not page.children
        siblings = page.parent.children
        del siblings[bisect_left(siblings, page.tokens, key=_tokens_of)]
        del self._idle[page]
        self._free.append(page.index)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
