"""Looking through rows a few at a time, as measures do when they learn from data or code its labels."""

from __future__ import annotations

from collections.abc import Iterator

from xpdist._base.arrays import is_cuda
from xpdist._base.options import current_options
from xpdist._base.spans import spans
from xpdist._inputs.rows import Rows

# Each window costs a GPU several launches, so there they are larger.
HOST_WINDOW_BYTES, GPU_WINDOW_BYTES = 2**24, 2**28
# About how many arrays of a window's size are made from it.
COPIES = 8


def window_rows(rows: Rows, host_bytes: int = HOST_WINDOW_BYTES) -> int:
    """How many rows to take at a time: `host_bytes` of them on the host, or fewer under max_memory."""
    room = GPU_WINDOW_BYTES if is_cuda(rows.xp, rows.device) else host_bytes
    if limit := current_options().max_memory:
        room = min(room, limit // COPIES)
    return max(room // max(rows.row_bytes, 1), 1)


def window_spans(rows: Rows, host_bytes: int = HOST_WINDOW_BYTES, at_least: int = 1) -> list[slice]:
    """At least one span, and together all of `rows`."""
    return list(spans(rows.count, max(window_rows(rows, host_bytes), at_least)))


def windows(rows: Rows, host_bytes: int = HOST_WINDOW_BYTES, at_least: int = 1) -> Iterator[Rows]:
    """The rows of each of the `window_spans`."""
    parts = window_spans(rows, host_bytes, at_least)
    return iter([rows]) if len(parts) == 1 else map(rows.window, parts)
