"""An inverted index of some corpus rows, and the tile of values that queries have with them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from xpdist._arrays import Array
from xpdist._engines.sparse.pairs import finished, summed
from xpdist._engines.sparse.rows import Prepared, Sparse


class Queries(NamedTuple):
    rows: Prepared
    features: Array
    """Those that occur, ascending, in which order they are several times as quick to look up."""
    places: Array
    """For each stored value, that of its feature."""

    @classmethod
    def of(cls, rows: Prepared) -> Queries:
        return cls(rows, *np.unique(rows.features.astype(np.int64), return_inverse=True))


@dataclass(frozen=True)
class Panel:
    """Stored values in the order of their features, and then of their rows."""

    features: Array
    """Those that occur, ascending."""
    ends: Array
    rows: Array
    planes: Array
    stats: Array

    @property
    def count(self) -> int:
        return self.stats.shape[1]

    def find(self, queries: Queries) -> tuple[Array, Array]:
        """For each value that the queries store, where the values of its feature start and stop."""
        if not len(self.features):
            return (np.zeros(len(queries.places), np.int64),) * 2
        places = np.searchsorted(self.features[:-1], queries.features)
        stops = self.ends[places + (self.features[places] == queries.features)]
        return self.ends[places][queries.places], stops[queries.places]


def inverted(rows: Prepared, width: int) -> Panel:
    count = len(rows.features)
    bits = count.bit_length()
    if width << bits < 2**63:
        # Sorting numbers that carry their own place is several times as fast as argsort.
        keys = rows.features.astype(np.int64)
        keys <<= bits
        keys |= np.arange(count)
        keys.sort()
        order = keys & ((1 << bits) - 1)
        keys >>= bits
    else:
        order = np.argsort(rows.features, kind="stable")
        keys = rows.features[order].astype(np.int64)
    is_first = np.ones(count + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:-1])
    ends = np.flatnonzero(is_first).astype(np.int64, copy=False)
    owners = np.repeat(np.arange(rows.count, dtype=np.int32), np.diff(rows.ends))
    return Panel(keys[ends[:-1]], ends, owners.take(order), rows.planes.take(order, axis=1), rows.stats)


TileKernel: TypeAlias = Callable[[Sparse, Queries, Panel], Array]
"""The values (queries, panel rows) in the job's dtype, with NaN for the pairs that must be redone."""


def portable_tile(sparse: Sparse, block: Queries, panel: Panel) -> Array:
    queries, (starts, stops) = block.rows, panel.find(block)
    tile = np.empty((queries.count, panel.count), sparse.job.dtype)
    for query, values in enumerate(tile):
        own = slice(*queries.ends[query : query + 2])
        lengths = stops[own] - starts[own]
        places = np.arange(lengths.sum()) + np.repeat(stops[own] - np.cumsum(lengths), lengths)
        planes = np.repeat(queries.planes[:, own], lengths, axis=1), panel.planes.take(places, axis=1)
        totals = summed(sparse, *planes, panel.rows[places], panel.count)
        values[:] = finished(sparse, totals, queries.stats[:, query], panel.stats)
    return tile
