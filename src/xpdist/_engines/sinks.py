"""Condensed matrices and searches for any engine, from its matrix tiles and its exact pairs."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from xpdist._base.arrays import Array, contiguous
from xpdist._base.capacity import check_hits
from xpdist._base.spans import Tile, assemble_condensed, concatenated, length, spans
from xpdist._engines.job import Filter, Job, ignore_progress
from xpdist._engines.ranking import (
    Hits,
    best_first,
    by_query_then_value,
    merge_nearest,
    offsets_of,
    reordered,
)

if TYPE_CHECKING:
    from xpdist._engines.base import Engine

# Sorting a tile holds each value with its index, its order and their copies.
BYTES_A_SORTED_PAIR = 96
# Ten times the error that a matrix is allowed, so that no pair within a bound is passed over.
TILE_ERROR = {"float32": 1e-3, "float64": 1e-9}


def _tiles(engine: Engine, job: Job, x: Array, y: Array) -> Tile:
    half = replace(job, max_memory=job.max_memory // 2 + 1)
    return lambda rows, columns: engine.matrix(half, contiguous(x[:, rows, :]), contiguous(y[:, columns, :]))


def _search_steps(job: Job, x: Array, y: Array, least_columns: int) -> tuple[int, int]:
    batches = max(x.shape[0], y.shape[0], 1)
    pairs = max(min(job.max_memory // 2 // BYTES_A_SORTED_PAIR, 2**24) // batches, 1)
    columns = min(max(pairs // max(min(x.shape[1], 256), 1), math.isqrt(pairs), least_columns), y.shape[1])
    return pairs // max(columns, 1), columns


def condensed(engine: Engine, job: Job, x: Array, out: Array | None) -> Array:
    half = replace(job, max_memory=job.max_memory // 2 + 1)
    return assemble_condensed(half, _tiles(engine, job, x, x), x.shape[:2], x.shape[1], out)


def values_at(engine: Engine, job: Job, x: Array, y: Array, indices: Array, *, padded: bool) -> Array:
    """The exact values of each query with its `indices` (batches, n, k). Where one is -1, NaN."""
    xp, (batches, n, _) = job.xp, indices.shape
    batch = xp.arange(batches, dtype=xp.int64, device=job.device)[:, None, None]
    query = xp.arange(n, dtype=xp.int64, device=job.device)[:, None] + batch * (n * (x.shape[0] > 1))
    left = xp.reshape(xp.broadcast_to(query, indices.shape), (-1,))
    right = xp.reshape(indices + batch * (y.shape[1] * (y.shape[0] > 1)), (-1,))
    x, y = (xp.reshape(rows, (rows.shape[0] * rows.shape[1], rows.shape[2])) for rows in (x, y))
    if not padded:
        return xp.reshape(exact_pairs(engine, job, x, y, left, right), indices.shape)
    if job.tracked and job.graph is not None:
        # No shape here depends on the rows, so this suits vmap and needs no wait for a GPU.
        values = exact_pairs(engine, job, x, y, left, xp.clip(right, 0, None))
        return xp.where(indices >= 0, xp.reshape(values, indices.shape), math.nan)
    # A padded place is not computed at all: a stand-in row could carry NaN into torch's own gradient.
    found = xp.reshape(indices >= 0, (-1,))
    values = exact_pairs(engine, job, x, y, left[found], right[found])
    values = xp.concat([xp.full((1,), math.nan, dtype=job.real, device=job.device), values])
    places = xp.cumulative_sum(xp.astype(found, xp.int64)) * xp.astype(found, xp.int64)
    return xp.reshape(xp.take(values, places), indices.shape)


def exact_pairs(engine: Engine, job: Job, x: Array, y: Array, left: Array, right: Array) -> Array:
    if left.shape[0] == 0 and not job.tracked:
        return job.xp.empty((0,), dtype=job.real, device=job.device)
    return engine.pairs(replace(job, advance=ignore_progress), x, y, (contiguous(left), contiguous(right)))


def nearest(engine: Engine, job: Job, x: Array, y: Array, k: int, allow: Filter) -> tuple[Array, Array]:
    xp, tile = job.xp, _tiles(engine, job, x, y)
    height, width = _search_steps(job, x, y, k)

    def search(rows: slice) -> tuple[Array, ...]:
        best: list[tuple[Array, ...]] = []
        for columns in spans(y.shape[1], width):
            values = tile(rows, columns)
            allowed = allow.window(rows, columns).allowed(job, length(rows), length(columns))
            indices = xp.arange(columns.start, columns.stop, dtype=xp.int64, device=job.device)
            indices = xp.broadcast_to(xp.where(allowed, indices, -1), values.shape)
            best = [merge_nearest(xp, k, *best, (xp.where(allowed, values, math.nan), indices))]
        indices = xp.sort(best[0][1], axis=-1)
        queries = contiguous(x[:, rows, :])
        values = values_at(engine, job, queries, y, indices, padded=allow.is_active)
        return reordered(xp, best_first(xp, values, indices), values, indices)

    values, indices = zip(*map(search, spans(x.shape[1], height)), strict=True)
    return concatenated(job.xp, values, axis=1), concatenated(job.xp, indices, axis=1)


def within(
    engine: Engine, job: Job, x: Array, y: Array, radius: float, allow: Filter
) -> tuple[Array, Array, Array]:
    xp, tile, n = job.xp, _tiles(engine, job, x, y), x.shape[1]
    height, width = _search_steps(job, x, y, 1)
    loose = radius + TILE_ERROR[job.dtype] * (abs(radius) + 0.01) if math.isfinite(radius) else radius
    # CuPy warns of a number that the dtype cannot hold.
    loose = loose if loose <= float(xp.finfo(job.real).max) else math.inf
    found: list[Hits] = []
    count = seen = 0
    for rows in spans(n, height):
        for columns in spans(y.shape[1], width):
            allowed = allow.window(rows, columns).allowed(job, length(rows), length(columns))
            _, queries, indices = xp.nonzero((tile(rows, columns) <= loose) & allowed)
            queries = xp.astype(queries, xp.int64) + rows.start
            indices = xp.astype(indices, xp.int64) + columns.start
            values = exact_pairs(engine, job, x[0, ...], y[0, ...], queries, indices)
            inside = values <= radius
            found.append(Hits(queries[inside], indices[inside], values[inside]))
            count += found[-1].values.shape[0]
        seen += length(rows)
        check_hits(job, count, seen / max(n, 1))
    queries, indices, values = (concatenated(job.xp, parts) for parts in zip(*found, strict=True))
    queries, indices, values = reordered(
        xp, by_query_then_value(xp, queries, values), queries, indices, values
    )
    return values, indices, offsets_of(xp, queries, n)
