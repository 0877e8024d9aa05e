"""Running Python functions on the thread pool. Tasks are short, so an interrupt soon stops every thread."""

from __future__ import annotations

import contextvars
import ctypes
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from xpdist._engines import cpu

Task = TypeVar("Task")
T = TypeVar("T")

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
    if threads <= 1 or isinstance(cpu.load(), str):
        return [work(_drawn(waiting))]
    from xpdist._llvm.machine import host
    from xpdist._llvm.schedule import Schedule
    from xpdist._llvm.thread_pool import python_task_kernel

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

    each_thread = Schedule([(python_task_kernel(host()), (), 0)] * threads, 0, threads)
    each_thread.run_natively(struct.pack("2q", id(take_part), ctypes.addressof(failed)), threads - 1)
    if errors:
        raise errors.pop(0)
    return results


def parallel_map(function: Callable[[Task], T], tasks: Iterable[Task], threads: int) -> list[T]:
    """``[function(task) for task in tasks]``, on up to `threads` threads."""
    parts = share(lambda some: {place: function(task) for place, task in some}, enumerate(tasks), threads)
    done = {place: result for part in parts for place, result in part.items()}
    return [done[place] for place in range(len(done))]
