"""Keeping the best pairs of some queries, as tiles arrive from lower corpus rows to higher."""

from __future__ import annotations

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.reductions.ranking import Hits, by_query_then_value, offsets_of

LEAST_GROUPS = 128


def in_order(parts: list[Hits]) -> Hits:
    """By query, by value with NaN last, and by index, given that each query's come by index within ties."""
    queries, indices, values = map(np.concatenate, zip(*parts, strict=True))
    order = by_query_then_value(np, queries, values)
    return Hits(queries[order], indices[order], values[order])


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
        ranked = tile if allowed is None else np.where(allowed, tile, np.nan)
        # The k-th of the least values of many groups is nearly as tight a bound as the k-th of all.
        groups = min(max(8 * k, LEAST_GROUPS), tile.shape[1])
        ranked = np.fmin.reduce(
            ranked[:, : tile.shape[1] // groups * groups].reshape(len(tile), -1, groups), axis=1
        )
        ranked.partition(k - 1, axis=1)
        kth = ranked[:, k - 1 : k]
        chosen &= ~(tile > kth)
        if np.count_nonzero(chosen) <= 4 * k * len(tile):
            return chosen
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
