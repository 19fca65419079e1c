"""Listening, and stopping gracefully."""

import signal
import socket
from collections.abc import Callable
from ipaddress import ip_address
from types import FrameType

import uvicorn

from nibblelm.errors import NibbleError
from nibblelm.runtime.model import Model
from nibblelm.server.app import create_app
from nibblelm.server.driver import Driver
from nibblelm.server.settings import Settings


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
    return listener


def is_local(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def serve(
    model: Model, listener: socket.socket, settings: Settings, on_ready: Callable[[], None]
) -> None:
    """Until SIGTERM or Ctrl-C, and then until the replies in hand have ended."""
    with Driver(model) as driver:
        app = create_app(model, driver, settings, is_local(listener))
        server = _Server(uvicorn.Config(app, lifespan="off", ws="none", log_level="warning"))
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
