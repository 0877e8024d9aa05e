"""Cutting a range of rows into consecutive spans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xpdist._base.arrays import Array, Namespace


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    """Consecutive slices of at most `step`. An empty range has one, so that results keep their shape."""
    step = max(step, 1)
    for first in range(start, max(stop, start + 1), step):
        yield slice(first, min(first + step, stop))


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def even_step(count: int, most: int, multiple: int = 1) -> int:
    """The step that cuts `count` into the fewest parts of `most` or so, all of about one size."""
    return ceil_div(ceil_div(count, ceil_div(count, max(most, 1))), multiple) * multiple


def length(span: slice) -> int:
    return span.stop - span.start


def concatenated(xp: Namespace, parts: Sequence[Array], axis: int = 0) -> Array:
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=axis)


def broadcast_window(array: Array, *cuts: slice) -> Array:
    """Slices the leading axes, except those of length 1, which broadcast."""
    kept = (slice(None) if size == 1 else cut for size, cut in zip(array.shape, cuts, strict=False))
    return array[(*kept, ...)]


def stable_order(labels: Array) -> Array:
    """The stable order of NumPy integers on their last axis. Keys that fit in 16 bits sort by radix."""
    if labels.size and int(labels.max()) - int(lowest := labels.min()) < 2**16:
        labels = (labels - lowest).astype("uint16")
    return labels.argsort(axis=-1, kind="stable")
