"""The server's log, on stderr."""

import logging
from contextlib import suppress

from nibblelm.cli.output import notify


class Log(logging.Handler):
    """Messages and tracebacks may quote a client or a manifest, so they are printed as any text."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed stderr must not end the engine's thread
            notify(self.format(record))
