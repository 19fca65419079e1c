"""Which tokens run in the next step: continuous batching, chunked prefill and prefix reuse."""

from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from nibblelm.runtime.cache import Page, PageCache, common_length
from nibblelm.runtime.program import Step

# For fewer shared tokens than this, a sequence would rather compute them than wait a step.
_WORTH_WAITING = 4


class Sequence:
    """Token ids on their way through the model. Append to `tokens` to have more of them run."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.cache_scope: Hashable = None
        self.draft: list[int] = []  # guesses at the next tokens, to run after them in one step
        self.finished = False  # any thread may set this; the next plan frees the pages
        self.reused = len(tokens)  # how many of the tokens given here never had to run
        self.computed = 0  # how many tokens are in the cache
        self.pages: list[Page] = []
        self.page_table: list[int] = []  # the indices of `pages`

    @property
    def first_wanted(self) -> int:
        """Logits are wanted from this position on, so the cache cannot stand in for it."""
        return len(self.tokens) - 1

    def kept_until(self, end: int) -> int:
        """Of a step that ran up to `end`. Only guesses that the newest token follows were right."""
        return min(end, len(self.tokens) - 1) if self.draft else end

    def start_over(self) -> None:
        self.computed, self.pages, self.page_table, self.draft = 0, [], [], []


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    """One sequence's share of a step."""

    sequence: S
    end: int  # the position after its last token
    rows: slice  # its part of the step's logits


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the youngest sequence gives up its own.

    The oldest can therefore always go on, provided that any one sequence fits in the pool.
    `add` may be called from any thread, and the rest from one at a time.
    """

    def __init__(
        self, pages: int, page_tokens: int, step_tokens: int, copy_page: Callable[[int, int], None]
    ) -> None:
        self._pages = pages
        self._page_tokens = page_tokens
        self._step_tokens = step_tokens
        self._copy_page = copy_page
        self._queue: list[S] = []  # oldest first
        self.reset()

    def add(self, sequence: S) -> None:
        self._queue.append(sequence)

    @property
    def running(self) -> list[S]:
        return self._queue[: self._running]

    def reset(self) -> None:
        """Forget all that is cached, whatever state the books are in. Sequences start over."""
        self._cache = PageCache(self._pages, self._page_tokens)
        self._running = 0  # so many sequences, at the front of the queue, hold pages
        for sequence in self._queue:
            sequence.start_over()

    def plan(self) -> tuple[Step, list[Chunk[S]]]:
        """The next step. Nothing counts as cached until `commit`, so a plan may be dropped."""
        self._drop_finished()
        step = Step([], [], [], [], [])
        chunks: list[Chunk[S]] = []
        while (room := self._step_tokens - len(step.tokens)) and len(chunks) < len(self._queue):
            sequence = self._queue[len(chunks)]
            if len(chunks) == self._running:
                if sequence.finished:
                    del self._queue[len(chunks)]
                    continue
                if not self._admit(sequence):
                    break
            start = sequence.computed
            tokens = (sequence.tokens[start : start + room] + sequence.draft)[:room]
            end = start + len(tokens)
            if not self._grow(sequence, end):
                break
            first_row, offset = len(step.logit_rows), len(step.tokens) - start
            step.logit_rows.extend(range(offset + max(start, sequence.first_wanted), offset + end))
            step.tokens.extend(tokens)
            step.positions.extend(range(start, end))
            step.sequences.extend([len(chunks)] * (end - start))
            step.page_tables.append(sequence.page_table)
            chunks.append(Chunk(sequence, end, slice(first_row, len(step.logit_rows))))
        return step, chunks

    def commit(self, chunks: list[Chunk[S]]) -> None:
        """Record that the planned step has run."""
        for sequence, end, _ in chunks:
            end, sequence.draft = sequence.kept_until(end), []
            filled = range(sequence.computed // self._page_tokens, end // self._page_tokens)
            sequence.computed = end
            for number in filled:
                self._publish(sequence, number)
        self._drop_finished()

    def _drop_finished(self) -> None:
        for at in reversed(range(self._running)):
            if self._queue[at].finished:
                self._release(self._queue.pop(at))

    def _admit(self, sequence: S) -> bool:
        """Start a sequence from its longest cached prefix, unless it has to wait."""
        pages, length = self._cache.match(sequence.tokens[: sequence.first_wanted])
        shared = pages[: length // self._page_tokens]
        needed = -(-len(sequence.tokens) // self._page_tokens)
        if needed - sum(page.users > 0 for page in shared) > self._cache.available:
            return False
        source = pages[-1].index if pages else None
        peer, common = self._closest_peer(sequence, len(shared) * self._page_tokens)
        if peer is not None and common > length:
            if peer.computed >= common:  # in a page that it is still filling
                source, length = peer.page_table[len(shared)], common
            elif common - length >= _WORTH_WAITING or common % self._page_tokens == 0:
                return False
        for page in shared:
            self._cache.hold(page)
        sequence.pages = shared + [self._cache.allocate() for _ in range(needed - len(shared))]
        sequence.page_table = [page.index for page in sequence.pages]
        if source is not None and length % self._page_tokens:
            # The source may have just been evicted, but nothing has overwritten it yet.
            target = sequence.page_table[len(shared)]
            if source != target:
                self._copy_page(source, target)
        sequence.computed = length
        sequence.reused = min(sequence.reused, length)
        self._running += 1
        return True

    def _closest_peer(self, sequence: S, start: int) -> tuple[S | None, int]:
        """The running sequence that agrees furthest into the page at `start`, and how far."""
        end = min(start + self._page_tokens, sequence.first_wanted)
        prefix, page = sequence.tokens[:start], sequence.tokens[start:end]
        closest, most = None, 0
        for peer in self.running:
            common = common_length(peer.tokens[start:end], page)
            if common > most and peer.tokens[:start] == prefix:
                closest, most = peer, common
        return closest, start + most

    def _grow(self, sequence: S, length: int) -> bool:
        """Find pages for `length` tokens. False if the sequence had to give way itself."""
        while len(sequence.pages) * self._page_tokens < length:
            if self._cache.available:
                sequence.pages.append(self._cache.allocate())
                sequence.page_table.append(sequence.pages[-1].index)
                continue
            youngest = self._queue[self._running - 1]
            self._release(youngest)
            if youngest is sequence:
                return False
        return True

    def _publish(self, sequence: S, number: int) -> None:
        start = number * self._page_tokens
        tokens = tuple(sequence.tokens[start : min(start + self._page_tokens, sequence.computed)])
        parent = sequence.pages[number - 1] if number else None
        page = self._cache.publish(sequence.pages[number], parent, tokens)
        sequence.pages[number], sequence.page_table[number] = page, page.index

    def _release(self, sequence: S) -> None:
        if sequence.computed % self._page_tokens:
            self._publish(sequence, sequence.computed // self._page_tokens)
        self._cache.release(sequence.pages)
        sequence.start_over()
        self._running -= 1
