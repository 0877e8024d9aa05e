"""Keeping the pairs whose value is at most a radius."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, Namespace, device_of, namespace
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._base.spans import length
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.reductions.base import Block, Compute, Parts, Reduction, Whole, bands, needed
from xpdist._engines.reductions.listed import candidate_values, listed_values
from xpdist._engines.reductions.ranking import by_query_then_value, offsets_of, owners, reordered
from xpdist._engines.reductions.store import STORE
from xpdist._engines.reductions.top_k import sorting_steps

# This is ten times the error that a matrix is allowed, so that no pair within a bound is passed over.
TILE_ERROR = {"float32": 1e-3, "float64": 1e-9}


class Inside(NamedTuple):
    """Flat arrays, of which query i owns ``offsets[i]:offsets[i + 1]``. The rest is as in `Nearest`."""

    distances: Array
    indices: Array
    offsets: Array
    scores: Array | None = None

    @property
    def queries(self) -> Array:
        """For each hit, the query that owns it."""
        return owners(namespace(self.offsets), self.offsets, self.indices.shape[0])

    def shifted(self, first: int) -> Inside:
        """With the indices within a block as indices in the corpus."""
        return self._replace(indices=self.indices + first) if first else self

    def of_queries(self, numbers: Array) -> Inside:
        """The hits of the queries with these numbers, in that order."""
        xp = namespace(numbers)
        starts, stops = xp.take(self.offsets, numbers), xp.take(self.offsets, numbers + 1)
        offsets = xp.cumulative_sum(stops - starts, include_initial=True)
        count = int(offsets[-1])
        places = xp.arange(count, dtype=xp.int64, device=device_of(starts))
        places = places + xp.take(starts - offsets[:-1], owners(xp, offsets, count))
        scores = None if self.scores is None else xp.take(self.scores, places)
        return Inside(xp.take(self.distances, places), xp.take(self.indices, places), offsets, scores)

    @staticmethod
    def ordered(n: int, queries: Array, distances: Array, indices: Array, *scores: Array) -> Inside:
        """From the hits of `n` queries, in any order in which those of one query go by index."""
        xp = namespace(queries)
        order = by_query_then_value(xp, queries, distances)
        queries, distances, indices, *others = reordered(xp, order, queries, distances, indices, *scores)
        return Inside(distances, indices, offsets_of(xp, queries, n), *others)


class Threshold(Reduction):
    """There is one batch. Engines `check_hits` as those grow."""

    name = "threshold"

    def __init__(self, radius: float | Array) -> None:
        self.radius = radius
        """A float that the job's dtype holds exactly, or a contiguous array (n,) in that dtype. Never NaN."""
        self.setting = None if isinstance(radius, float) else "a radius for each query"

    def for_block(self, block: Block) -> Threshold:
        return self.converted(lambda radii: radii[block.queries])

    def converted(self, convert: Callable[[Array], Array]) -> Threshold:
        return self if self.setting is None else Threshold(convert(self.radius))

    def at(self, queries: Array) -> float | Array:
        """The radius of each of these queries."""
        return self.converted(lambda radii: namespace(radii).take(radii, queries)).radius

    def merge(self, whole: Whole, parts: Parts) -> Inside:
        done, count = [], 0
        for (_, queries), same in bands(parts):
            found = []
            for block, hits in same:
                hits = Inside(*(array if array is None else whole.deliver(array) for array in hits))
                found.append(hits.shifted(block.rows.start))
                count += hits.indices.shape[0]
                searched = queries.start * whole.extent.m + length(queries) * block.rows.stop
                check_hits(whole.job, count, max(searched, 1) / max(whole.extent.n * whole.extent.m, 1))
            done.append(interleaved(found))
        return one_after_another(done)

    def from_tiles(self, compute: Compute, job: Job, pairs: Pairs) -> Inside:
        xp, whole, half = job.xp, Whole(job, "all", pairs.extent), job.halved()
        radii = xp.broadcast_to(xp.asarray(self.radius, dtype=job.real, device=job.device), (pairs.extent.n,))
        # An infinite radius must stay as it is, and not become NaN.
        loose = radii + TILE_ERROR[job.dtype] * (xp.abs(xp.where(xp.isinf(radii), 0.0, radii)) + 0.01)

        def hits(block: Block) -> tuple[Block, Inside]:
            tile, n = block.of(pairs), length(block.queries)
            near = compute(half, Pairs("all", tile.x, tile.y), STORE) <= loose[block.queries, None]
            found = xp.nonzero(near & tile.allow.allowed(job, n, length(block.rows)))
            queries, indices = (xp.astype(numbers, xp.int64) for numbers in found[1:])
            values = listed_values(compute, job, tile.x[0, ...], tile.y[0, ...], queries, indices)
            inside = values <= self.for_block(block).at(queries)
            return block, Inside.ordered(n, queries[inside], values[inside], indices[inside])

        return self.merge(whole, map(hits, needed(pairs.allow, whole.blocks(sorting_steps(whole, 1)))))

    def from_candidates(self, compute: Compute, job: Job, pairs: Pairs) -> Inside:
        def hits(block: Block, values: Array, rows: Array) -> tuple[Block, Inside]:
            inside = values <= self.for_block(block).converted(lambda radii: radii[:, None]).radius
            queries, rows = (
                job.xp.astype(each, job.xp.int64) for each in (job.xp.nonzero(inside)[1], rows[inside])
            )
            return block, Inside.ordered(length(block.queries), queries, values[inside], rows)

        parts = itertools.starmap(hits, candidate_values(compute, job, pairs))
        return self.merge(Whole(job, "all", pairs.extent), parts)

    def scored(self, compute: Compute, job: Job, pairs: Pairs, found: Inside) -> Array:
        """Another job's values of the pairs that were `found`."""
        return listed_values(compute, job, pairs.x[0, ...], pairs.y[0, ...], found.queries, found.indices)

    def widened(self) -> Threshold:
        if isinstance(self.radius, float):
            return Threshold(float(np.nextafter(np.float32(self.radius), np.float32(math.inf))))
        xp = namespace(self.radius)
        return Threshold(
            xp.astype(xp.nextafter(self.radius, xp.full_like(self.radius, math.inf)), xp.float64)
        )

    def rounded(self, xp: Namespace, result: Inside) -> Inside:
        values = xp.astype(result.distances, xp.float32)
        inside = values <= self.at(queries := result.queries)
        hits = [field[inside] for field in (queries, values, result.indices)]
        return Inside.ordered(result.offsets.shape[0] - 1, *reordered(xp, xp.argsort(hits[2]), *hits))


