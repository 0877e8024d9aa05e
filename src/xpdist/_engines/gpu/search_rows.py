"""The arrays of a search, which stay together as it is cut into blocks."""

from __future__ import annotations

from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import broadcast_window, length
from xpdist._engines.gpu.kernels.arguments import KernelFilter
from xpdist._engines.gpu.launcher import Launcher
from xpdist._engines.pairs import Corpus, Extent, Filter
from xpdist._engines.reductions.base import Block
from xpdist._engines.reductions.threshold import Threshold

ALL = slice(None)
UNFILTERED = KernelFilter._make([None] * len(KernelFilter._fields))


class SearchRows(NamedTuple):
    launcher: Launcher
    x: Array
    y: Array
    allow: Filter
    corpus: Corpus | None = None
    """Where `y` is kept prepared, if it is."""
    places: Array | None = None
    """The place of each query in the filter, if that is not its own."""
    radii: Array | None = None
    """The radius of each query, if they have their own."""

    def bounded(self, reduction: Threshold) -> SearchRows:
        return self if reduction.setting is None else self._replace(radii=reduction.radius)

    @property
    def extent(self) -> Extent:
        return Extent(max(self.x.shape[0], self.y.shape[0]), self.x.shape[1], self.y.shape[1])

    def against(self, block: Block) -> SearchRows:
        """All queries of the block's batches, against its rows."""
        x, y = broadcast_window(self.x, block.batches), broadcast_window(self.y, block.batches)[:, block.rows]
        return self._replace(x=x, y=y, allow=self.allow.window(ALL, block.rows, block.batches), corpus=None)

    def window(self, queries: slice) -> SearchRows:
        """Consecutive queries, which are all of them if there are several batches."""
        if length(queries) == self.x.shape[1]:
            return self
        some = self._replace(x=self.x[:, queries], radii=self._radii_at(queries))
        if self.places is None:
            return some._replace(allow=self.allow.window(queries, ALL))
        return some._replace(places=self.places[queries])

    def chosen(self, queries: Array) -> SearchRows:
        """A copy of some queries of the only batch, for another first pass."""
        places = queries if self.places is None else self.places[queries]
        return self._replace(
            x=self.x[0][queries][None], places=places, radii=self._radii_at(queries), corpus=None
        )

    def _radii_at(self, queries: slice | Array) -> Array | None:
        return None if self.radii is None else self.radii[queries]

    @property
    def kernel_filter(self) -> KernelFilter:
        if not self.allow.is_active:
            return UNFILTERED

        def strided(array: Array | None, axes: int) -> list[Any]:
            if array is None:
                return [None, *[0] * axes]
            steps = zip(array.shape, self.launcher.gpu.strides(array), strict=True)
            return [array, *(stride if size > 1 else 0 for size, stride in steps)]

        mask, labels = strided(self.allow.mask, 3), self.allow.labels or (None, None)
        # A mask that is the same for all queries is read once for a whole tile.
        mask[2] = mask[2] or None
        own, others = (strided(side, 2) for side in labels)
        groups = self.allow.groups or (None, None)
        return KernelFilter._make([1, *mask, *own, *others, self.allow.diagonal, self.places, *groups])
