"""Running Python functions on the thread pool. Tasks are short, so an interrupt soon stops every thread."""

from __future__ import annotations

import contextvars
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from xpdist import _llvm
from xpdist._base.spans import ceil_div

Task = TypeVar("Task")
T = TypeVar("T")

# A copy is shared among threads if each gets so many bytes, in tasks of at most so many.
BYTES_A_THREAD, BYTES_A_TASK = 2**20, 2**22

# It is set once any thread of the enclosing `share` has raised.
_FAILED = contextvars.ContextVar("xpdist failed", default=ctypes.c_int64())  # noqa: B039


class _StoppedError(Exception):
    """Unwinds a thread whose call has failed or been interrupted in another thread."""


def _drawn(tasks: deque[Task]) -> Iterator[Task]:
    failed = _FAILED.get()
    while not failed.value:
        try:
            task = tasks.popleft()
        except IndexError:
            return
        yield task
    raise _StoppedError


def share(work: Callable[[Iterator[Task]], T], tasks: Iterable[Task], threads: int) -> list[T]:
    """Calls `work` on up to `threads` threads, this one included, which draw in order from the same tasks.

    A task may itself call `share` with one thread, and then stops when the outer call does.
    """
    waiting = deque(tasks)
    threads = min(threads, len(waiting))
    if threads <= 1 or isinstance(_llvm.load(), str):
        return [work(_drawn(waiting))]
    from xpdist._llvm.thread_pool import thread_pool

    results, errors = list[T](), list[BaseException]()
    failed, context, caller = ctypes.c_int64(), contextvars.copy_context(), threading.get_ident()
    context.run(_FAILED.set, failed)

    def take_part() -> None:
        try:
            if waiting:
                results.append(context.copy().run(lambda: work(_drawn(waiting))))
        except _StoppedError:
            pass
        except BaseException as error:
            if threading.get_ident() == caller:
                raise
            errors.append(error)
            failed.value = 1

    thread_pool().call_on_threads(take_part, threads, failed)
    if errors:
        raise errors.pop(0)
    return results


def parallel_map(function: Callable[[Task], T], tasks: Iterable[Task], threads: int) -> list[T]:
    """``[function(task) for task in tasks]``, on up to `threads` threads."""
    parts = share(lambda some: {place: function(task) for place, task in some}, enumerate(tasks), threads)
    done = {place: result for part in parts for place, result in part.items()}
    return [done[place] for place in range(len(done))]


def copy_in_parts(run: Callable[[int, int], T], rows: int, size: int, threads: int, multiple: int) -> list[T]:
    """``run(start, stop)`` for parts of so many rows, which together take `size` bytes."""
    threads = max(min(threads, size // BYTES_A_THREAD), 1)
    step = ceil_div(rows, ceil_div(size, BYTES_A_TASK * threads) * threads * multiple) * multiple
    return parallel_map(lambda start: run(start, min(start + step, rows)), range(0, rows, step), threads)
