"""The k nearest of sparse rows. Each tile is cut down to a few candidates, and only those are sorted."""

from __future__ import annotations

from functools import partial

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import length
from xpdist._engines.base import Executable
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.threshold import Inside
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._engines.sparse import tuning
from xpdist._engines.sparse.sweep import SparsePlan, Sweep, TileHits
from xpdist._engines.sparse.sweep import estimates as estimates


def build(problem: Problem, plan: SparsePlan) -> Executable:
    return partial(_search, problem, plan)


def _search(problem: Problem, plan: SparsePlan, job: Job, pairs: Pairs, reduction: TopK) -> Nearest:
    sweep, k, shape = Sweep(problem, plan, job, pairs), reduction.k, (1, problem.n, reduction.k)
    best = Nearest(np.full(shape, np.nan, job.dtype), np.full(shape, -1, np.int64))
    waiting: dict[int, list[TileHits]] = {rows.start: [] for rows in sweep.bands}

    def merge(rows: slice) -> None:
        """Merges the candidates that are waiting into the lists of a band."""
        distances, indices, hits = best.distances[0, rows], best.indices[0, rows], waiting[rows.start]
        filled = indices >= 0
        fields = zip((filled.nonzero()[0], distances[filled], indices[filled]), *hits, strict=True)
        found = Inside.ordered(length(rows), *map(np.concatenate, fields))
        places = found.offsets[:-1, None] + np.arange(k)
        filled = places < found.offsets[1:, None]
        distances[filled], indices[filled] = found.distances[places[filled]], found.indices[places[filled]]
        hits.clear()

    def select(rows: slice, columns: slice, tile: Array) -> None:
        chosen = _candidates(tile, best.distances[0, rows, -1:], sweep.allowed(rows, columns), k)
        waiting[rows.start].append(sweep.hits(rows, columns, tile, chosen))
        if sum(len(hits.queries) for hits in waiting[rows.start]) >= k * len(tile):
            merge(rows)

    if k:
        sweep.run(select)
    for rows in sweep.bands:
        if waiting[rows.start]:
            merge(rows)
    return best


def _candidates(tile: Array, thresholds: Array, allowed: Array | None, k: int) -> Array:
    """Where `tile` may hold one of the best. That includes every NaN, which may be recomputed as a number."""
    chosen = ~(tile >= thresholds)
    if allowed is not None:
        chosen &= allowed
    (n, m), few = tile.shape, 4 * k
    if m <= few or np.count_nonzero(chosen) <= few * n:
        return chosen
    # The k-th of the minima of many groups is nearly as tight a threshold as the k-th of all values.
    groups = min(max(8 * k, tuning.MIN_GROUPS), m)
    ranked = tile if allowed is None else np.where(allowed, tile, np.nan)
    minima = np.fmin.reduce(ranked[:, : m // groups * groups].reshape(n, -1, groups), axis=1)
    kth = np.partition(minima, k - 1, axis=1)[:, k - 1 : k]
    chosen &= ~(tile > kth)
    if np.count_nonzero(chosen) > few * n:
        # Sparse rows often tie by the thousand, and of those only the first k can be among the best.
        for query in np.flatnonzero(np.count_nonzero(chosen, axis=1) > few):
            chosen[query, np.flatnonzero(chosen[query] & (tile[query] == kth[query]))[k:]] = False
    return chosen
