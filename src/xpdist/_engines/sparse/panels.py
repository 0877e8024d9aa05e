"""An inverted index of some corpus rows, and the tile of values that queries have with them, in NumPy."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.sparse.pairs import finished, summed
from xpdist._engines.sparse.rows import Prepared, Sparse


class Panel(NamedTuple):
    """Stored values in the order of their features, and then of their rows."""

    features: Array
    rows: Array
    planes: Array
    stats: Array


class PortableSparse(Sparse):
    def inverted(self, rows: Prepared, kept: bool) -> Panel:
        order = np.argsort(rows.features, kind="stable")
        owners = np.repeat(np.arange(rows.count, dtype=np.int32), np.diff(rows.ends))
        return Panel(rows.features[order], owners[order], rows.planes.take(order, axis=1), rows.stats)

    def tile(self, queries: Prepared, panel: Any) -> Array:
        starts, stops = (panel.features.searchsorted(queries.features, side) for side in ("left", "right"))
        tile = np.empty((queries.count, panel.stats.shape[1]), self.job.dtype)
        for query, values in enumerate(tile):
            own = slice(*queries.ends[query : query + 2])
            lengths = stops[own] - starts[own]
            places = np.arange(lengths.sum()) + np.repeat(stops[own] - np.cumsum(lengths), lengths)
            planes = np.repeat(queries.planes[:, own], lengths, axis=1), panel.planes.take(places, axis=1)
            totals = summed(self, *planes, panel.rows[places], len(values))
            values[:] = finished(self, totals, queries.stats[:, query], panel.stats)
        return tile
