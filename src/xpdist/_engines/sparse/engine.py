"""Matrices and searches of sparse rows, from tiles of queries against panels of the corpus."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import length, spans
from xpdist._engines.base import Engine
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Corpus, Filter, Pairs
from xpdist._engines.reductions.ranking import Hits, offsets_of
from xpdist._engines.reductions.store import mirrored
from xpdist._engines.reductions.threshold import Inside, check_hits
from xpdist._engines.reductions.top_k import Nearest
from xpdist._engines.sparse.pairs import redone, values_of
from xpdist._engines.sparse.rows import Sparse
from xpdist._engines.sparse.selection import Best, in_order
from xpdist._engines.sparse.sweep import BYTES_A_PAIR, Sweep, each, usable_threads

# Reading a pair's two rows costs about as much as this many values of a tile.
PAIR_COST = 500


class SparseEngine(Engine):
    """Rows are `SparseView`s, and the job's graph is for float64."""

    def __init__(self, name: str, sparse: Callable[[Job], Sparse]) -> None:
        self.name, self._sparse = name, sparse

    def run(self, job: Job, pairs: Pairs, reduction: Any) -> Any:
        """TRANSITIONAL"""
        x, y, corpus = pairs.x, pairs.y, pairs.corpus or Corpus(pairs.y)
        if reduction.name == "top_k":
            return Nearest(*self.nearest(job, x, corpus, reduction.k, pairs.allow))
        if reduction.name == "threshold":
            return Inside(*self.within(job, x, corpus, reduction.radius, pairs.allow))
        if pairs.kind == "listed":
            return self.pairs(job, x, y, pairs.numbers)
        if pairs.kind == "triangle":
            return self.condensed(job, x, reduction.out)
        return self.matrix(job, x, None if y is x else y, reduction.out)

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        sweep = Sweep(self._sparse(job), x, Corpus(x if y is None else y))
        result = np.empty((1, x.shape[1], sweep.y.shape[1]), job.dtype) if out is None else out

        def store(rows: slice, columns: slice, tile: Array) -> None:
            result[0, rows, columns] = sweep.repair(rows, columns, tile)

        sweep.run(store)
        # Weights are multiplied into one side, which alone keeps the arithmetic from being symmetric.
        if y is None and job.formula.symmetric and job.graph is not None and job.graph.feature_params:
            for rows in sweep.blocks:
                result[0, rows, rows] = mirrored(job, result[0, rows, rows])
                result[0, rows, : rows.start] = result[0, : rows.start, rows].T
        return result

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        sweep, n = Sweep(self._sparse(job), x, Corpus(x), upper=True), x.shape[1]
        result = np.empty((1, n * (n - 1) // 2), job.dtype) if out is None else out

        def store(rows: slice, columns: slice, tile: Array) -> None:
            for row, values in enumerate(sweep.repair(rows, columns, tile), rows.start):
                first, origin = max(row + 1, columns.start), row * (2 * n - row - 3) // 2 - 1
                result[0, origin + first : origin + max(columns.stop, first)] = values[
                    first - columns.start :
                ]

        sweep.run(store)
        return result

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        left, right = (np.arange(x.shape[0]),) * 2 if chosen is None else chosen
        if len(left) * PAIR_COST > (x.shape[0] + PAIR_COST) * (y.shape[0] + PAIR_COST):
            return self._picked(job, x[None, ...], y[None, ...], left, right)
        sparse, threads = self._sparse(job), usable_threads(job)

        def part(some: slice) -> Array:
            values = values_of(sparse, x, y, (left[some], right[some]), job.max_memory // threads // 2)
            job.advance(length(some))
            return values

        step = min(job.max_memory // threads // BYTES_A_PAIR, 2**11)
        return np.concatenate(each(part, spans(len(left), step), threads))

    def _picked(self, job: Job, x: Array, y: Array, left: Array, right: Array) -> Array:
        """Pairs that are so many that it is quicker to pick them from tiles."""
        sweep = Sweep(self._sparse(replace(job, advance=ignore_progress)), x, Corpus(y))
        values, by_query = np.empty(len(left), job.dtype), np.argsort(left, kind="stable")
        groups = np.split(
            by_query, np.searchsorted(left[by_query], [rows.stop for rows in sweep.blocks[:-1]])
        )
        asked = {
            rows.start: own[np.argsort(right[own])] for rows, own in zip(sweep.blocks, groups, strict=True)
        }
        indices = {start: right[own] for start, own in asked.items()}

        def pick(rows: slice, columns: slice, tile: Array) -> None:
            own = asked[rows.start][
                slice(*np.searchsorted(indices[rows.start], [columns.start, columns.stop]))
            ]
            values[own] = tile[left[own] - rows.start, right[own] - columns.start]
            job.advance(len(own))

        sweep.run(pick)
        doubtful = np.flatnonzero(np.isnan(values))
        values[doubtful] = redone(sweep.sparse, x, y, (left[doubtful], right[doubtful]), sweep.room)
        return values

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        sweep, shape = Sweep(self._sparse(job), x, corpus), (1, x.shape[1], k)
        best = {rows.start: Best(length(rows), k, job.dtype) for rows in sweep.blocks}

        def select(rows: slice, columns: slice, tile: Array) -> None:
            chosen = best[rows.start].candidates(tile, _allowed(job, allow, rows, columns))
            best[rows.start].add(sweep.hits(rows, columns, tile, chosen))

        sweep.run(select)
        values, indices = np.full(shape, np.nan, job.dtype), np.full(shape, -1, np.int64)
        for rows in sweep.blocks:
            best.pop(rows.start).write(values[0, rows], indices[0, rows])
        return values, indices

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        sweep = Sweep(self._sparse(job), x, corpus)
        found: dict[int, list[Hits]] = {rows.start: [] for rows in sweep.blocks}
        counts = dict.fromkeys(found, 0)

        def select(rows: slice, columns: slice, tile: Array) -> None:
            chosen, allowed = ~(tile > radius), _allowed(job, allow, rows, columns)
            hits = sweep.hits(rows, columns, tile, chosen if allowed is None else chosen & allowed)
            inside = hits.values <= radius
            found[rows.start].append(Hits(hits.queries[inside] + rows.start, *(f[inside] for f in hits[1:])))
            counts[rows.start] += int(np.count_nonzero(inside))
            check_hits(job, sum(counts.values()))

        sweep.run(select)
        ordered = each(lambda rows: in_order(found.pop(rows.start)), sweep.blocks, usable_threads(job))
        queries, indices, values = map(np.concatenate, zip(*ordered, strict=True))
        return values, indices, offsets_of(np, queries, x.shape[1])


def _allowed(job: Job, allow: Filter, rows: slice, columns: slice) -> Array | None:
    window = allow.window(rows, columns)
    if window.diagonal is not None and not -length(rows) < window.diagonal < length(columns):
        window = Filter(window.mask, window.labels)
    return window.allowed(job, length(rows), length(columns))[0] if window.is_active else None
