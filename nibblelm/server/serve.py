"""Listening, and stopping gracefully."""

import logging
import signal
import socket
from collections.abc import Callable
from functools import partial
from ipaddress import ip_address
from types import FrameType

import uvicorn

from nibblelm.errors import NibbleError
from nibblelm.runtime.model import Model
from nibblelm.server.app import create_app
from nibblelm.server.connections import Connection
from nibblelm.server.driver import Driver
from nibblelm.server.settings import Settings

_SPARE_CONNECTIONS = 256  # beyond --max-queue, for those that are idle or still sending
_SEND_BUFFER_BYTES = 2**17


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        raise NibbleError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, a small write may wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The system's own megabytes of buffer would hide a client that has stopped reading.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener


def is_local(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def serve(
    model: Model, listener: socket.socket, settings: Settings, on_ready: Callable[[], None]
) -> None:
    """Until SIGTERM or Ctrl-C, and then until the replies in hand have ended."""
    with Driver(model) as driver:
        app = create_app(model, driver, settings, is_local(listener))
        connection = partial(Connection, settings.max_queue + _SPARE_CONNECTIONS)
        config = uvicorn.Config(
            app,
            http=connection,  # type: ignore[arg-type]
            backlog=_SPARE_CONNECTIONS,  # so many are accepted at once, before any can be dropped
            lifespan="off",
            ws="none",
            log_config=None,  # the caller's handlers get uvicorn's messages, too
            log_level=logging.WARNING,
            proxy_headers=False,  # or any text in X-Forwarded-For would be logged as an address
        )
        server = _Server(config)
        for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn would take them only once it runs
            signal.signal(stop, server.handle_exit)
        on_ready()
        server.run([listener])


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C hangs up. uvicorn's own would log a traceback for each request."""
        if self.should_exit and sig == signal.SIGINT:
            for connection in list(self.server_state.connections):
                connection.loop.call_soon_threadsafe(connection.transport.abort)
        self.should_exit = True
