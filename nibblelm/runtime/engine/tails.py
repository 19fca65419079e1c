"""The part of scheduling that windowed and recurrent layers add.

They keep only a sequence's tail, so its past cannot be found again in a tree of pages. Instead a
snapshot of the tail is taken at each of a sequence's marks, and where it ends. A step never writes
to the state that it reads, so a plan may still be dropped, or run twice.
"""

from array import array
from collections.abc import Collection
from functools import partial

from nibblelm.runtime.capacity import window_ring
from nibblelm.runtime.engine.prefix_cache import BLOCK_TOKENS, common_length
from nibblelm.runtime.engine.sequence import MAX_DRAFT_TOKENS, Sequence
from nibblelm.runtime.engine.slots import NONE, SlotPool, Tail
from nibblelm.runtime.engine.snapshots import Snapshot, Snapshots
from nibblelm.runtime.programs.program import Pools, Program

_FEWEST_SNAPSHOTS, _MOST_SNAPSHOTS = 4, 64

Progress = tuple[Sequence, Tail, int]  # with the tail after so many of its tokens


class Tails:
    def __init__(self, program: Program, pools: Pools) -> None:
        self._window, self._page_tokens = program.tail.window, program.page_tokens
        self._ring, self._copy_page = window_ring(program), program.copy_window_page
        self._first_page = partial(program.tail.first_page, page_tokens=program.page_tokens)
        self._pools = pools
        self._pages, self._states = SlotPool(pools.window_pages), SlotPool(pools.states)
        limit = pools.states - 2 if pools.states else pools.window_pages // 2
        limit = min(max(limit, _FEWEST_SNAPSHOTS), _MOST_SNAPSHOTS)
        # As a method it would make a cycle, and keep a closed model's program in memory.
        self._release = partial(_release, self._pages, self._states)
        self._snapshots = Snapshots(limit, self._release)
        # Each has two states. Some are left for draft tokens, and for snapshots that they share.
        self._most_running = (pools.states - max(pools.states // 4, MAX_DRAFT_TOKENS)) // 2
        self._planned: dict[Sequence, dict[int, int]] = {}  # the slot for the state at a position

    def fit(self, running: Collection[Sequence], *newcomers: Progress) -> bool:
        """Whether they can all take part in a step, if every snapshot gives way."""
        count = len(running) + len(newcomers)
        if count <= 1 or not self._window:
            return count <= max(self._most_running, 1)
        if self._pools.states and count > self._most_running:
            return False
        own, lasting = 0, set[int]()
        for sequence, tail, computed in (
            *((it, it.tail, it.computed) for it in running),
            *newcomers,
        ):
            length = len(sequence.tokens)  # a draft stays within the last page
            # Whole pages that it still sees at its end. It may share them with others.
            kept = tail.pages[self._first_page(length - 1) : computed // self._page_tokens]
            lasting.update(kept)
            own += min(self._pages_for(length) - self._first_page(computed), self._ring) - len(kept)
        return own + len(lasting) <= self._pools.window_pages

    def find(self, sequence: Sequence, length: int) -> tuple[Tail, int]:
        """The furthest point to resume from, within the `length` tokens whose pages are cached."""
        return self._snapshots.find(sequence.tokens[:length], sequence.salt)

    def resume(self, sequence: Sequence, tail: Tail, length: int) -> None:
        sequence.tail = self._held(tail.pages, tail.state, length)
        sequence.tail.shares_last_page = bool(self._window and length % self._page_tokens)

    def renew(self, sequence: Sequence, length: int) -> None:
        """Give it a blank tail for `length` tokens, which fill whole pages, to be loaded into."""
        self.drop_plan()
        self._release(sequence.tail)
        sequence.tail = tail = Tail([NONE] * self._first_page(length))
        if self._window:
            self._grow(tail, length)
        if self._pools.states:
            tail.state = self._take(self._states)

    def remember(self, sequence: Sequence) -> None:
        self._snapshot(sequence, sequence.tail.state, sequence.computed, is_mark=True)

    def planned_states(self, sequence: Sequence) -> dict[int, int]:
        """The slots in which the planned step leaves its state, by the number of tokens."""
        return self._planned.get(sequence, {})

    def prepare(self, ends: dict[Sequence, int]) -> tuple[list[list[int]], list[list[int]]]:
        """A step's `window_tables` and `slots`, for sequences that are to run up to these ends."""
        self.drop_plan()
        if self._window:
            for sequence, end in ends.items():
                self._grow(sequence.tail, end)
        slots = self._plan_states(ends) if self._pools.states else []
        return [sequence.tail.pages for sequence in ends], slots

    def can_keep(self, sequence: Sequence, end: int) -> bool:
        """Whether the planned step left what it takes to go on from `end`."""
        return not self._pools.states or end in self._planned[sequence]

    def commit(self, sequence: Sequence, end: int) -> None:
        """The planned step has taken a sequence from `computed` to `end`."""
        old, states = sequence.tail, self.planned_states(sequence)
        for mark in sorted(sequence.marks):
            if sequence.computed < mark <= end and self.can_keep(sequence, mark):
                self._snapshot(sequence, states.get(mark, NONE), mark, is_mark=True)
        self._states.hold([state := states.get(end, NONE)])
        self._states.release([old.state])
        old.state = state
        for number in reversed(range(self._first_page(end))):
            if old.pages[number] == NONE:
                break
            self._pages.release([old.pages[number]])
            old.pages[number] = NONE

    def drop_plan(self) -> None:
        for states in self._planned.values():
            self._states.release(states.values())
        self._planned = {}

    def release(self, sequence: Sequence) -> None:
        if sequence.computed:
            self._snapshot(sequence, sequence.tail.state, sequence.computed, is_mark=False)
        self._release(sequence.tail)

    def _plan_states(self, ends: dict[Sequence, int]) -> list[list[int]]:
        for sequence, end in ends.items():
            # Any number of its draft tokens may be accepted.
            positions = range(min(len(sequence.tokens), end), end + 1)
            self._planned[sequence] = {it: self._take(self._states) for it in positions}
        slots = []
        for sequence, end in ends.items():
            states, positions = self._planned[sequence], range(sequence.computed + 1, end + 1)
            for mark in sorted(sequence.marks - states.keys()):
                if mark in positions and self._make_room(self._states):
                    states[mark] = self._states.take()
            slots += [[sequence.tail.state, states.get(it, NONE)] for it in positions]
        return slots

    def _grow(self, tail: Tail, end: int) -> None:
        if tail.shares_last_page:
            self._pages.release([source := tail.pages.pop()])
            tail.pages.append(self._take(self._pages))
            if tail.pages[-1] != source:  # which may be free by now, but is not yet overwritten
                self._copy_page(source, tail.pages[-1])
            tail.shares_last_page = False
        while len(tail.pages) < self._pages_for(end):
            tail.pages.append(self._take(self._pages))
        # A dropped plan may have been longer.
        self._pages.release(tail.pages[self._pages_for(end) :])
        del tail.pages[self._pages_for(end) :]

    def _snapshot(self, sequence: Sequence, state: int, length: int, is_mark: bool) -> None:
        tail, first = self._held(sequence.tail.pages, state, length), self._first_page(length)
        earliest = first * self._page_tokens + self._window - 1 if first else 1
        tokens = array("i", sequence.tokens[:length])
        earliest = length if self._pools.states else earliest
        self._snapshots.add(Snapshot(tokens, sequence.salt, tail, earliest, is_mark))

    def _held(self, pages: list[int], state: int, length: int) -> Tail:
        """A new tail, with as many of `pages` as the token after `length` others sees."""
        first = self._first_page(length)
        tail = Tail([NONE] * first + pages[first : self._pages_for(length)], state)
        self._pages.hold(tail.pages)
        self._states.hold([state])
        return tail

    def _take(self, pool: SlotPool) -> int:
        self._make_room(pool)
        return pool.take()

    def _make_room(self, pool: SlotPool) -> bool:
        while not pool.free and self._snapshots.evict():
            pass
        return bool(pool.free)

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_tokens)


def _release(pages: SlotPool, states: SlotPool, tail: Tail) -> None:
    pages.release(tail.pages)
    states.release([tail.state])


def mark_branch(sequence: Sequence, position: int) -> None:
    """Ask for a snapshot where prompts part ways, unless one will be taken shortly before."""
    if not any(max(position - BLOCK_TOKENS, 0) < mark <= position for mark in sequence.marks):
        sequence.marks.add(position)


def shared_length(sequence: Sequence, peer: Sequence) -> int:
    """How much of its prompt `sequence` could take from `peer`, once that has run."""
    if sequence.salt != peer.salt:
        return 0
    length = common_length(sequence.tokens[: sequence.first_wanted], peer.tokens)
    return length if peer.cache_scope is sequence.cache_scope else length - length % BLOCK_TOKENS


def is_worth_waiting(sequence: Sequence, length: int, peer: Sequence) -> bool:
    """Whether `peer` is yet to take a snapshot that lies well past the `length` to be had now."""
    marks = [mark for mark in peer.marks if mark > max(peer.computed, length + BLOCK_TOKENS - 1)]
    return bool(marks) and min(marks) <= shared_length(sequence, peer)
