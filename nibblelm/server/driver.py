"""One thread that runs the engine for all requests, and hands their text to the event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from nibblelm.errors import NibbleError, OptionError
from nibblelm.runtime.completion import Completion, Part, TokenLogprob
from nibblelm.runtime.model import Model, core_of
from nibblelm.runtime.reply import Reply
from nibblelm.server.errors import ApiError

# Waking the event loop takes the GIL and a core from the kernels. So tokens that come faster than
# an eye can follow are handed over a few at a time.
HAND_OVER_SECONDS = 0.04

_log = logging.getLogger(__name__)


class Update(NamedTuple):
    """What one step added to one choice."""

    choice: int
    parts: list[Part]
    logprobs: list[TokenLogprob] | None
    completion: Completion | None  # set on the last


class Job:
    """One request's replies. The driver's thread collects their updates, and the loop iterates."""

    def __init__(self, replies: list[Reply]) -> None:
        self.unfinished = dict(enumerate(replies))
        self._replies = replies
        self._logprobs_read = [0] * len(replies)
        self._updates: list[Update] = []
        self._due = 0.0
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[list[Update] | ApiError | None] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[list[Update]]:
        while (news := await self._queue.get()) is not None:
            if isinstance(news, ApiError):
                raise news
            yield news

    def cancel(self) -> None:
        for reply in self._replies:
            reply.cancel()

    def has_news(self) -> bool:
        return any(map(Reply.has_news, self.unfinished.values()))

    def collect(self) -> None:
        for choice, reply in list(self.unfinished.items()):
            if reply.has_news():
                parts = reply.read()
                logprobs = reply.logprobs(self._logprobs_read[choice])
                self._logprobs_read[choice] += len(logprobs or ())
                self._updates.append(Update(choice, parts, logprobs, reply.completion))
                if reply.completion is not None:
                    del self.unfinished[choice]
        if not self.unfinished:
            self._hand_over(self._updates, None)
        elif self._updates and (now := monotonic()) >= self._due:
            self._hand_over(self._updates)
            # Jobs that fall due on the same beat wake the loop once.
            self._updates, self._due = [], now - now % HAND_OVER_SECONDS + HAND_OVER_SECONDS

    def fail(self, error: ApiError) -> None:
        self.cancel()
        self.unfinished = {}
        self._hand_over(self._updates, error)

    def _hand_over(self, *news: list[Update] | ApiError | None) -> None:
        for item in news:
            if not self._loop.is_closed():  # a cancelled job may outlive its loop
                self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


class Driver:
    """Runs within a `with` block, and sleeps while there is no job."""

    def __init__(self, model: Model) -> None:
        self._engine = core_of(model).engine
        self._jobs: tuple[Job, ...] = ()  # replaced, never changed, so reading takes no lock
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="engine")

    def __enter__(self) -> "Driver":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    @property
    def sequences(self) -> int:
        return sum(len(job.unfinished) for job in self._jobs)

    @contextmanager
    def running(self, replies: list[Reply]) -> Iterator[Job]:
        """Leaving the block frees whatever has not finished, before the next step."""
        job = Job(replies)
        with self._changed:
            for reply in replies:
                reply.start()
            self._jobs += (job,)
            self._changed.notify()
        try:
            yield job
        finally:
            job.cancel()

    def _run(self) -> None:
        while self._wait_for_jobs():
            try:
                self._engine.run_until(lambda: any(map(Job.has_news, self._jobs)))
                for job in self._jobs:
                    try:
                        job.collect()
                    except NibbleError as error:
                        status = 400 if isinstance(error, OptionError) else 500
                        job.fail(ApiError(str(error), status=status))
            except Exception:  # were this thread to die, every later request would hang
                _log.exception("A step failed.")
                for job in self._jobs:
                    job.fail(ApiError("The model failed. See the server's log.", status=500))

    def _wait_for_jobs(self) -> bool:
        with self._changed:
            self._jobs = tuple(job for job in self._jobs if job.unfinished)
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            return not self._is_closed
