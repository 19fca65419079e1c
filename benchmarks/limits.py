"""This machine's memory bandwidth and int8 peak, from limits.cpp compiled on the spot."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec


@dataclass(frozen=True)
class Limits:
    instructions: str
    int8_macs_per_second: float
    bytes_per_second: float


@contextmanager
def limits_probe(threads: int, buffer_bytes: int) -> Iterator[Callable[[], Limits]]:
    """The buffer should be the size of the weights, so that the CPU's caches help both alike."""
    compiler = os.environ.get("CXX", "c++")
    host = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    source = Path(__file__).with_suffix(".cpp")
    with TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        flags = ["-std=c++17", "-O3", host, "-pthread"]
        subprocess.run([compiler, *flags, source, "-o", program], check=True)
        command = [program, str(threads), str(buffer_bytes)]
        yield lambda: msgspec.json.decode(subprocess.check_output(command), type=Limits)


def best_limits(probes: list[Limits]) -> Limits:
    """The best seen, since a busy machine can only lower them."""
    return Limits(
        probes[0].instructions,
        max(probe.int8_macs_per_second for probe in probes),
        max(probe.bytes_per_second for probe in probes),
    )
