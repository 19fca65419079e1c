"""The forms that output takes. All text is printed here, so none can take over a terminal."""

import json
import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TextIO

from nibblelm.progress import Progress

EXPORT_LOG_SECONDS = 30  # so that a log of a long export shows the time left

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ON_TERMINAL = _CONTROLS | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def show(text: str = "", end: str = "\n") -> None:
    """Print a result. A pipe gets it as it is, and a terminal with its controls spelt out."""
    _write(sys.stdout, text + end)


def notify(text: str = "", end: str = "\n") -> None:
    """As `show`, for all that is not a result."""
    _write(sys.stderr, text + end)


def _write(stream: TextIO, text: str) -> None:
    stream.write(text.translate(_ON_TERMINAL) if stream.isatty() else text)
    stream.flush()


def table(rows: Iterable[tuple[str, str]]) -> str:
    """Labels and values in two columns. Plain text, so it reads the same in a log."""
    rows = [(label.translate(_CONTROLS), value.translate(_CONTROLS)) for label, value in rows]
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def print_json(value: object) -> None:
    show(json.dumps(value, default=asdict))


@contextmanager
def progress_bars(log_seconds: float = math.inf) -> Iterator[Progress]:
    """A bar on stderr for each stage of the work. A log gets it so often, and as it ends."""
    from rich import progress as bars
    from rich.console import Console

    display = bars.Progress(
        bars.TextColumn("{task.description:<29}", markup=False),  # so that a log's bars line up
        bars.BarColumn(20),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("left:"),
        bars.TimeRemainingColumn(),
        speed_estimate_period=3600,  # a step may take minutes
        console=Console(file=sys.stderr),
        redirect_stdout=False,
    )

    def log(task: bars.TaskID) -> float:
        display.console.print(display.make_tasks_table(t for t in display.tasks if t.id == task))
        return time.monotonic()

    def track(steps: int, description: str, /) -> Iterator[int]:
        is_log, logged = not display.console.is_interactive, time.monotonic()
        if not is_log:
            display.start()  # not sooner: a download draws bars of its own
        task = display.add_task(description, total=steps)
        display.advance(task, 0)  # so that the first step already gives an estimate
        for step in range(steps):
            if is_log and time.monotonic() - logged > log_seconds:
                logged = log(task)
            yield step
            display.advance(task)
        if is_log:
            log(task)
            display.remove_task(task)

    try:
        yield track
    finally:
        if display.live.is_started:
            display.stop()


def counter(steps: int, description: str, /) -> Iterator[int]:
    """A count on a terminal, rubbed out at the end. Unlike bars, it disturbs no measurement."""
    try:
        for step in range(steps):
            _overwrite_line(f"{description}: {step + 1} of {steps}")
            yield step
    finally:
        _overwrite_line("")


def _overwrite_line(text: str) -> None:
    if sys.stderr.isatty():
        sys.stderr.write(f"{text:<40}\r")
