"""Locks that survive a fork."""

from __future__ import annotations

import os
from typing import Any, TypeVar

Lock = TypeVar("Lock", bound=Any)


def held_across_forks(lock: Lock) -> Lock:
    """A child would otherwise inherit it without the thread that holds it. Later locks are taken first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