def interleaved(parts: Sequence[Inside]) -> Inside:
    """The hits of the same queries in consecutive blocks of the corpus."""
    if len(parts) == 1:
        return parts[0]
    xp, n = namespace(parts[0].offsets), parts[0].offsets.shape[0] - 1
    fields = zip(*((part.queries, part.distances, part.indices, part.scores) for part in parts), strict=True)
    return Inside.ordered(n, *(xp.concat(field) for field in fields if field[0] is not None))


def one_after_another(parts: Sequence[Inside]) -> Inside:
    """The hits of consecutive blocks of queries."""
    if len(parts) == 1:
        return parts[0]
    xp, (distances, indices, offsets, scores) = namespace(parts[0].offsets), zip(*parts, strict=True)
    before = itertools.accumulate(earlier.shape[0] for earlier in indices)
    ends = [offsets[0], *(later[1:] + count for later, count in zip(offsets[1:], before, strict=False))]
    return Inside(*(xp.concat(field) for field in (distances, indices, ends, scores) if field[0] is not None))


def check_hits(job: Job, found: int, share: float = 1.0) -> None:
    """Raises if the result could not be held, having `found` pairs in that `share` of the search."""
    # An estimate is trusted only once it rests on a good deal, as the first rows may be unlike the rest.
    hits = found / share if found * (job.item_bytes + 8) > ALWAYS_FITS else found
    # Hits are held twice while they are put in order.
    if (size := 2 * hits * (job.item_bytes + 8)) > ALWAYS_FITS:
        result = f"within() finds about {hits:,.0f} pairs, which"
        check_fits(job.xp, job.device, size, result, "Tighten the bound, pass fewer queries, or use knn().")
