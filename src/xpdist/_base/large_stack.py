"""Running a compiler on a thread of its own.

LLVM needs far more stack than the caller's thread may have. And Python delivers interrupts to the main thread
alone, so none can strike while a compiler that runs elsewhere holds its locks.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from xpdist._base.forking import held_across_forks

T = TypeVar("T")

STACK_BYTES = 2**24

_HAS_LARGE_STACK = contextvars.ContextVar("xpdist large stack", default=False)
# The stack size of new threads is a setting of the whole process.
_STARTING = held_across_forks(threading.Lock())


def on_large_stack(function: Callable[[], T]) -> T:
    """The result of `function`. If the caller is interrupted, the function still runs to its end."""
    if _HAS_LARGE_STACK.get():
        return function()
    results, errors, finished = list[T](), list[BaseException](), threading.Lock()

    def run() -> None:
        try:
            _HAS_LARGE_STACK.set(True)
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finished.release()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="xpdist compiler")
    finished.acquire()
    if not _start(thread):
        return function()
    # An interrupted `join` would mark the thread as finished, and the process could then exit under it.
    finished.acquire()
    if thread.is_alive():
        thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def _start(thread: threading.Thread) -> bool:
    """Whether the process could start another thread."""
    with _STARTING:
        usual = threading.stack_size(STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:
            return False
        finally:
            threading.stack_size(usual)
    return True
