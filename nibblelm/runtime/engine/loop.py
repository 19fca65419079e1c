"""The one loop. Callers take turns to run its steps, and each step serves them all."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from nibblelm.errors import NibbleError
from nibblelm.host import native_section
from nibblelm.runtime.capacity import pools_for
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.engine.requests import Request
from nibblelm.runtime.engine.saved_prefixes import SavedPrefixes
from nibblelm.runtime.engine.scheduler import Chunk, Scheduler
from nibblelm.runtime.engine.speculation import Speculator
from nibblelm.runtime.programs.program import Logits, Program

# Ctrl-C can cut a notification short, so a waiting thread also looks for itself this often.
_RECHECK_SECONDS = 0.1
_SAMPLING_SECONDS = 0.1  # for each request in a step, or as long as the forward pass took


class Span(NamedTuple):
    """What one step did for one sequence: it cached the positions from `start` up to `end`."""

    reused: int  # how much of its prompt was found in the cache
    start: int
    end: int


class _Parts(NamedTuple):
    """All that holds memory or threads."""

    program: Program
    scheduler: Scheduler[Request]
    speculator: Speculator | None
    saved: SavedPrefixes | None


class Engine:
    """Has no thread of its own: a lone caller pays for no hand-over, and an idle one no CPU."""

    def __init__(
        self,
        program: Program,
        cache_tokens: int,
        speculator: Speculator | None = None,
        saved: SavedPrefixes | None = None,
    ) -> None:
        pools = pools_for(program, cache_tokens)
        program.allocate_cache(pools)
        self.takes_snapshots = any(program.tail)
        self.saves_states = saved is not None and program.tail.state_bytes > 0
        self._parts: _Parts | None = _Parts(
            program, Scheduler(program, pools, saved), speculator, saved
        )
        self.seconds = {"forward": 0.0, "sampling": 0.0, "detokenizing": 0.0}
        self.drafts = speculator.drafts if speculator else None
        if speculator:
            self.seconds["drafting"] = 0.0
        self._watchers: list[Callable[[list[Span]], None]] = []
        self._lock = threading.Lock()
        self._stepped = threading.Condition(self._lock)
        self._driver: int | None = None  # the thread whose turn it is
        self._callers: set[int] = set()  # the threads within `run_until`
        self._submitters: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._mid_update = False  # stays set if an interrupt leaves the scheduler half changed
        self._clear_asked = False
        _engines.add(self)

    @property
    def parts(self) -> _Parts:
        if (parts := self._parts) is None:
            raise NibbleError("The model has been closed. Load it again.")
        return parts

    def close(self) -> None:
        """A step in progress keeps what it needs until it ends, so this has nothing to wait for."""
        self._parts = None

    def submit(self, request: Request) -> None:
        """Queue a request. To cancel it, set its `finished`."""
        if not request.finished:  # or it would stay queued until some other request runs a step
            self._submitters[request] = threading.get_ident()
            self.parts.scheduler.add(request)

    def clear_cache(self) -> None:
        _, _, speculator, saved = self.parts
        self._clear_asked = True
        if speculator:
            speculator.drafter.clear_cache()
        if saved:
            saved.clear()

    @contextmanager
    def watch(self, watcher: Callable[[list[Span]], None]) -> Iterator[None]:
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def time_operators(self, on: bool) -> dict[str, float]:
        with self._lock:
            while self._driver is not None:
                self._stepped.wait(_RECHECK_SECONDS)
            return self.parts.program.time_operators(on)

    def run_until(self, ready: Callable[[], bool]) -> None:
        """Run steps, or wait while another thread does, until `ready()`."""
        me = threading.get_ident()
        if me in self._callers:
            raise NibbleError(
                "The model was called from a signal handler that interrupted another call to it. "
                "Have the handler set a flag or start a thread instead."
            )
        try:
            self._callers.add(me)
            while not ready():
                if not self._take_turn(me, ready):
                    with self._lock:
                        if self._driver is not None:
                            self._stepped.wait(_RECHECK_SECONDS)
        finally:
            self._callers.discard(me)

    def _take_turn(self, me: int, ready: Callable[[], bool]) -> bool:
        with native_section():
            try:
                with self._lock:
                    if self._driver is not None:
                        return False
                    self._driver = me
                if not ready():
                    self._step()
                return True
            finally:
                if self._driver == me:
                    self._driver = None
                    with self._lock:
                        self._stepped.notify_all()

    def _forget_other_threads(self) -> None:
        """In a forked child. None was within a step, but one may have held the lock."""
        me = threading.get_ident()
        self._lock = threading.Lock()
        self._stepped = threading.Condition(self._lock)
        self._callers &= {me}
        for request, thread in list(self._submitters.items()):
            if thread != me and not request.finished:
                request.fail(NibbleError("This reply belongs to a thread of the parent process."))

    def _step(self) -> None:
        program, scheduler, speculator, _ = self.parts
        must_reset = self._mid_update or self._clear_asked
        if speculator and not must_reset:
            began = perf_counter()
            speculator.propose(scheduler.running, program.page_tokens)
            self.seconds["drafting"] += perf_counter() - began
        self._mid_update = True
        if must_reset:
            self._clear_asked = False
            scheduler.reset()
        step, chunks = scheduler.plan()
        self._mid_update = False
        if not chunks:
            return

        # An interrupt from here to the commit costs nothing: the same tokens are planned again.
        began = perf_counter()
        try:
            logits = program.step(step)
        except NibbleError as error:
            for chunk in chunks:
                chunk.sequence.fail(error)
            return
        computed = perf_counter()
        chunks = _sample(chunks, logits, max(computed - began, _SAMPLING_SECONDS))
        self.seconds["forward"] += computed - began
        self.seconds["sampling"] += perf_counter() - computed
        if speculator:
            speculator.review(chunks)
            self.drafts = speculator.drafts

        spans = [Span(it.reused, it.computed, it.kept_until(end)) for it, end, _ in chunks]
        self._mid_update = True
        scheduler.commit(chunks)
        self._mid_update = False
        for watcher in self._watchers:
            watcher(spans)


def _sample(
    chunks: list[Chunk[Request]], logits: list[Logits], allowance: float
) -> list[Chunk[Request]]:
    """Hand out a step's logits, and return the chunks that are done.

    A constraint's mask may be slow, and everyone waits for the step. So once a server's request
    has used its `allowance` of seconds, the rest of its chunks are left to be planned again.
    """
    done, spent = [], defaultdict[CacheScope | None, float](float)
    for chunk in chunks:
        request, _, rows = chunk
        if rows.start < rows.stop:
            if request.cache_scope and spent[request.cache_scope] > allowance:
                continue
            began = perf_counter()
            try:
                request.accept(logits[rows])
            except NibbleError as error:
                request.fail(error)
            spent[request.cache_scope] += perf_counter() - began
        done.append(chunk)
    return done


def _after_fork() -> None:
    for engine in _engines:
        engine._forget_other_threads()


_engines: WeakSet[Engine] = WeakSet()
os.register_at_fork(after_in_child=_after_fork)
