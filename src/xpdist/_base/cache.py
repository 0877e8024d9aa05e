"""Caches of things that are cheap to make again, and must be cheaper still to look up."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MOST_KEPT = 256


def keep(cache: dict[K, V], key: K, value: V, most: int = MOST_KEPT) -> V:
    """A full cache is emptied, so that a lookup needs neither a lock nor a record of its use."""
    if len(cache) >= most:
        dict.clear(cache)
    cache[key] = value
    return value
