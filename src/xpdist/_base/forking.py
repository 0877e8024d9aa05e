"""Locks that survive a fork."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Lock = TypeVar("Lock", bound=Any)
T = TypeVar("T")


def held_across_forks(lock: Lock) -> Lock:
    """A child would otherwise inherit it without the thread that holds it. Later locks are taken first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class ProcessLock:
    """A lock that is free in a forked child, for work whose effect is a single assignment at its end."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def run(self, work: Callable[[], T]) -> T:
        lock = self._by_process.setdefault(os.getpid(), threading.RLock())
        try:
            with lock:
                return work()
        except BaseException:
            # An interrupt can arrive at the very edge of the block, where `with` does not release the lock.
            with contextlib.suppress(RuntimeError):
                lock.release()
            raise
