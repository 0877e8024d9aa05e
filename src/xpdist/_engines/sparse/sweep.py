"""The plans of the sparse engine, and the loop over tiles that its three reducers share."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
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
        self._spans = None if pairs.allow.groups is None else pairs.allow.spans()
        count = n * m if self._spans is None else int(np.sum(self._spans[1] - self._spans[0]))
        if self._spans is not None and not self._kept:
            self._panel_rows = min(plan.panel_rows, max(count // max(2 * n, 1), tuning.GROUPED_PANEL_ROWS))
        work = asked + (0 if self._kept else stored) + count // 2
        self.threads = min(usable_threads(job), work // tuning.WORK_A_THREAD + 1)
        # A thread has this much for each of a panel, a tile, the pairs to recompute, and its queries.
        self.room = job.max_memory // self.threads // 4
        self._panel_values = tuning.KEPT_PANEL_VALUES if self._kept else tuning.PANEL_VALUES
        if not self._kept and 4 * asked < stored:
            self.producer.only_for(pairs.x.features())
        width = min(self._panel_rows, m, self._panel_values * m // max(stored, 1))
        tallest = max(min(tuning.TILE_PAIRS, self.room // tuning.BYTES_A_PAIR) // max(width, 1), 1)
        # Each thread gets the same number of bands.
        height = ceil_div(n, ceil_div(max(n, 1), tallest * self.threads) * self.threads)
        self.bands = list(self._bands(height, max(width, 1))) or [slice(0, 0)]
        self._queries: dict[int, PreparedCsr] = {}
        self._keeps_queries = (asked + 2 * n) * tuning.BYTES_A_VALUE <= job.max_memory // 2

    def _bands(self, height: int, width: int) -> Iterator[slice]:
        """The groups of a band's queries start within one panel's `width`, so the band needs few panels."""
        ends = self.pairs.x.ends()
        cuts = [] if self._spans is None else (np.flatnonzero(np.diff(self._spans[0] // width)) + 1).tolist()
        for top, bottom in itertools.pairwise([0, *cuts, len(ends) - 1]):
            for rows in row_spans(ends[top : bottom + 1], height, self.room):
                yield slice(top + rows.start, top + rows.stop)

    def _bands_for(self, columns: slice) -> list[slice]:
        """The bands whose groups may have any of these corpus rows."""
        if self._spans is None:
            return self.bands
        top = self._spans[1].searchsorted(columns.start, "right")
        bottom = self._spans[0].searchsorted(columns.stop, "left")
        first = bisect.bisect_right(self.bands, top, key=lambda rows: rows.stop)
        return self.bands[first : bisect.bisect_left(self.bands, bottom, key=lambda rows: rows.start)]

    def run(self, consume: Callable[[slice, slice, Array], None]) -> None:
        """Calls ``consume(rows, columns, tile)``. A tile has NaN for the pairs that must be recomputed."""
        producer, corpus, size = self.producer, self.pairs.corpus, self._panel_values * tuning.BYTES_A_VALUE
        cuts = row_spans(self.pairs.y.ends(), self._panel_rows, size if self._kept else min(self.room, size))

        def panel_of(columns: slice) -> _Panel:
            return _Panel(columns, self._inverted(producer, columns))

        def visit(rows: slice, panels: list[_Panel]) -> None:
            queries = self._queries.get(rows.start) or self._prepared(producer, rows)
            if self._keeps_queries:
                self._queries[rows.start] = queries
            for panel in panels:
                if self.pairs.kind != "triangle" or panel.columns.stop > rows.start:
                    consume(rows, panel.columns, self._tile(rows, queries, panel))
                    self.job.advance(length(rows) * length(panel.columns))

        def visit_all(panels: list[_Panel]) -> None:
            wanted: dict[int, tuple[slice, list[_Panel]]] = {}
            for panel in panels:
                for rows in self._bands_for(panel.columns):
                    wanted.setdefault(rows.start, (rows, []))[1].append(panel)
            parallel_map(lambda band: visit(*band), wanted.values(), self.threads)

        if self._kept and corpus is not None:
            key = type(producer).__name__, producer.expansion, self._panel_rows
            visit_all(corpus.derived(key, lambda: parallel_map(panel_of, cuts, self.threads)))
            return
        needed = filter(self._bands_for, cuts)
        while panels := parallel_map(panel_of, itertools.islice(needed, self.threads), self.threads):
            visit_all(panels)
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
