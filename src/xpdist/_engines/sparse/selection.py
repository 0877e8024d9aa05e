"""Keeping the best pairs of some queries, as tiles arrive from lower corpus rows to higher."""

from __future__ import annotations

import numpy as np

from xpdist._arrays import Array
from xpdist._engines.ranking import Hits, offsets_of


def in_order(parts: list[Hits]) -> Hits:
    """By query, by value with NaN last, and by index, given that each query's come by index within ties."""
    queries, indices, values = map(np.concatenate, zip(*parts, strict=True))
    order = _order(queries, values)
    return Hits(queries[order], indices[order], values[order])


def _order(queries: Array, values: Array) -> Array:
    """As ``np.lexsort((values, queries))``, through the two sorts that NumPy does with SIMD."""
    bits = len(values).bit_length()
    if bits < 10 or int(np.ptp(queries)).bit_length() + 2 * bits > 63:
        return np.lexsort((values, queries))
    by_value = np.argsort(values)
    ascending = values[by_value]
    keys = (queries[by_value] - queries.min()) << bits
    keys[1:] += np.cumsum((ascending[1:] != ascending[:-1]) & ~np.isnan(ascending[:-1]))
    return np.sort(keys << bits | by_value) & ((1 << bits) - 1)


class Best:
    def __init__(self, count: int, k: int, dtype: str) -> None:
        self._k, self._hits, self._waiting = k, list[Hits](), 0
        self._bounds = np.full((count, 1), np.nan, dtype)
        """A later row must be strictly nearer than this. NaN bars none."""

    def candidates(self, tile: Array, allowed: Array | None) -> Array:
        """Where `tile` may hold one of the best. That includes every NaN, which may yet be a number."""
        chosen = ~(tile >= self._bounds)
        if allowed is not None:
            chosen &= allowed
        k = self._k
        if tile.shape[1] <= 4 * k or np.count_nonzero(chosen) <= 4 * k * len(tile):
            return chosen
        ranked = tile.copy() if allowed is None else np.where(allowed, tile, np.nan)
        ranked.partition(k - 1, axis=1)
        kth = ranked[:, k - 1 : k]
        chosen &= ~(tile > kth)
        # Sparse rows often tie by the thousand, and of those only the first k can be among the best.
        for query in np.flatnonzero(np.count_nonzero(chosen, axis=1) > 4 * k):
            chosen[query, np.flatnonzero(chosen[query] & (tile[query] == kth[query]))[k:]] = False
        return chosen

    def add(self, hits: Hits) -> None:
        self._hits.append(hits)
        self._waiting += len(hits.queries)
        if self._waiting >= self._k * len(self._bounds):
            self._settle()

    def _settle(self) -> tuple[Hits, Array]:
        hits = in_order(self._hits)
        ranks = np.arange(len(hits.queries)) - offsets_of(np, hits.queries, len(self._bounds))[hits.queries]
        last, kept = ranks == self._k - 1, ranks < self._k
        self._bounds[hits.queries[last], 0] = hits.values[last]
        self._hits, self._waiting = [Hits(*(field[kept] for field in hits))], 0
        return self._hits[0], ranks[kept]

    def write(self, values: Array, indices: Array) -> None:
        hits, ranks = self._settle()
        values[hits.queries, ranks], indices[hits.queries, ranks] = hits.values, hits.indices
