"""One thread that runs the engine for all requests, and hands their text to the event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NamedTuple

from nibblelm.errors import NibbleError, OptionError
from nibblelm.host import explaining_exhaustion
from nibblelm.runtime.completion import Completion, Part, TokenLogprob
from nibblelm.runtime.engine.loop import Span
from nibblelm.runtime.model import Model, responder_of
from nibblelm.runtime.reply import Reply
from nibblelm.server.errors import ApiError
from nibblelm.text.tools.calls import ToolCall

# Waking the event loop takes the GIL and a core from the kernels. So tokens that come faster than
# an eye can follow are handed over a few at a time.
HAND_OVER_SECONDS = 0.04
MAX_UNREAD_UPDATES = 50_000  # each is about one token of one choice

_log = logging.getLogger(__name__)


class Update(NamedTuple):
    """What one step added to one choice."""

    choice: int
    parts: list[Part | ToolCall]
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
        self._collected = self._read = 0  # counts of updates, each kept by one thread
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[list[Update] | ApiError | None] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[list[Update]]:
        while (news := await self._queue.get()) is not None:
            if isinstance(news, ApiError):
                raise news
            self._read += len(news)
            yield news

    def cancel(self) -> None:
        for reply in self._replies:
            reply.cancel()

    def has_news(self) -> bool:
        return any(reply.has_news() for reply in self.unfinished.values())

    def collect(self) -> None:
        if self._collected - self._read > MAX_UNREAD_UPDATES:
            raise ApiError(f"The client is over {MAX_UNREAD_UPDATES:,} tokens behind its stream.")
        for choice, reply in list(self.unfinished.items()):
            if reply.has_news():
                parts = reply.read()
                logprobs = reply.logprobs(self._logprobs_read[choice])
                self._logprobs_read[choice] += len(logprobs or ())
                self._updates.append(Update(choice, parts, logprobs, reply.completion))
                self._collected += 1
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
        self.is_failing = False  # the model has failed, and not run since
        self._engine = responder_of(model).engine
        self._jobs: tuple[Job, ...] = ()  # replaced, never changed, so reading takes no lock
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="engine")

    def __enter__(self) -> "Driver":
        with explaining_exhaustion():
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
        with self._engine.watch(self._note_success):
            while self._wait_for_jobs():
                try:
                    self._engine.run_until(lambda: any(map(Job.has_news, self._jobs)))
                    for job in self._jobs:
                        self._collect(job)
                except Exception as error:  # if this thread died, every later request would hang
                    self._fail(self._jobs, error)

    def _collect(self, job: Job) -> None:
        try:
            job.collect()
        except (ApiError, OptionError) as error:
            job.fail(ApiError(str(error)))
        except NibbleError as error:
            self._fail([job], error)

    def _fail(self, jobs: Iterable[Job], error: Exception) -> None:
        is_expected = isinstance(error, NibbleError)
        if not self.is_failing:  # or every request and health check would repeat it
            cause = error if is_expected else ""  # another's message might quote a prompt
            _log.error("A step failed. %s", cause, exc_info=None if is_expected else error)
        self.is_failing = True
        message = str(error) if is_expected else "The model failed. See the server's log."
        for job in jobs:
            job.fail(ApiError(message, status=500))

    def _note_success(self, spans: list[Span]) -> None:
        self.is_failing = False

    def _wait_for_jobs(self) -> bool:
        with self._changed:
            self._jobs = tuple(job for job in self._jobs if job.unfinished)
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            return not self._is_closed
