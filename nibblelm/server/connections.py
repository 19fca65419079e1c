"""HTTP connections that are bounded in number, and dropped when their client stalls."""

import asyncio
import logging
from time import monotonic
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 10
MIN_BYTES_PER_SECOND = 16_000
_TICK_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Connection(H11Protocol):
    """Time spent waiting for the client to send or to read uses up its patience.

    Bytes that move earn it back, so a slow link is kept, and a client that drips bytes is not.
    Time is counted in ticks, so a client is not blamed for a busy event loop.
    """

    def __init__(self, max_connections: int, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._max_connections = max_connections
        self._opened_at = monotonic()
        self._patience: float = PATIENCE_SECONDS
        self._unsent = 0  # bytes in the write buffer, when it was last looked at
        self._is_stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_TICK_SECONDS, self._tick)
        if len(self.connections) > self._max_connections:
            # Refusing the newcomer would let idle connections shut everyone out.
            idle = [it for it in self.connections if isinstance(it, Connection) and it._is_waiting]
            min(idle, key=lambda it: (it._patience, it._opened_at))._drop("too_many_connections")

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._unsent:  # sending does not make up for not reading
            self._earn(len(data))
        super().data_received(data)

    def resume_writing(self) -> None:
        self._patience = self._patience if self._is_stopping else PATIENCE_SECONDS
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._patience = PATIENCE_SECONDS
        self.cycle.body.clear()  # what had arrived of a refused upload
        super().on_response_complete()

    def shutdown(self) -> None:
        """A request that has not yet arrived is not waited for, and a slow reader only so long."""
        self._is_stopping = True
        if self.conn.their_state is h11.SEND_BODY:
            self._drop("stopping")
        else:
            super().shutdown()

    def _unsupported_upgrade_warning(self) -> None:
        """Java's client offers HTTP/2 in every request. Declining is no cause for a warning."""

    @property
    def _is_waiting(self) -> bool:
        is_sending = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_sending or self.transport.get_write_buffer_size() > 0

    def _tick(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._earn(max(self._unsent - unsent, 0))
        self._unsent = unsent
        self._patience = self._patience - _TICK_SECONDS if self._is_waiting else PATIENCE_SECONDS
        if self._patience > 0:
            self._timer = self.loop.call_later(_TICK_SECONDS, self._tick)
        else:
            self._drop("stalled")

    def _earn(self, size: int) -> None:
        if not self._is_stopping:
            self._patience = min(self._patience + size / MIN_BYTES_PER_SECOND, PATIENCE_SECONDS)

    def _drop(self, reason: str) -> None:
        _log.warning("%s was disconnected: %s", self.client[0] if self.client else "-", reason)
        self.connections.discard(self)
        self.transport.abort()
