"""Joining a Ray cluster, quietly, and giving up soon where there is none."""

import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TextIO

from nibblelm.errors import NibbleError

CONNECT_SECONDS = 5

# Ray reads these when it is imported.
ENVIRONMENT = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a thread that outlives the job starts a new cluster
    "RAY_NUM_REDIS_GET_RETRIES": "1",  # or a wrong address is tried for minutes
    "RAY_py_gcs_connect_timeout_s": str(CONNECT_SECONDS),
    "RAY_BACKEND_LOG_LEVEL": "fatal",
}


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Be a driver of the cluster at HOST:PORT, or with "auto" of the one on this machine.

    Within the block `sys.stdout` leads nowhere, since Ray prints its news of lost workers there.
    """
    if address != "auto":
        _knock(address)
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)

    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        try:
            with _stderr_into(nowhere):  # its C++ has no log file until it has connected
                ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise _unreachable(address, str(error).strip().partition("\n")[0]) from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in its own
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _stderr_into(file: TextIO) -> Iterator[None]:
    stderr = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _knock(address: str) -> None:
    """Ray itself cannot tell a closed port from an unknown host, and is slow to report either."""
    parts = re.fullmatch(r"\[?([^/]+?)\]?:([0-9]{1,5})", address)
    if not parts or int(parts[2]) > 65535:
        raise _unreachable(address, "the address is neither HOST:PORT nor auto")
    try:
        socket.create_connection((parts[1], int(parts[2])), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise _unreachable(address, getattr(error, "strerror", None) or str(error)) from None


def _unreachable(address: str, cause: str) -> NibbleError:
    return NibbleError(
        f"Cannot join a Ray cluster at {address}: {cause.rstrip('.')}. Run this on one of the "
        "cluster's machines, with the address that `ray start --head` printed."
    )
