"""Which tokens run in the next step: continuous batching, chunked prefill and prefix reuse."""

from bisect import insort
from collections import Counter
from typing import Generic, NamedTuple

from nibblelm.runtime.engine.fairness import seniority, share_step
from nibblelm.runtime.engine.prefix_cache import BLOCK_TOKENS, Page, PageCache, common_length
from nibblelm.runtime.engine.saved_prefixes import SavedPrefixes
from nibblelm.runtime.engine.sequence import S
from nibblelm.runtime.engine.slots import Tail
from nibblelm.runtime.engine.tails import (
    Progress,
    Tails,
    is_worth_waiting,
    mark_branch,
    shared_length,
)
from nibblelm.runtime.programs.program import Pools, Program, Step

# For fewer shared tokens than this, a sequence would rather compute them than wait a step.
_WORTH_WAITING = 4


class Chunk(NamedTuple, Generic[S]):
    """One sequence's share of a step."""

    sequence: S
    end: int  # the position after its last token
    rows: slice  # its part of the step's logits


class Scheduler(Generic[S]):
    """Shares steps and pages between requests, and then between each request's sequences.

    Sequences with the same `cache_scope` are one request, as are all that have none. In order of
    seniority, every request's first sequence comes before any request's second. When pages run
    out, the most junior gives up its own. The most senior can therefore always go on, provided
    that any one sequence fits in the pool. A request goes to the back of the queue whenever one of
    its sequences ends, so each comes to the front in its turn.

    `add` may be called from any thread, and the rest from one at a time.
    """

    def __init__(self, program: Program, pools: Pools, saved: SavedPrefixes | None = None) -> None:
        self._program, self._pools, self._saved = program, pools, saved
        self._page_tokens = program.page_tokens
        self._queue: list[S] = []
        self._rank: dict[S, tuple[int, int]] = {}  # the seniority of each, as of the last plan
        self._steps = 0
        self.reset()

    def add(self, sequence: S) -> None:
        self._queue.append(sequence)

    @property
    def running(self) -> list[S]:
        return self._running.copy()

    def reset(self) -> None:
        """Forget all that is cached, even after a half-done update. Sequences start over."""
        self._cache = PageCache(self._pools.pages, self._page_tokens)
        self._tails = Tails(self._program, self._pools) if any(self._program.tail) else None
        self._running: list[S] = []  # those that hold pages, the most senior first
        for sequence in self._queue:
            sequence.start_over()

    def plan(self) -> tuple[Step, list[Chunk[S]]]:
        """The next step. Nothing counts as cached until `commit`, so a plan may be dropped."""
        self._drop_finished()
        self._admit_waiting()
        step = Step([], [], [], [], [])
        chunks: list[Chunk[S]] = []
        shares = self._share_step()
        for sequence in filter(shares.__getitem__, self._running):
            start, count = sequence.computed, shares[sequence]
            end = start + count
            first_row, offset = len(step.logit_rows), len(step.tokens) - start
            step.logit_rows.extend(range(offset + max(start, sequence.first_wanted), offset + end))
            step.tokens.extend((sequence.tokens[start:end] + sequence.draft)[:count])
            step.positions.extend(range(start, end))
            step.sequences.extend([len(chunks)] * count)
            step.page_tables.append(sequence.page_table)
            chunks.append(Chunk(sequence, end, slice(first_row, len(step.logit_rows))))
        if self._tails:
            tables, slots = self._tails.prepare({sequence: end for sequence, end, _ in chunks})
            step = step._replace(window_tables=tables, slots=slots)
        return step, chunks

    def commit(self, chunks: list[Chunk[S]]) -> None:
        """Record that the planned step has run."""
        self._steps += 1
        for sequence, end, _ in chunks:
            end, sequence.draft = sequence.kept_until(end), []
            if self._tails and not self._tails.can_keep(sequence, end):
                continue  # it had a draft, but sampled nothing
            if self._saved:  # while the pages that are leaving its window are still there
                states = self._tails.planned_states(sequence) if self._tails else {}
                self._saved.save(sequence, end, states)
            if self._tails:
                self._tails.commit(sequence, end)
            filled = range(sequence.computed // self._page_tokens, end // self._page_tokens)
            sequence.computed, sequence.last_step = end, self._steps
            for number in filled:
                self._publish(sequence, number)
        if self._tails:
            self._tails.drop_plan()
        self._drop_finished()

    def _share_step(self) -> Counter[S]:
        """Shares that have their pages. If a sequence has to give way, the rest share anew."""
        while not self._tails_fit(self._running):
            self._release(self._running[-1])
        while True:
            running = self.running
            shares = share_step(running, self._program.max_step_tokens)
            for sequence in running:
                if sequence.pages:
                    self._grow(sequence, sequence.computed + shares[sequence])
            if self._running == running:
                return shares

    def _drop_finished(self) -> None:
        if not (finished := {sequence for sequence in self._queue if sequence.finished}):
            return
        for sequence in reversed(self.running):
            if sequence in finished:
                self._release(sequence)
        served, known = {sequence.cache_scope for sequence in finished}, self._queue.copy()
        rest = [sequence for sequence in known if sequence not in finished]
        # One assignment, which keeps whatever another thread has added meanwhile.
        self._queue[: len(known)] = sorted(rest, key=lambda it: it.cache_scope in served)

    def _admit_waiting(self) -> None:
        """A sequence that has to wait holds up the rest of its request, and no other."""
        self._rank = rank = seniority(self._queue.copy())
        self._running.sort(key=rank.__getitem__)
        held_up = set()
        for sequence in sorted(rank, key=rank.__getitem__):
            scope = sequence.cache_scope
            if not sequence.pages and scope not in held_up and not self._admit(sequence):
                held_up.add(scope)

    def _admit(self, sequence: S) -> bool:
        """Start a sequence from its longest cached prefix, unless it has to wait."""
        if (found := self._cached_prefix(sequence)) is None:
            return False
        pages, source, cached = found
        tail, length = Tail(), cached
        if self._tails:
            tail, length = self._tails.find(sequence, cached)
            if any(is_worth_waiting(sequence, length, peer) for peer in self._running):
                return False
        shared = pages[: length // self._page_tokens]
        source = pages[len(shared)].index if len(shared) < len(pages) else source
        displaced = self._displaced_by(sequence, shared, (sequence, tail, length))
        if displaced is None:
            return False
        for page in shared:
            self._cache.hold(page)
        if self._tails:
            self._tails.resume(sequence, tail, length)
            if cached - length >= BLOCK_TOKENS:
                mark_branch(sequence, cached)
        for junior in displaced:
            self._release(junior)
        sequence.pages, sequence.page_table = shared, [page.index for page in shared]
        insort(self._running, sequence, key=self._rank.__getitem__)
        self._grow(sequence, length + 1)
        # The source may have just been evicted, but nothing has overwritten it yet.
        target = sequence.page_table[-1]
        if source is not None and length % self._page_tokens and source != target:
            self._program.copy_page(source, target)
        sequence.computed = length
        if self._saved and not self._load(sequence, self._saved):
            sequence.computed = 0  # so that nothing of a damaged file is offered to others
            self._release(sequence)
            return self._admit(sequence)
        sequence.reused = min(sequence.reused, sequence.computed)
        return True

    def _load(self, sequence: S, saved: SavedPrefixes) -> bool:
        """Skip the tokens that files can stand in for. False if one of those fails."""
        length = saved.reach(sequence, most_pages=len(sequence.pages) + self._cache.available)
        others = [it for it in self._running if it is not sequence]
        if not length or not self._tails_fit(others, (sequence, Tail(), length)):
            return True
        self._grow(sequence, length)
        if self._tails:
            self._tails.renew(sequence, length)
        if not saved.load(sequence, length):
            return False
        filled = range(sequence.computed // self._page_tokens, length // self._page_tokens)
        sequence.computed = length
        for number in filled:
            self._publish(sequence, number)
        if self._tails:
            self._tails.remember(sequence)
        return True

    def _cached_prefix(self, sequence: S) -> tuple[list[Page], int | None, int] | None:
        """Its whole pages, the index of the page with the rest, and its length. None to wait."""
        prefix = sequence.tokens[: sequence.first_wanted]
        pages, length = self._cache.match(prefix, sequence.cache_scope)
        whole = pages[: length // self._page_tokens]
        peer, common = self._closest_peer(sequence, len(whole) * self._page_tokens)
        if peer is not None and common > length:
            if peer.computed >= common:  # in a page that it is still filling
                return whole, peer.page_table[len(whole)], common
            if common - length >= _WORTH_WAITING or common % self._page_tokens == 0:
                if self._tails:
                    mark_branch(peer, shared_length(sequence, peer))
                return None
        return whole, pages[-1].index if pages else None, length

    def _displaced_by(self, sequence: S, shared: list[Page], start: Progress) -> list[S] | None:
        """Who must give way for there to be room for a prompt. None if it has to wait instead."""
        place, request = self._rank[sequence]
        if place == request == 0:
            return []  # it takes pages from its juniors as it comes to need them
        needed = self._pages_to_come(sequence) - sum(page.users > 0 for page in shared)

        def claim(other: S) -> int:
            """A request's first sequence may borrow what longer prompts will need only later."""
            return self._pages_to_come(other) if place else min(self._pages_to_come(other), needed)

        lacking = needed + sum(map(claim, self._running)) - self._cache.available
        staying, kept = self.running, set(shared)
        while lacking > 0 or not self._tails_fit(staying, start):
            if not staying or self._rank[staying[-1]][0] <= place:
                return None
            junior = staying.pop()
            lacking -= claim(junior) + sum(it.users == 1 and it not in kept for it in junior.pages)
        return self._running[len(staying) :][::-1]

    def _tails_fit(self, running: list[S], *newcomers: Progress) -> bool:
        return self._tails is None or self._tails.fit(running, *newcomers)

    def _pages_to_come(self, sequence: S) -> int:
        return max(-(-len(sequence.tokens) // self._page_tokens) - len(sequence.pages), 0)

    def _closest_peer(self, sequence: S, start: int) -> tuple[S | None, int]:
        """The running sequence that agrees furthest into the page at `start`, and how far."""
        end = min(start + self._page_tokens, sequence.first_wanted)
        prefix, page = sequence.tokens[:start], sequence.tokens[start:end]
        scope, closest, most = sequence.cache_scope, None, 0
        for peer in self._running:
            common, other = common_length(peer.tokens[start:end], page), peer.cache_scope
            shares_pages = scope is not None and other is not None and scope.salt == other.salt
            may_reuse = other is scope or (shares_pages and common == self._page_tokens)
            if may_reuse and common > most and peer.tokens[:start] == prefix:
                closest, most = peer, common
        return closest, start + most

    def _grow(self, sequence: S, length: int) -> None:
        """Find pages for `length` tokens, unless the sequence has to give way itself."""
        while len(sequence.pages) * self._page_tokens < length:
            if self._cache.available:
                sequence.pages.append(self._cache.allocate())
                sequence.page_table.append(sequence.pages[-1].index)
                continue
            junior = self._running[-1]
            self._release(junior)
            if junior is sequence:
                return

    def _publish(self, sequence: S, number: int) -> None:
        start = number * self._page_tokens
        tokens = tuple(sequence.tokens[start : min(start + self._page_tokens, sequence.computed)])
        parent = sequence.pages[number - 1] if number else None
        page = self._cache.publish(sequence.pages[number], parent, tokens, sequence.cache_scope)
        sequence.pages[number], sequence.page_table[number] = page, page.index

    def _release(self, sequence: S) -> None:
        if sequence.computed % self._page_tokens:
            self._publish(sequence, sequence.computed // self._page_tokens)
        self._cache.release(sequence.pages)
        if self._tails:
            self._tails.release(sequence)
        sequence.start_over()
        self._running.remove(sequence)
