"""The threads that share a call's tasks. Tasks are short, so that an interrupt soon stops all of them."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

Task = TypeVar("Task")
T = TypeVar("T")


class _StoppedError(Exception):
    """Unwinds a thread whose call has failed or been interrupted in another thread."""


class _Team(Generic[Task, T]):
    """The threads at work on one call of `share`."""

    def __init__(self, work: Callable[[Iterator[Task]], T], tasks: Iterable[Task]) -> None:
        self._work, self._tasks = work, iter(tasks)
        self._change = threading.Condition(threading.Lock())
        self._helpers = 0
        self.open, self.stopped = True, False
        self.results: list[T] = []
        self.errors: list[BaseException] = []

    def _taken(self) -> Iterator[Task]:
        while True:
            with self._change:
                task = next(self._tasks, None)
            if task is None:
                return
            yield task

    def take_part(self) -> None:
        _here.team = self
        try:
            self.results.append(self._work(_until_stopped(self._taken())))
        except _StoppedError:
            pass
        except BaseException as error:
            self.errors.append(error)
            self.stopped = True
        finally:
            _here.team = None

    def help(self) -> None:
        with self._change:
            if not self.open:
                return
            self._helpers += 1
        self.take_part()
        with self._change:
            self._helpers -= 1
            self._change.notify()

    def close(self) -> None:
        """Waits for the helpers that have started. One that is still busy elsewhere will not."""
        with self._change:
            self.open = False
            self._change.wait_for(lambda: not self._helpers)
        # The queue may hold on to the team, which must not hold on to the arrays.
        self.__dict__.pop("_work", None)


class _Here(threading.local):
    team: _Team[Any, Any] | None = None


class _Pool:
    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._growing, self._size = threading.Lock(), 0

    def _serve(self) -> None:
        while True:
            self._requests.get()()

    def ask(self, request: Callable[[], None], helpers: int) -> None:
        with self._growing:
            while self._size < helpers:
                try:
                    threading.Thread(target=self._serve, name="xpdist", daemon=True).start()
                except RuntimeError:
                    # The process may start no more threads, and the caller can do the work alone.
                    break
                self._size += 1
        for _ in range(min(helpers, self._size)):
            self._requests.put(request)


_here, _pool = _Here(), _Pool()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def _until_stopped(tasks: Iterable[Task]) -> Iterator[Task]:
    for task in tasks:
        if _here.team is not None and _here.team.stopped:
            raise _StoppedError
        yield task


def share(work: Callable[[Iterator[Task]], T], tasks: Iterable[Task], threads: int) -> list[T]:
    """Calls `work` on up to `threads` threads, this one included, which draw in order from the same tasks.

    A task may itself call `share` with one thread, and then stops when the outer call does.
    """
    if threads <= 1:
        return [work(_until_stopped(tasks))]
    team = _Team(work, tasks)
    try:
        _pool.ask(team.help, threads - 1)
        team.take_part()
        team.close()
    except BaseException:
        team.stopped = True
        team.close()
        raise
    results, errors, team.results, team.errors = team.results, team.errors, [], []
    if errors:
        raise errors[0]
    return results
