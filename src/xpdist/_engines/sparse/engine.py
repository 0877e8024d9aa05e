"""Matrices and searches of sparse rows, from tiles of queries against panels of the corpus."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from xpdist._arrays import Array
from xpdist._engines.base import Engine
from xpdist._engines.capacity import check_hits
from xpdist._engines.cpu.pool import share
from xpdist._engines.job import Corpus, Filter, Job
from xpdist._engines.ranking import Hits, offsets_of
from xpdist._engines.sparse.pairs import redone, values_of
from xpdist._engines.sparse.panels import Panel, Queries, TileKernel, inverted
from xpdist._engines.sparse.rows import BYTES_A_VALUE, Sparse, runs
from xpdist._engines.sparse.selection import Best, in_order
from xpdist._engines.tiles import length, mirrored, spans
from xpdist._inputs.sparse import SparseView

T = TypeVar("T")
R = TypeVar("R")
Consumer = Callable[[slice, slice, Array], None]

# A query's totals with one panel stay in the cache, and a tile is large enough to hide Python's part in it.
PANEL_ROWS, PANEL_BYTES, TILE_PAIRS = 4096, 2**27, 2**20
# The most that choosing among a tile's values holds for each of them.
BYTES_A_PAIR = 96
# With less memory than this, a further thread would only make the pieces too small.
BYTES_A_THREAD = 2**22


class SparseEngine(Engine):
    """Rows are `SparseView`s, and the job's plan is for float64."""

    def __init__(self, name: str, kernel: TileKernel) -> None:
        self.name, self._kernel = name, kernel

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        sweep = _Sweep(job, self._kernel, x, Corpus(x if y is None else y))
        result = np.empty((1, x.shape[1], sweep.y.shape[1]), job.dtype) if out is None else out

        def store(rows: slice, columns: slice, tile: Array) -> None:
            hits = sweep.hits(rows, columns, tile, np.isnan(tile))
            tile[hits.queries, hits.indices - columns.start] = hits.values
            result[0, rows, columns] = tile

        sweep.run(store)
        # Weights are multiplied into one side, which alone keeps the arithmetic from being symmetric.
        if y is None and job.formula.symmetric and job.plan is not None and job.plan.columns:
            for rows in sweep.blocks:
                result[0, rows, rows] = mirrored(job, result[0, rows, rows])
                result[0, rows, : rows.start] = result[0, : rows.start, rows].T
        return result

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        left, right = (np.arange(x.shape[0]),) * 2 if chosen is None else chosen
        sparse, threads = Sparse(job), _threads(job)

        def part(some: slice) -> Array:
            values = values_of(sparse, x, y, (left[some], right[some]), job.max_memory // threads // 2)
            job.advance(length(some))
            return values

        step = min(job.max_memory // threads // BYTES_A_PAIR, 2**11)
        return np.concatenate(_each(part, spans(len(left), step), threads))

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        sweep, shape = _Sweep(job, self._kernel, x, corpus), (1, x.shape[1], k)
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
        sweep = _Sweep(job, self._kernel, x, corpus)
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
        ordered = _each(lambda rows: in_order(found.pop(rows.start)), sweep.blocks, _threads(job))
        queries, indices, values = map(np.concatenate, zip(*ordered, strict=True))
        return values, indices, offsets_of(np, queries, x.shape[1])


def _threads(job: Job) -> int:
    return max(min(job.threads, job.max_memory // BYTES_A_THREAD), 1)


def _each(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    tasks = list(enumerate(items))

    def take(drawn: Iterator[tuple[int, T]]) -> dict[int, R]:
        with np.errstate(all="ignore"):
            return {place: work(item) for place, item in drawn}

    done = dict(pair for part in share(take, tasks, min(threads, len(tasks))) for pair in part.items())
    return [done[place] for place, _ in tasks]


def _allowed(job: Job, allow: Filter, rows: slice, columns: slice) -> Array | None:
    window = allow.window(rows, columns)
    if window.diagonal is not None and not -length(rows) < window.diagonal < length(columns):
        window = Filter(window.mask, window.labels)
    return window.allowed(job, length(rows), length(columns))[0] if window.is_active else None


class _Sweep:
    """Shows each block of queries its tiles, from the first corpus row to the last."""

    def __init__(self, job: Job, kernel: TileKernel, x: SparseView, corpus: Corpus) -> None:
        self.job, self.kernel, self.sparse = job, kernel, Sparse(job)
        self.x, self.y, self.corpus, self.threads = x, corpus.rows, corpus, _threads(job)
        # A thread holds a panel, a tile and pairs to redo, and the rest is for the queries.
        self.room = job.max_memory // self.threads // 4
        width = min(PANEL_ROWS, self.y.shape[1])
        tallest = max(min(TILE_PAIRS, self.room // BYTES_A_PAIR) // max(width, 1), 1)
        # Each thread gets the same number of blocks.
        count = math.ceil(max(x.shape[1], 1) / (tallest * self.threads)) * self.threads
        self.blocks = list(runs(x.ends(), math.ceil(x.shape[1] / count), self.room))
        self._queries: dict[int, Queries] = {}
        stored = int(x.ends()[-1] - x.ends()[0]) + 2 * x.shape[1]
        self._keeps_queries = stored * BYTES_A_VALUE <= job.max_memory // 2

    def _panel(self, columns: slice) -> tuple[slice, Panel]:
        rows = self.sparse.prepared(self.sparse.expansion.b, self.y.read(columns))
        return columns, inverted(rows, self.y.shape[-1])

    def run(self, consume: Consumer) -> None:
        if self.corpus.keep:
            cuts = runs(self.y.ends(), PANEL_ROWS, PANEL_BYTES)
            key = self.sparse.expansion
            self._show(consume, self.corpus.derived(key, lambda: _each(self._panel, cuts, self.threads)))
            return
        cuts = runs(self.y.ends(), PANEL_ROWS, min(self.room, PANEL_BYTES))
        while wave := list(itertools.islice(cuts, self.threads)):
            self._show(consume, _each(self._panel, wave, self.threads))

    def _show(self, consume: Consumer, panels: list[tuple[slice, Panel]]) -> None:
        def visit(rows: slice) -> None:
            queries = self._queries.get(rows.start)
            if queries is None:
                queries = Queries.of(self.sparse.prepared(self.sparse.expansion.a, self.x.read(rows)))
                if self._keeps_queries:
                    self._queries[rows.start] = queries
            for columns, panel in panels:
                consume(rows, columns, self.kernel(self.sparse, queries, panel))
                self.job.advance(length(rows) * length(columns))

        _each(visit, self.blocks, self.threads)

    def hits(self, rows: slice, columns: slice, tile: Array, chosen: Array) -> Hits:
        """The final values at the `chosen` places. Queries count from the tile's first."""
        places = np.flatnonzero(chosen)
        queries, indices = np.divmod(places, tile.shape[1])
        indices, values = indices + columns.start, tile.ravel()[places]
        if (doubtful := np.flatnonzero(np.isnan(values))).size:
            pairs = queries[doubtful] + rows.start, indices[doubtful]
            values[doubtful] = redone(self.sparse, self.x, self.y, pairs, self.room)
        return Hits(queries, indices, values)
