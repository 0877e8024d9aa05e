"""Keeping every value: a matrix (batches, n, m), a condensed triangle (batches, pairs) or a list (pairs,)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from xpdist._base.arrays import Array, Namespace, is_contiguous, is_writable
from xpdist._base.spans import concatenated, length
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Shape
from xpdist._engines.reductions.base import Block, Parts, Reduction, Whole, bands, stacked

# A band of a triangle is held with the places of its entries, and the steps that lead to those.
BYTES_A_CONDENSED_PAIR = 48


class Store(Reduction):
    """The value of a listed pair is exact, and depends on no other pair. Those of a matrix may be rounded."""

    name = "store"

    def __init__(self, out: Array | None = None) -> None:
        self.out = out
        """An array to write into. An engine is given only one that is contiguous."""

    def suits_one_block(self, rounded: bool) -> bool:
        return not rounded and (self.out is None or is_contiguous(self.out))

    def batch_bytes(self, whole: Whole) -> int:
        return whole.extent.n * whole.extent.m * whole.job.item_bytes

    def steps(self, whole: Whole, most: Extent, room: int) -> Extent:
        (_, n, m), together = whole.extent, max(min(most.batches, whole.extent.batches), 1)
        pairs = max(room // (together * whole.job.item_bytes), 1)
        height = max(min(most.n, n, max(math.isqrt(pairs), pairs // max(min(most.m, m), 1))), 1)
        width = min(most.m, pairs // height)
        if whole.kind == "triangle":
            height = min(height, room // max(together * n * BYTES_A_CONDENSED_PAIR, 1), max(n // 8, 64))
        elif whole.symmetric:
            height = width = min(height, width)
        return Extent(together, height, width)

    def for_block(self, block: Block) -> Store:
        return STORE

    def merge(self, whole: Whole, parts: Parts) -> Array:
        job, (batches, n, m), out = whole.job, whole.extent, self.out
        parts = ((block, whole.deliver(values)) for block, values in parts)
        pieces: Iterable[tuple[Any, Array]]
        if whole.kind == "triangle":
            shape: Shape = (batches, _above(n, n))
            pieces = (_condensed(job, n, *band, tiles) for band, tiles in bands(parts))
        elif whole.kind == "listed":
            shape, pieces = (n,), (((block.queries,), values) for block, values in parts)
        else:
            shape, pieces = (batches, n, m), _mirrored_too(job, parts) if whole.symmetric else parts
        if out is None and (job.tracked or not is_writable(job.xp)):
            # Writing in place would be recorded as a copy of the whole result for each piece.
            if whole.kind == "listed":
                return concatenated(job.xp, [values for _, values in pieces])
            ordered: Any = sorted(pieces, key=lambda piece: [span.start for span in piece[0]])
            rows = ((band, concatenated(job.xp, [v for _, v in same], -1)) for band, same in bands(ordered))
            return stacked(whole, rows)
        for place, values in pieces:
            if out is None and tuple(values.shape) == shape:
                return values
            if out is None:
                out = job.xp.empty(shape, dtype=job.real, device=job.device)
            out[tuple(place)] = values
        return out

    def widened(self) -> Store:
        return STORE

    def rounded(self, xp: Namespace, result: Array) -> Array:
        return xp.astype(result, xp.float32)


STORE = Store()


def mirrored(job: Job, square: Array) -> Array:
    """The upper triangle on both sides of the diagonal."""
    places = job.xp.arange(square.shape[-1], device=job.device)
    return job.xp.where(places[:, None] <= places, square, square.mT)


def _mirrored_too(job: Job, parts: Parts) -> Iterator[tuple[Block, Array]]:
    for block, values in parts:
        if block.queries == block.rows:
            yield block, mirrored(job, values)
        else:
            yield block, values
            yield Block(block.batches, block.rows, block.queries), values.mT


def _condensed(
    job: Job, n: int, batches: slice, queries: slice, tiles: Parts
) -> tuple[tuple[slice, slice], Array]:
    """The place and the values of what a band has above the diagonal, on which its first tile starts."""
    xp, place = job.xp, slice(_above(n, queries.start), _above(n, queries.stop))
    values = concatenated(xp, [values for _, values in tiles], axis=2)
    own, places = (xp.arange(length(span), device=job.device) for span in (queries, place))
    # Row r of the band starts (r + 1) * (r + 2) / 2 places later in the square than in the triangle.
    row = xp.searchsorted((own + 1) * (values.shape[2] - 1) - own * (own + 1) // 2, places, side="right")
    flat = xp.reshape(values, (values.shape[0], values.shape[1] * values.shape[2]))
    return (batches, place), xp.take(flat, places + (row + 1) * (row + 2) // 2, axis=1)


def _above(n: int, rows: int) -> int:
    """How many entries above the diagonal of an n by n matrix lie in its first `rows` rows."""
    return rows * (2 * n - rows - 1) // 2
