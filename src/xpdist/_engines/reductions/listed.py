"""The exact values of pairs that are listed by their row numbers, some of which may be absent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from xpdist._base.arrays import Array, contiguous, device_of, is_cheap_to_read, is_writable, namespace
from xpdist._base.spans import length
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Extent, Pairs
from xpdist._engines.reductions.base import Block, Compute, Whole
from xpdist._engines.reductions.store import STORE

# A candidate is held with its value, its two row numbers, and the steps that lead to those.
BYTES_A_CANDIDATE = 96
# With more candidates at a time than this, the arrays that describe them no longer stay in a CPU's cache.
MOST_CANDIDATES = 2**22


def listed_values(compute: Compute, job: Job, x: Array, y: Array, left: Array, right: Array) -> Array:
    """The exact values of some rows of `x` with some of `y`. They do not count as progress."""
    if left.shape[0] == 0 and not job.tracked:
        return job.xp.empty((0,), dtype=job.real, device=job.device)
    job = job if job.advance is ignore_progress else replace(job, advance=ignore_progress)
    return compute(job, Pairs("listed", x, y, numbers=(contiguous(left), contiguous(right))), STORE)


def where_present(
    present: Array, values_of: Callable[[Array, Array], Array], left: Array, right: Array, *, is_traced: bool
) -> Array:
    """``values_of(left, right)`` for flat row numbers, with NaN and no gradient where not `present`."""
    xp, is_readable = namespace(present), is_cheap_to_read(present)
    if is_readable and xp.all(present):
        return values_of(left, right)
    if not is_readable and (is_traced or not is_writable(xp)):
        # No shape here depends on the rows, so this suits vmap and jit, and needs no wait for a GPU.
        return xp.where(present, values_of(xp.where(present, left, 0), xp.where(present, right, 0)), math.nan)
    # An absent pair is not computed at all: a stand-in row could carry NaN into torch's own gradient.
    values = values_of(left[present], right[present])
    values = xp.concat([xp.full((1,), math.nan, dtype=values.dtype, device=device_of(present)), values])
    counted = xp.astype(present, xp.int64)
    return xp.take(values, xp.cumulative_sum(counted) * counted)


def values_at(compute: Compute, job: Job, pairs: Pairs, indices: Array, *, padded: bool) -> Array:
    """The exact values of each query with its `indices` (batches, n, k). If `padded`, -1 gives NaN."""
    xp, x, y, (batches, n, _) = job.xp, pairs.x, pairs.y, indices.shape
    batch = xp.arange(batches, dtype=xp.int64, device=job.device)[:, None, None]
    query = xp.arange(n, dtype=xp.int64, device=job.device)[:, None] + batch * (n * (x.shape[0] > 1))
    left = xp.reshape(xp.broadcast_to(query, indices.shape), (-1,))
    right = xp.reshape(indices + batch * y.shape[1] if y.shape[0] > 1 else indices, (-1,))
    x, y = (xp.reshape(rows, (rows.shape[0] * rows.shape[1], rows.shape[2])) for rows in (x, y))
    values_of = partial(listed_values, compute, job, x, y)
    if not padded:
        return xp.reshape(values_of(left, right), indices.shape)
    present = xp.reshape(indices >= 0, (-1,))
    values = where_present(present, values_of, left, right, is_traced=job.graph is not None)
    return xp.reshape(values, indices.shape)


def candidate_values(compute: Compute, job: Job, pairs: Pairs) -> Iterator[tuple[Block, Array, Array]]:
    """For each band of queries, the values and the rows of their candidates, as (batches, n, c).

    Rows ascend. A candidate that repeats another, is barred or is out of range is given as NaN and -1.
    """
    xp, (_, n, m), width = job.xp, pairs.extent, max(pairs.allow.candidates.shape[2], 1)
    height = min(job.max_memory // 2 // BYTES_A_CANDIDATE, MOST_CANDIDATES) // width
    for block in Whole(job, "all", pairs.extent).blocks(Extent(height // max(n, 1), height, m)):
        band = block.of(pairs)
        rows = xp.sort(xp.astype(band.allow.candidates, xp.int64, copy=False), axis=-1, stable=False)
        rows = xp.broadcast_to(rows, (length(block.batches), *rows.shape[1:]))
        before = xp.concat([xp.full_like(rows[..., :1], -1), rows[..., :-1]], axis=-1)
        rows = xp.where(
            band.allow.allowed_at(job, (rows > before) & (rows >= 0) & (rows < m), rows), rows, -1
        )
        yield block, values_at(compute, job.halved(), band, rows, padded=True), rows
        job.advance(length(block.batches) * length(block.queries) * m)
