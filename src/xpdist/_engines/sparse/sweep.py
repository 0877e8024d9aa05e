"""The plans of the sparse engine, and the loop over tiles that its three reducers share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div, length
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.sparse import tuning
from xpdist._engines.sparse.listed import ListedPairs, row_spans
from xpdist._engines.sparse.producer import PreparedCsr, SparseProducer
from xpdist._llvm.parallel import parallel_map


class SparsePlan(NamedTuple):
    method: Literal["inverted index", "pair by pair"]
    panel_rows: int


def estimates(problem: Problem) -> dict[SparsePlan, float]:
    """A problem does not say how many values are stored, so these seconds are for rows of a usual length."""
    single, seconds = tuning.SINGLE_PAIR_COST, tuning.TILE_PAIR_SECONDS
    tiles = (problem.x_shape[-2] + single) * (problem.y_shape[-2] + single) * seconds
    alone = {SparsePlan("pair by pair", 0): problem.n * single * seconds} if problem.kind == "listed" else {}
    usual, small = (SparsePlan("inverted index", rows) for rows in tuning.PANEL_ROWS)
    return {**alone, usual: tiles, small: math.inf}


def producer_for(problem: Problem, job: Job) -> SparseProducer:
    if problem.engine.machine is None:
        return SparseProducer(job)
    # This import loads LLVM, which the portable engine must do without.
    from xpdist._engines.sparse.compiled import CompiledProducer

    return CompiledProducer(problem.engine.machine, job)


def usable_threads(job: Job) -> int:
    return max(min(job.threads, job.max_memory // tuning.BYTES_A_THREAD), 1)


class TileHits(NamedTuple):
    queries: Array
    """They count from the first of the band."""
    values: Array
    indices: Array


@dataclass
class _Panel:
    """Some corpus rows, inverted for each expansion. The compensated one is made when a tile needs it."""

    columns: slice
    plain: Any
    compensated: Any = None


class Sweep:
    """One call's tiles. A task is a band of queries, which gets its tiles in the order of the corpus."""

    def __init__(self, problem: Problem, plan: SparsePlan, job: Job, pairs: Pairs) -> None:
        self.job, self.pairs, self.producer = job, pairs, producer_for(problem, job)
        self._panel_rows, self._kept = plan.panel_rows, pairs.corpus is not None
        n, m, asked, stored = pairs.x.shape[-2], pairs.y.shape[-2], pairs.x.stored, pairs.y.stored
        work = asked + (0 if self._kept else stored) + n * m // 2
        self.threads = min(usable_threads(job), work // tuning.WORK_A_THREAD + 1)
        # A thread has this much for each of a panel, a tile, the pairs to recompute, and its queries.
        self.room = job.max_memory // self.threads // 4
        self._panel_values = tuning.KEPT_PANEL_VALUES if self._kept else tuning.PANEL_VALUES
        if not self._kept and 4 * asked < stored:
            self.producer.only_for(pairs.x.features())
        width = min(plan.panel_rows, m, self._panel_values * m // max(stored, 1))
        tallest = max(min(tuning.TILE_PAIRS, self.room // tuning.BYTES_A_PAIR) // max(width, 1), 1)
        # Each thread gets the same number of bands.
        count = ceil_div(max(n, 1), tallest * self.threads) * self.threads
        self.bands = list(row_spans(pairs.x.ends(), ceil_div(n, count), self.room)) or [slice(0, 0)]
        self._queries: dict[int, PreparedCsr] = {}
        self._keeps_queries = (asked + 2 * n) * tuning.BYTES_A_VALUE <= job.max_memory // 2

    def run(self, consume: Callable[[slice, slice, Array], None]) -> None:
        """Calls ``consume(rows, columns, tile)``. A tile has NaN for the pairs that must be recomputed."""
        producer, corpus, size = self.producer, self.pairs.corpus, self._panel_values * tuning.BYTES_A_VALUE
        cuts = row_spans(self.pairs.y.ends(), self._panel_rows, size if self._kept else min(self.room, size))

        def panel_of(columns: slice) -> _Panel:
            return _Panel(columns, self._inverted(producer, columns))

        def visit(rows: slice) -> None:
            queries = self._queries.get(rows.start) or self._prepared(producer, rows)
            if self._keeps_queries:
                self._queries[rows.start] = queries
            for panel in panels:
                if self.pairs.kind != "triangle" or panel.columns.stop > rows.start:
                    consume(rows, panel.columns, self._tile(rows, queries, panel))
                    self.job.advance(length(rows) * length(panel.columns))

        if self._kept and corpus is not None:
            key = type(producer).__name__, producer.expansion, self._panel_rows
            panels = corpus.derived(key, lambda: parallel_map(panel_of, cuts, self.threads))
            parallel_map(visit, self.bands, self.threads)
            return
        while panels := parallel_map(panel_of, itertools.islice(cuts, self.threads), self.threads):
            parallel_map(visit, self.bands, self.threads)
            panels.clear()

    def _prepared(self, producer: SparseProducer, rows: slice) -> PreparedCsr:
        return producer.prepared(producer.expansion.a, self.pairs.x.read(rows))

    def _inverted(self, producer: SparseProducer, columns: slice) -> Any:
        rows = producer.prepared(producer.expansion.b, self.pairs.y.read(columns))
        return producer.inverted(rows, self._kept)

    def _tile(self, rows: slice, queries: PreparedCsr, panel: _Panel) -> Array:
        """If many pairs must be recomputed, a compensated tile gives them the same values more quickly."""
        tile, step = self.producer.tile(queries, panel.plain), tuning.SAMPLE_STEP
        flagged = np.count_nonzero(np.isnan(tile.ravel()[::step])) * step
        # A few for each query are usual, such as the query itself.
        few = max(tile.size // tuning.COMPENSATED_PAIR_COST, 4 * len(tile), 4 * step)
        if flagged > few and (careful := self.producer.compensated) is not None:
            if panel.compensated is None:
                panel.compensated = self._inverted(careful, panel.columns)
            again = careful.tile(self._prepared(careful, rows), panel.compensated)
            np.copyto(tile, again, where=np.isnan(tile))
        return tile

    def recompute(self, values: Array, left: Array, right: Array) -> Array:
        """Replaces each NaN among the `values` of the queries `left` with the corpus rows `right`."""
        listed = ListedPairs(self.pairs.x, self.pairs.y, left, right, self.room)
        return listed.recompute(values, self.producer)

    def hits(self, rows: slice, columns: slice, tile: Array, chosen: Array) -> TileHits:
        """The pairs at the `chosen` places of a tile, with their final values."""
        places = np.flatnonzero(chosen)
        queries, indices = np.divmod(places, tile.shape[1])
        indices += columns.start
        return TileHits(queries, self.recompute(tile.ravel()[places], queries + rows.start, indices), indices)

    def allowed(self, rows: slice, columns: slice) -> Array | None:
        """Which pairs of a tile the call's filter allows, or None if it allows all."""
        window = self.pairs.allow.window(rows, columns)
        if window.diagonal is not None and not -length(rows) < window.diagonal < length(columns):
            window = window._replace(diagonal=None)
        return window.allowed(self.job, length(rows), length(columns))[0] if window.is_active else None
