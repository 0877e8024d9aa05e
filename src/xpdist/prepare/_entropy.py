"""Cutting a column where that tells most about the classes of its rows."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

import numpy as np

from xpdist._inputs.labels import HostArray

# A gain of fewer bits a row than this is the rounding of a cut that tells nothing.
_ROUNDING = 1e-10


class _Cut(NamedTuple):
    """The best way to part the sorted rows ``start:stop``, which is before the row at `place`."""

    change: float
    """In the rows' total entropy, in bits, so that the best cut is the least."""
    place: int
    start: int
    stop: int


def entropy_edges(values: HostArray, classes: HostArray, bins: int | None) -> HostArray:
    """The inner edges of at most `bins` bins, or of as many as repay their description. No value is NaN."""
    order = np.argsort(values)
    column = _SortedClasses(values[order], classes[order])
    cuts, waiting = list[int](), column.best_cut(0, len(values))
    while waiting and len(cuts) + 1 < (bins or math.inf):
        cut = heapq.heappop(waiting)
        if bins is None and not column.repays(cut):
            continue
        cuts.append(cut.place)
        if len(cuts) + 1 != bins:
            for part in (*column.best_cut(cut.start, cut.place), *column.best_cut(cut.place, cut.stop)):
                heapq.heappush(waiting, part)
    places = np.array(sorted(cuts), np.int64)
    return midway(column.values[places - 1], column.values[places])


def midway(below: HostArray, above: HostArray) -> HostArray:
    """Edges that leave each value of `below` in the lower bin, even if the next float is `above`."""
    return np.maximum(below / 2 + above / 2, np.nextafter(below, np.inf))


class _SortedClasses:
    """The entropy of n rows adds up to f(n) - Σ f(size of a class), where f(n) is n log2(n)."""

    def __init__(self, values: HostArray, classes: HostArray) -> None:
        self.values, self.classes, sizes = values, classes, np.bincount(classes)
        counts = np.arange(len(values) + 1)
        self.f = counts * np.log2(np.maximum(counts, 1))
        self.steps = np.diff(self.f)
        self.earlier = np.empty(len(values), np.int64)
        """How many rows of its class come before each row."""
        by_class = np.argsort(classes.astype(np.min_scalar_type(len(sizes))), kind="stable")
        self.earlier[by_class] = counts[:-1] - np.repeat(np.cumsum(sizes) - sizes, sizes)

    def best_cut(self, start: int, stop: int) -> list[_Cut]:
        """One cut, or none if none gains. Moving a row across a cut changes only its own class's terms."""
        classes, values, count = self.classes[start:stop], self.values[start:stop], stop - start
        if count < 2:
            return []
        sizes = np.bincount(classes)
        before = np.full(len(sizes), len(self.classes))
        np.minimum.at(before, classes, self.earlier[start:stop])
        left = self.earlier[start:stop] - before[classes]
        moved = np.cumsum(self.steps[sizes[classes] - 1 - left] - self.steps[left])[:-1]
        changes = moved + self.f[1:count] + self.f[1:count][::-1] - self.f[count]
        changes[values[1:] == values[:-1]] = 0
        least = float(changes.min())
        if least > -_ROUNDING * count:
            return []
        # Of cuts that are equally good the first is taken, however their sums were rounded.
        return [_Cut(least, start + 1 + int(np.argmax(changes <= least * (1 - _ROUNDING))), start, stop)]

    def repays(self, cut: _Cut) -> bool:
        """Fayyad and Irani's test of minimum description length."""
        parts = (cut.start, cut.stop), (cut.start, cut.place), (cut.place, cut.stop)
        sizes = [np.bincount(self.classes[start:stop]) for start, stop in parts]
        whole, left, right = (
            np.count_nonzero(own) * (self.f[own.sum()] - self.f[own].sum()) / own.sum() for own in sizes
        )
        classes = math.log2(3 ** int(np.count_nonzero(sizes[0])) - 2)
        return bool(-cut.change > math.log2(cut.stop - cut.start - 1) + classes - (whole - left - right))
