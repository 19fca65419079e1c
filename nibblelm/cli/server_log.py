"""The server's log, on stderr."""

import logging
import select
import traceback
from contextlib import suppress
from typing import Any

from nibblelm.cli.output import notify

_STDERR = 2


def start_logging(level: str) -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[Log(level.upper())], force=True)
    logging.getLogger("nibblelm").setLevel(level.upper())  # a library's details may quote a client


class Log(logging.Handler):
    """Lines are dropped while stderr is a full pipe, since waiting would stop the whole server."""

    def __init__(self, level: str = "INFO") -> None:
        super().__init__(level)
        self.formatter = _Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed stderr must not end the engine's thread
            if not select.select([], [_STDERR], [], 0)[1]:
                self._dropped += 1
                return
            if self._dropped:
                notify(f"{self._dropped:,} lines of this log were dropped, as nothing read them.")
                self._dropped = 0
            notify(self.format(record))


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        """Without the exception's message, which may quote a prompt."""
        kind, _, frames = ei
        return "".join(["Traceback:\n", *traceback.format_tb(frames), kind.__name__])
