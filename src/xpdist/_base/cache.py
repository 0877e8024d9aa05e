"""The one cache of what calls work out: bound measures, executables and schedules.

Everything in it can be made again, and nothing in it holds a caller's rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

# Each shape of rows takes two or three small entries, and a loop over groups may come back to a thousand.
MOST_KEPT = 4096

CACHE: dict[Hashable, Any] = {}


def keep(key: Hashable, value: T) -> T:
    """A full cache loses its older half, so that a plain `CACHE.get` needs no lock and leaves no record."""
    if len(CACHE) >= MOST_KEPT:
        for old in list(CACHE)[: MOST_KEPT // 2]:
            CACHE.pop(old, None)
    CACHE[key] = value
    return value


def recalled(key: Hashable) -> Any:
    """The entry, or None. It then counts as new, so that what many calls share outlasts each of them."""
    found = CACHE.pop(key, None)
    return found if found is None else keep(key, found)


def remembered(key: Hashable, build: Callable[[], T]) -> T:
    found = recalled(key)
    return keep(key, build()) if found is None else found
