"""The one cache of what calls work out: bound measures, executables and schedules.

Everything in it can be made again, and nothing in it holds a caller's rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

MOST_KEPT = 512

CACHE: dict[Hashable, Any] = {}


def keep(key: Hashable, value: T) -> T:
    """A full cache is emptied, so that a lookup needs neither a lock nor a record of its use."""
    if len(CACHE) >= MOST_KEPT:
        CACHE.clear()
    CACHE[key] = value
    return value


def remembered(key: Hashable, build: Callable[[], T]) -> T:
    found = CACHE.get(key)
    return keep(key, build()) if found is None else found
