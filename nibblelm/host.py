"""Living in someone else's program: its forks, its exit and its own exceptions."""

import atexit
import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from traceback import walk_tb
from types import FrameType
from weakref import WeakSet

from nibblelm.errors import NibbleError

_LIBRARIES = {"jinja2", "msgspec", "pyo3_runtime", *sys.stdlib_module_names}
_EXHAUSTED = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_NO_THREAD = "can't start new thread"  # Python gives it no type or errno of its own


class _Thread(threading.local):
    def __init__(self) -> None:
        self.busy = threading.RLock()


_thread = _Thread()
_busy_locks: "WeakSet[threading.RLock]" = WeakSet()
_entrance = threading.RLock()
_paused = ExitStack()


def native_section() -> AbstractContextManager[object]:
    """Enter it around native work. A fork waits for it to end, and so does the interpreter's exit.

    A child would inherit half-changed state and held locks. At exit, Python kills a daemon thread
    that comes back for the GIL, which aborts the process if that is within C++ or Rust.
    """
    if not _thread.busy._is_owned():  # type: ignore[attr-defined]
        with _entrance:
            _busy_locks.add(_thread.busy)
    return _thread.busy


def _pause_other_threads() -> None:
    _paused.enter_context(_entrance)
    for lock in list(_busy_locks):
        _paused.enter_context(lock)


def _resume_other_threads() -> None:
    _paused.pop_all().close()  # emptied first, since the next to fork may be waiting to fill it


class _LastExitHandler:
    """Acts as `atexit` drops it, which is after all handlers: one may still join a thread."""

    is_exiting = False

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:
            _pause_other_threads()


atexit.register(_LastExitHandler())
os.register_at_fork(
    before=_pause_other_threads,
    after_in_parent=_resume_other_threads,
    after_in_child=_resume_other_threads,
)


@contextmanager
def blaming(fault: Callable[[str], NibbleError], *kinds: type[BaseException]) -> Iterator[None]:
    """Report a library's exceptions of these kinds as `fault(message)`, a fault in its input.

    The input is not to blame for what the host program raises, nor for a lack of memory or threads.
    """
    try:
        yield
    except BaseException as error:
        if isinstance(error, NibbleError) or _is_the_hosts(error):
            raise
        is_exhausted = getattr(error, "errno", None) in _EXHAUSTED or str(error) == _NO_THREAD
        if is_exhausted or isinstance(error, MemoryError):
            cause = str(error) or "no more memory"
            raise NibbleError(
                f"The system has run out of memory, threads or open files ({cause}). "
                "Raise this process's limits, or use fewer threads or a smaller context or model."
            ) from None
        if isinstance(error, kinds) or type(error).__name__ == "PanicException":  # Rust's
            raise fault(str(error)) from error
        raise


def explaining_exhaustion() -> AbstractContextManager[None]:
    """For a block that has no input to blame, but may find no memory or threads."""
    return blaming(NibbleError)


def _is_the_hosts(error: BaseException) -> bool:
    is_foreign = type(error).__module__.partition(".")[0] not in _LIBRARIES
    return is_foreign or any(_handles_signal(frame) for frame, _ in walk_tb(error.__traceback__))


def _handles_signal(frame: FrameType) -> bool:
    """Only a signal's handler is given the frame that it interrupts."""
    return frame.f_back is not None and any(
        argument is frame.f_back
        for value in list(frame.f_locals.values())
        for argument in (value if type(value) is tuple else [value])
    )
