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
# Long lists of candidates ascend together, so the queries of a band take turns: each corpus row is then
# still in the cache for the next query that needs it. These are the least such length and the band's height.
LONG_LIST, QUERIES_IN_TURN = 128, 1024


def listed_values(compute: Compute, job: Job, x: Array, y: Array, left: Array, right: Array) -> Array:
    """The exact values of some rows of `x` with some of `y`. They do not count as progress."""
    if left.shape[0] == 0 and not job.tracked:
        return job.xp.empty((0,), dtype=job.real, device=job.device)
    job = job if job.advance is ignore_progress else replace(job, advance=ignore_progress)
    # The backward pass trusts these numbers, and a search gives them to its caller, who may change them.
    right = job.xp.asarray(right, copy=True) if job.tracked else right
    return compute(job, Pairs("listed", x, y, numbers=(contiguous(left), contiguous(right))), STORE)


def where_present(
    present: Array, values_of: Callable[[Array, Array], Array], left: Array, right: Array, *, is_traced: bool
) -> Array:
    """``values_of(left, right)`` for flat row numbers, with NaN and no gradient where not `present`.

    The numbers of an absent pair must be in range too, as computing it may be quicker than leaving it out.
    """
    xp = namespace(present)
    absent = present.shape[0] - int(xp.count_nonzero(present)) if is_cheap_to_read(present) else None
    if absent == 0:
        return values_of(left, right)
    if (is_traced or not is_writable(xp)) and (absent is None or 8 * absent < present.shape[0]):
        # No shape here depends on the rows, so this suits vmap and jit, and needs no wait for a GPU.
        return xp.where(present, values_of(left, right), math.nan)
    # An absent pair is not computed at all: a stand-in row could carry NaN into torch's own gradient.
    values = values_of(left[present], right[present])
    values = xp.concat([xp.full((1,), math.nan, dtype=values.dtype, device=device_of(present)), values])
    counted = xp.astype(present, xp.int64)
    return xp.take(values, xp.cumulative_sum(counted) * counted)


def values_at(compute: Compute, job: Job, pairs: Pairs, indices: Array, *, padded: bool) -> Array:
    """The exact values of each query with its `indices` (batches, n, k). If `padded`, -1 gives NaN."""
    xp, x, y, (batches, n, k) = job.xp, pairs.x, pairs.y, indices.shape
    batch = xp.arange(batches, dtype=xp.int64, device=job.device)[:, None, None]
    query = xp.arange(n, dtype=xp.int64, device=job.device)[:, None] + batch * (n * (x.shape[0] > 1))
    in_turn = k >= LONG_LIST and n <= QUERIES_IN_TURN

    def flat(numbers: Array) -> Array:
        numbers = xp.broadcast_to(numbers, indices.shape)
        return xp.reshape(numbers.mT if in_turn else numbers, (-1,))

    rows = xp.where(indices < 0, 0, indices) if padded else indices
    left, right = flat(query), flat(rows + batch * y.shape[1] if y.shape[0] > 1 else rows)
    x, y = (xp.reshape(rows, (rows.shape[0] * rows.shape[1], rows.shape[2])) for rows in (x, y))
    right, values_of = xp.astype(right, xp.int64, copy=False), partial(listed_values, compute, job, x, y)
    if padded:
        values = where_present(flat(indices >= 0), values_of, left, right, is_traced=job.graph is not None)
    else:
        values = values_of(left, right)
    return (
        contiguous(xp.reshape(values, (batches, k, n)).mT) if in_turn else xp.reshape(values, indices.shape)
    )


def candidate_values(compute: Compute, job: Job, pairs: Pairs) -> Iterator[tuple[Block, Array, Array]]:
    """For each band of queries, the values and the rows of their candidates, as (batches, n, c).

    Rows ascend, and may be int32. A candidate that is repeated, barred or out of range gives NaN and -1.
    """
    xp, (_, n, m), width = job.xp, pairs.extent, pairs.allow.candidates.shape[2]
    height = job.max_memory // 2 // (BYTES_A_CANDIDATE * width)
    height = min(height, QUERIES_IN_TURN) if width >= LONG_LIST else height
    for block in Whole(job, "all", pairs.extent).blocks(Extent(height // max(n, 1), height, m)):
        band = block.of(pairs)
        given = band.allow.candidates
        # Narrow integers halve the time of all that follows. Whatever is out of range stays so.
        rows = xp.astype(xp.clip(given, -1, m), xp.int32 if m < 2**31 else xp.int64)
        rows = xp.broadcast_to(xp.sort(rows, axis=-1, stable=False), (length(block.batches), *rows.shape[1:]))
        is_new = xp.concat([rows[..., :1] >= 0, rows[..., 1:] > rows[..., :-1]], axis=-1)
        rows = xp.where(band.allow.allowed_at(job, is_new & (rows < m), rows), rows, -1)
        yield block, values_at(compute, job.halved(), band, rows, padded=True), rows
        job.advance(length(block.batches) * length(block.queries) * m)
