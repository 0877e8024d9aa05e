"""Queries with their filter, which stay together as a search is cut into pieces."""

from __future__ import annotations

from dataclasses import dataclass

from xpdist._base.arrays import Array
from xpdist._base.spans import broadcast_window
from xpdist._engines.gpu.kernels.arguments import KernelFilter
from xpdist._engines.gpu.work import Work
from xpdist._engines.pairs import Filter

ALL = slice(None)
EVERYTHING = KernelFilter._make([None] * len(KernelFilter._fields))


@dataclass(frozen=True)
class Queries:
    rows: Array
    allow: Filter
    numbers: Array | None = None
    """The place of each query in the filter, if that is not its own."""

    @property
    def count(self) -> int:
        return self.rows.shape[1]

    def in_batches(self, some: slice) -> Queries:
        return Queries(broadcast_window(self.rows, some), self.allow.window(ALL, ALL, some), self.numbers)

    def against(self, columns: slice) -> Queries:
        return Queries(self.rows, self.allow.window(ALL, columns), self.numbers)

    def window(self, some: slice) -> Queries:
        """Consecutive queries, which are all of them if there are several batches."""
        if some.stop - some.start == self.count:
            return self
        if self.numbers is None:
            return Queries(self.rows[:, some], self.allow.window(some, ALL))
        return Queries(self.rows[:, some], self.allow, self.numbers[some])

    def chosen(self, places: Array) -> Queries:
        """A copy of some queries of the only batch."""
        numbers = places if self.numbers is None else self.numbers[places]
        return Queries(self.rows[0][places][None], self.allow, numbers)

    def allowed(self, work: Work) -> KernelFilter:
        """The filter as kernels take it."""
        if not self.allow.is_active:
            return EVERYTHING

        def strided(array: Array | None, axes: int) -> list[Array]:
            if array is None:
                return [None, *[0] * axes]
            steps = zip(array.shape, work.gpu.strides(array), strict=True)
            return [array, *(stride if size > 1 else 0 for size, stride in steps)]

        mask, labels = strided(self.allow.mask, 3), self.allow.labels or (None, None)
        # A mask that is the same for all queries is read once for a whole tile.
        mask[2] = mask[2] or None
        own, others = (strided(side, 2) for side in labels)
        return KernelFilter._make([1, *mask, *own, *others, self.allow.diagonal, self.numbers])
