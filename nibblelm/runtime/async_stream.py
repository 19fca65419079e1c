"""A `Stream` for asyncio. Each has a thread, so it holds up neither the loop nor its executor."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from nibblelm.errors import NibbleError
from nibblelm.runtime.completion import Completion, Part, Stream

T = TypeVar("T")


class AsyncStream(AsyncIterator[str]):
    """Closing it, dropping it or cancelling the task that reads it cancels the reply."""

    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._thread = ThreadPoolExecutor(1, "nibblelm")
        self._stream = self._thread.submit(open_stream)
        self._is_closed = False
        # A task may be cancelled between reads, while others' steps keep the reply going.
        self._readers: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._on_reader_done = partial(_close_if_cancelled, weakref.ref(self))

    async def __anext__(self) -> str:
        if (piece := await self._read(lambda stream: next(stream, None))) is None:
            raise StopAsyncIteration
        return piece

    async def parts(self) -> AsyncIterator[Part]:
        """The pieces of the reasoning as well."""
        while (part := await self._read(lambda stream: next(stream.parts(), None))) is not None:
            yield part

    async def aclose(self) -> None:
        self._close()

    @property
    def completion(self) -> Completion:
        if not self._stream.done():
            raise NibbleError("A stream has a completion only once it has been read to its end.")
        return self._stream.result().completion

    async def _finish(self) -> Completion:
        """In one go, since each return to the loop takes a core from the kernels."""
        await self._read(_exhaust)
        return self.completion

    async def _read(self, read: Callable[[Stream], T | None]) -> T | None:
        """None is the end of the reply."""
        if self._is_closed:
            return None
        if (reader := asyncio.current_task()) and reader not in self._readers:
            self._readers.add(reader)
            reader.add_done_callback(self._on_reader_done)
        opened, found = self._stream, None
        try:
            found = await asyncio.wrap_future(self._thread.submit(lambda: read(opened.result())))
        finally:
            if found is None:
                self._close()
        return found

    def _close(self) -> None:
        self._is_closed = True
        self._stream.add_done_callback(_close_if_opened)
        self._thread.shutdown(wait=False)
        for reader in self._readers:
            reader.remove_done_callback(self._on_reader_done)


def _exhaust(stream: Stream) -> None:
    deque(stream, maxlen=0)


def _close_if_opened(stream: Future[Stream]) -> None:
    if stream.exception() is None:
        stream.result().close()


def _close_if_cancelled(stream: "weakref.ref[AsyncStream]", reader: asyncio.Task[Any]) -> None:
    if reader.cancelled() and (alive := stream()):
        alive._close()
