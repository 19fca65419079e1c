"""Answering again the lines of workers that are lost, but not for ever."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from nibblelm.batch.lines import Line
from nibblelm.batch.rows import Result
from nibblelm.errors import NibbleError

MAX_RETRIES = 3  # in a row, with no result between them


class WorkerLostError(Exception):
    """A worker's process or machine has gone. The message gives the cause, as far as is known."""


def answer_with_retries(
    answer: Callable[[Sequence[Line]], Iterable[Result]],
    lines: Sequence[Line],
    notify: Callable[[str], None],
) -> Iterator[Result]:
    """After each loss, `answer` starts again at the first line without a result."""
    done = losses = 0
    while done < len(lines):
        try:
            for result in answer(lines[done:]):
                done, losses = done + 1, 0
                yield result
            return
        except WorkerLostError as cause:
            if done == len(lines):
                return
            losses, number = losses + 1, lines[done].number
            if losses > MAX_RETRIES:
                raise NibbleError(
                    f"A worker died {losses} times in a row at line {number:,} or after it, so the "
                    f"job has stopped. The last cause: {cause}\nIf memory ran out, lower "
                    "--cache-size, or raise --threads for fewer workers. With --output, the same "
                    "command continues the run."
                ) from None
            notify(
                f"A worker was lost: {cause}\n"
                f"Retrying from line {number:,} ({losses} of {MAX_RETRIES})."
            )
