"""Calling a library that recurses deeply, on a thread with a stack to suit it."""

import _thread
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

from nibblelm.host import explaining_exhaustion, native_section

T = TypeVar("T")

_stack_size_lock = threading.RLock()  # a signal handler may come back for it


def call_in_thread(function: Callable[[], T], stack_bytes: int, wait_out: bool = False) -> T:
    """The host's signal handlers interrupt only the wait, so `function` never sees what they raise.

    With `wait_out`, their exception waits for the call to end, and the caller's `native_section`
    covers it. Not through an executor, which refuses work once the main thread has ended.
    """
    outcome: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()
    ended: SimpleQueue[None] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((function(),))
        except BaseException as error:  # a panic in Rust is no Exception
            outcome.put(error)
        finally:
            ended.put(None)

    with native_section(), _stack_size_lock, explaining_exhaustion():
        usual = threading.stack_size()  # a setting of the whole process
        try:
            threading.stack_size(stack_bytes)
            _thread.start_new_thread(run, ())
        finally:
            threading.stack_size(usual)
    try:
        result = outcome.get()
    finally:
        if wait_out:
            ended.get()
    if isinstance(result, BaseException):
        raise result
    return result[0]
