"""Searching one block of queries against each block of the corpus, and merging what is found."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from xpdist._base.arrays import (
    Array,
    Namespace,
    device_of,
)
from xpdist._engines.legacy import exact_pairs, merge_matches, merge_nearest, old_values_at, shifted
from xpdist._engines.reductions.ranking import most_similar_first, offsets_of, owners
from xpdist._engines.reductions.threshold import check_hits
from xpdist._run.call import Run
from xpdist._run.segments import Block

# Short lists wait for one another, as a merge has a fixed cost.
MERGED_AT_ONCE = 2**10


def best_of(xp: Namespace, blocks: Iterator[Block], k: int) -> tuple[Array, ...]:
    """The k nearest rows of one block of queries, with the fields of `_nearest_in`."""
    lists: list[tuple[Array, ...]] = []
    for block in blocks:
        lists.append(_nearest_in(block, k))
        if len(lists) > 1 and len(lists) * math.prod(lists[0][0].shape[:-1]) * k > MERGED_AT_ONCE:
            lists = [merge_nearest(xp, k, *lists)]
    return merge_nearest(xp, k, *lists) if len(lists) > 1 else lists[0]


def finished(
    xp: Namespace, best: Sequence[Array], k: int, similarity: bool, scoring: Run | None = None
) -> tuple[Array, Array]:
    """The values and indices to return, from merged lists of distances, indices and perhaps other values."""
    indices, values = best[1], best[2] if len(best) > 2 else best[0]
    if similarity and scoring is not None:
        values, indices = scoring.engine.most_similar_first(scoring.job, best[0], values, indices)
    elif similarity:
        values, indices = most_similar_first(xp, best[0], values, indices)
    if values.shape[-1] < k:
        device, shape = device_of(values), (*values.shape[:-1], k - values.shape[-1])
        values = xp.concat([values, xp.full(shape, math.nan, dtype=values.dtype, device=device)], axis=-1)
        indices = xp.concat([indices, xp.full(shape, -1, dtype=xp.int64, device=device)], axis=-1)
    return values, indices


def _nearest_in(block: Block, k: int) -> tuple[Array, ...]:
    """Distances and indices, followed by the values to return if those are others."""
    job, x, y = block.ranking.job, block.queries, block.rows
    xp, shape = job.xp, ((y if x.shape[0] == 1 else x).shape[0], x.shape[1], min(k, y.shape[1]))
    if math.prod(shape):
        distances, indices = block.ranking.engine.nearest(
            job, block.plain_queries, block.corpus, shape[2], block.allow
        )
    else:
        distances, indices = (xp.empty(shape, dtype=kind, device=job.device) for kind in (job.real, xp.int64))
    scored = []
    if block.scoring is not None:
        scored = [scores(block.scoring, x, y, distances, indices, padded=block.allow.is_active)]
    if block.first_index:
        indices = (
            shifted(xp, indices, block.first_index) if block.allow.is_active else indices + block.first_index
        )
    return distances, indices, *scored


def scores(scoring: Run, x: Array, y: Array, distances: Array, indices: Array, *, padded: bool) -> Array:
    """The values to return for lists that were found by their `distances`."""
    if scoring.from_distance is not None:
        return scoring.from_distance(distances)
    return old_values_at(scoring.engine, scoring.job, x, y, indices, padded=padded)


def within_of(
    xp: Namespace, blocks: Iterator[Block], radius: float, least: float | None
) -> tuple[Array, Array, Array]:
    """The values, indices and offsets of one block of queries."""
    found, count = [], 0
    for block in blocks:
        found.append(_within_in(block, radius))
        count += found[-1][0].shape[0]
        check_hits(block.ranking.job, count)
    distances, indices, offsets, *scored = merge_matches(xp, found)
    if least is None:
        return scored[0] if scored else distances, indices, offsets
    inside = scored[0] >= least
    queries, distances = owners(xp, offsets, indices.shape[0])[inside], distances[inside]
    values, indices = most_similar_first(xp, distances, scored[0][inside], indices[inside], queries)
    return values, indices, offsets_of(xp, queries, offsets.shape[0] - 1)


def _within_in(block: Block, radius: float) -> tuple[Array, ...]:
    """Distances, indices and offsets, followed by the values to return if those are others."""
    job, x, y = block.ranking.job, block.queries, block.rows
    xp = job.xp
    if x.shape[1] and y.shape[1]:
        distances, indices, offsets = block.ranking.engine.within(
            job, block.plain_queries, block.corpus, radius, block.allow
        )
    else:
        distances, indices = (xp.empty((0,), dtype=kind, device=job.device) for kind in (job.real, xp.int64))
        offsets = xp.zeros((x.shape[1] + 1,), dtype=xp.int64, device=job.device)
    scored = []
    if (scoring := block.scoring) is not None and scoring.from_distance is not None:
        scored = [scoring.from_distance(distances)]
    elif scoring is not None:
        queries = owners(xp, offsets, indices.shape[0])
        scored = [exact_pairs(scoring.engine, scoring.job, x[0, ...], y[0, ...], queries, indices)]
    return distances, indices + block.first_index if block.first_index else indices, offsets, *scored
