"""Keeping the k smallest values of each query."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xpdist._base.arrays import Array, Namespace, device_of, namespace
from xpdist._base.spans import concatenated, length
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Pairs
from xpdist._engines.reductions.base import (
    Block,
    Compute,
    Parts,
    Reduction,
    Whole,
    assembled,
    bands,
    needed,
)
from xpdist._engines.reductions.listed import candidate_values, values_at
from xpdist._engines.reductions.ranking import best_first, first_k, reordered
from xpdist._engines.reductions.store import STORE

# Short lists wait for one another until they hold this many entries, as a merge has a fixed cost.
MERGED_AT_ONCE = 2**10
# Sorting a tile holds each value with its index, its order and their copies.
BYTES_A_SORTED_PAIR = 96


class Nearest(NamedTuple):
    """Arrays (batches, n, k), in the order of distance, with NaN last, and then of index.

    Places for which no allowed row is left hold NaN and -1, after everything else.
    """

    distances: Array
    """They are those of listed pairs, bit for bit."""
    indices: Array
    scores: Array | None = None
    """The values to return in place of the distances: similarities, or values that carry gradients."""

    def arrays(self) -> Sequence[Array]:
        return self[:2] if self.scores is None else self

    def shifted(self, first: int) -> Nearest:
        """With the indices within a block as indices in the corpus."""
        if not first:
            return self
        indices = namespace(self.indices).where(self.indices < 0, self.indices, self.indices + first)
        return self._replace(indices=indices)

    def padded(self, k: int) -> Nearest:
        """With empty places after the lists, which makes them `k` long."""
        if self.indices.shape[-1] == k:
            return self
        xp, shape = namespace(self.indices), (*self.indices.shape[:-1], k - self.indices.shape[-1])
        filled = (
            xp.concat([array, xp.full(shape, empty, dtype=array.dtype, device=device_of(array))], axis=-1)
            for array, empty in zip(self.arrays(), (math.nan, -1, math.nan), strict=False)
        )
        return Nearest(*filled)


class TopK(Reduction):
    """An engine is given one only with 1 <= k <= m."""

    name = "top_k"

    def __init__(self, k: int, radius: float = math.nan) -> None:
        self.k = self.setting = k
        self.radius = radius
        """An engine may leave out rows that are farther than this. The job's dtype holds it exactly."""
        self.is_empty = not k

    def for_block(self, block: Block) -> TopK:
        return self if self.k <= length(block.rows) else TopK(length(block.rows), self.radius)

    def best_of(self, lists: Sequence[Nearest]) -> Nearest:
        """The k best of several lists for the same queries, which are given from lower indices to higher."""
        xp = namespace(lists[0].indices)
        joined = [concatenated(xp, parts, -1) for parts in zip(*map(Nearest.arrays, lists), strict=True)]
        return Nearest(*reordered(xp, first_k(xp, joined[0], joined[1], self.k), *joined))

    def suits_one_block(self, rounded: bool) -> bool:
        return not rounded

    def batch_bytes(self, whole: Whole) -> int:
        return whole.extent.n * self.k * BYTES_A_SORTED_PAIR

    def steps(self, whole: Whole, most: Extent, room: int) -> Extent:
        return most._replace(n=min(most.n, room // max(most.batches * self.k * BYTES_A_SORTED_PAIR, 1)))

    def merge(self, whole: Whole, parts: Parts) -> Nearest:
        done = ((band, self._band(same).padded(self.k)) for band, same in bands(parts))
        return Nearest(*assembled(whole, done))

    def _band(self, parts: Parts) -> Nearest:
        lists: list[Nearest] = []
        for block, found in parts:
            lists.append(found.shifted(block.rows.start))
            if len(lists) > 1 and len(lists) * math.prod(found.indices.shape[:-1]) * self.k > MERGED_AT_ONCE:
                lists = [self.best_of(lists)]
        return self.best_of(lists) if len(lists) > 1 else lists[0]

    def from_tiles(self, compute: Compute, job: Job, pairs: Pairs) -> Nearest:
        xp, whole, half = job.xp, Whole(job, "all", pairs.extent), job.halved()
        if not math.prod(shape := (*whole.extent[:2], self.k)):
            return Nearest(*(xp.empty(shape, dtype=kind, device=job.device) for kind in (job.real, xp.int64)))

        def candidates(block: Block) -> tuple[Block, Nearest]:
            tile = block.of(pairs)
            values = compute(half, Pairs("all", tile.x, tile.y), STORE)
            allowed = tile.allow.allowed(job, length(block.queries), length(block.rows))
            indices = xp.where(allowed, xp.arange(length(block.rows), dtype=xp.int64, device=job.device), -1)
            everything = Nearest(xp.where(allowed, values, math.nan), xp.broadcast_to(indices, values.shape))
            return block, self.best_of([everything])

        def rescored(parts: Parts) -> Iterator[tuple[Block, Nearest]]:
            # A tile's values may differ in their last bits from those of listed pairs, which are promised.
            for band, same in bands(parts):
                block, indices = Block(*band, slice(0, None)), xp.sort(self._band(same).indices, axis=-1)
                values = values_at(compute, job, block.of(pairs), indices, padded=pairs.allow.is_active)
                yield block, Nearest(*reordered(xp, best_first(xp, values, indices), values, indices))

        blocks = needed(pairs.allow, whole.blocks(sorting_steps(whole, self.k)))
        return self.merge(whole, rescored(map(candidates, blocks)))

    def from_candidates(self, compute: Compute, job: Job, pairs: Pairs) -> Nearest:
        def best(block: Block, values: Array, rows: Array) -> tuple[Block, Nearest]:
            values, rows, _ = self.best_of([Nearest(values, rows)])
            return block, Nearest(values, job.xp.astype(rows, job.xp.int64))

        parts = itertools.starmap(best, candidate_values(compute, job, pairs))
        return self.merge(Whole(job, "all", pairs.extent), parts)

    def scored(self, compute: Compute, job: Job, pairs: Pairs, found: Nearest) -> Array:
        """Another job's values of the pairs that were `found`."""
        return values_at(compute, job, pairs, found.indices, padded=pairs.allow.is_active)

    def widened(self) -> TopK:
        return TopK(self.k)

    def rounded(self, xp: Namespace, result: Nearest) -> Nearest:
        # Rounding makes new ties, which go by index.
        order = xp.argsort(result.indices, axis=-1)
        values, indices = reordered(xp, order, xp.astype(result.distances, xp.float32), result.indices)
        return Nearest(*reordered(xp, best_first(xp, values, indices), values, indices))


def sorting_steps(whole: Whole, least_columns: int) -> Extent:
    """The size of tiles that can be sorted in half of the job's memory."""
    (_, n, m), pairs = whole.extent, max(min(whole.job.max_memory // 2 // BYTES_A_SORTED_PAIR, 2**24), 1)
    columns = max(min(max(pairs // max(min(n, 256), 1), math.isqrt(pairs), least_columns), m), 1)
    return Extent(pairs // max(n * m, 1), pairs // columns, columns)
