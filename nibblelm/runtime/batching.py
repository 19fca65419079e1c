"""Many prompts through one engine, with their results in order."""

import reprlib
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from nibblelm.errors import NibbleError, OptionError
from nibblelm.options import check_integer
from nibblelm.runtime.completion import Completion
from nibblelm.runtime.reply import Reply
from nibblelm.runtime.responder import Responder
from nibblelm.text.prompts import Prompt

BATCH_SIZE = 32
MAX_BATCH_SIZE = 1024  # four steps' worth: more would only wait in memory
MAX_WAITING = 1024  # results that may pile up behind a long reply

Job = tuple[Prompt, Mapping[str, Any]]  # a prompt and its options


def check_batch_size(batch_size: int) -> None:
    check_integer("batch_size", batch_size, least=1)
    if batch_size > MAX_BATCH_SIZE:
        raise OptionError(f"The batch size must be at most {MAX_BATCH_SIZE:,}, not {batch_size:,}.")


def _checked(job: Job) -> Job:
    match job:
        case (prompt, Mapping() as options):
            return prompt, options
    raise NibbleError(f"A job is a prompt and a dict of its options, not {reprlib.repr(job)}.")


def complete_in_order(
    responder: Responder, jobs: Iterable[Job | NibbleError], batch_size: int
) -> Generator[Completion | NibbleError, None, None]:
    """A job is read only when there is room for it. One that fails has its error for a result."""
    check_batch_size(batch_size)
    unread = enumerate(jobs)
    running: dict[int, Reply] = {}
    results: dict[int, Completion | NibbleError] = {}

    def start_jobs() -> None:
        while len(running) < batch_size and len(results) < MAX_WAITING:
            if (entry := next(unread, None)) is None:
                return
            index, job = entry
            if isinstance(job, NibbleError):
                results[index] = job
                continue
            try:
                running[index] = responder.make_reply(*_checked(job))
                running[index].start()
            except NibbleError as error:
                running.pop(index, None)
                results[index] = error

    def collect_results() -> None:
        for index, reply in list(running.items()):
            try:
                if reply.has_news():
                    reply.read()
            except NibbleError as error:
                results[index] = error
            if reply.completion is not None:
                results[index] = reply.completion
            if index in results:
                del running[index]

    due = 0
    try:
        start_jobs()
        while running or results:
            while due in results:
                yield results.pop(due)
                due += 1
            start_jobs()
            if running:
                responder.engine.run_until(lambda: any(it.has_news() for it in running.values()))
                collect_results()
    finally:
        for reply in running.values():
            reply.cancel()
