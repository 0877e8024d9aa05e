"""TRANSITIONAL"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from xpdist._base.arrays import Array, Namespace, is_writable
from xpdist._base.spans import concatenated, length, spans
from xpdist._engines.job import Job
from xpdist._engines.pairs import NO_FILTER, Filter, Pairs
from xpdist._engines.reductions.ranking import best_first, by_query_then_value, owners, reordered
from xpdist._engines.reductions.store import _above, listed_values, mirrored
from xpdist._engines.reductions.top_k import values_at

Tile = Callable[[slice, slice], Array]
"""The values (batches, rows, columns) for some rows of x and some rows of y."""


def assemble(
    job: Job,
    tile: Tile,
    shape: tuple[int, int, int],
    steps: tuple[int, int],
    *,
    symmetric: bool,
    out: Array | None,
) -> Array:
    """A matrix from its tiles. If it is `symmetric`, the lower triangle is a copy of the upper."""
    _, n, m = shape
    height, width = (min(steps),) * 2 if symmetric else steps
    if out is None and (job.tracked or not is_writable(job.xp) or (height >= n and width >= m)):
        bands = [[tile(rows, columns) for columns in spans(m, width)] for rows in spans(n, height)]
        whole = concatenated(job.xp, [concatenated(job.xp, band, axis=2) for band in bands], axis=1)
        return mirrored(job, whole) if symmetric else whole
    out = job.xp.empty(shape, dtype=job.real, device=job.device) if out is None else out
    for rows in spans(n, height):
        for columns in spans(m, width, rows.start if symmetric else 0):
            values = tile(rows, columns)
            out[:, rows, columns] = mirrored(job, values) if symmetric and rows == columns else values
            if symmetric and rows != columns:
                out[:, columns, rows] = values.mT
    return out


def assemble_condensed(job: Job, tile: Tile, shape: tuple[int, int], width: int, out: Array | None) -> Array:
    """The upper triangle of (batches, n, n), row by row, from tiles that are at most `width` on a side."""
    xp, (batches, n) = job.xp, shape
    # A band of rows is held with the places of its entries, and the steps that lead to them.
    height = min(job.max_memory // max(batches * n * 48, 1), width, max(n // 8, 64))

    def band(rows: slice) -> Array:
        values = concatenated(
            job.xp, [tile(rows, columns) for columns in spans(n, width, rows.start)], axis=2
        )
        own = xp.arange(length(rows), device=job.device)
        # Row r of the band starts (r + 1) * (r + 2) / 2 places later in the square than in the triangle.
        ends = (own + 1) * (values.shape[2] - 1) - own * (own + 1) // 2
        places = xp.arange(_above(n, rows.stop) - _above(n, rows.start), device=job.device)
        row = xp.searchsorted(ends, places, side="right")
        flat = xp.reshape(values, (batches, values.shape[1] * values.shape[2]))
        return xp.take(flat, places + (row + 1) * (row + 2) // 2, axis=1)

    if out is None and (job.tracked or not is_writable(xp)):
        return concatenated(job.xp, [band(rows) for rows in spans(n, height)], axis=1)
    out = xp.empty((batches, _above(n, n)), dtype=job.real, device=job.device) if out is None else out
    for rows in spans(n, height):
        out[:, _above(n, rows.start) : _above(n, rows.stop)] = band(rows)
    return out


def merge_nearest(xp: Namespace, k: int, *lists: Sequence[Array]) -> tuple[Array, ...]:
    """The k best of several (values, indices, ...) lists, which are given from lower indices to higher."""
    joined = [xp.concat(parts, axis=-1) for parts in zip(*lists, strict=True)]
    order = best_first(xp, joined[0], joined[1])
    return reordered(xp, order[..., : min(k, order.shape[-1])], *joined)


def shifted(xp: Namespace, indices: Array, first: int) -> Array:
    """Indices within a block as indices in the corpus. -1 stays."""
    return xp.where(indices < 0, indices, indices + first) if first else indices


def merge_matches(xp: Namespace, parts: Sequence[Sequence[Array]]) -> tuple[Array, ...]:
    """One (values, indices, offsets, ...) from those of the same queries, from lower indices to higher."""
    if len(parts) == 1:
        return tuple(parts[0])
    queries = xp.concat([owners(xp, part[2], part[0].shape[0]) for part in parts])
    values, indices, offsets, *others = zip(*parts, strict=True)
    fields = [xp.concat(field) for field in (values, indices, *others)]
    fields = list(reordered(xp, by_query_then_value(xp, queries, fields[0]), *fields))
    return fields[0], fields[1], sum(offsets[1:], offsets[0]), *fields[2:]


def stack_matches(xp: Namespace, parts: Sequence[Sequence[Array]]) -> tuple[Array, Array, Array]:
    """One (values, indices, offsets) from those of consecutive blocks of queries."""
    values, indices, offsets = zip(*parts, strict=True)
    if len(parts) == 1:
        return values[0], indices[0], offsets[0]
    before = itertools.accumulate(earlier.shape[0] for earlier in values)
    ends = [offsets[0], *(later[1:] + count for later, count in zip(offsets[1:], before, strict=False))]
    return xp.concat(values), xp.concat(indices), xp.concat(ends)


def exact_pairs(engine, job, x, y, left, right):
    return listed_values(lambda job, p, _: engine.pairs(job, p.x, p.y, p.numbers), job, x, y, left, right)


def old_values_at(engine, job, x, y, indices, *, padded):
    pairs = Pairs("all", x, y, Filter(diagonal=0) if padded else NO_FILTER)
    return values_at(lambda job, p, _: engine.pairs(job, p.x, p.y, p.numbers), job, pairs, indices)
