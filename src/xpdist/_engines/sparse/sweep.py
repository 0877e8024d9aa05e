"""Tiles of blocks of queries against panels of the corpus, shared among threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from xpdist._base.arrays import Array, anywhere
from xpdist._base.spans import length
from xpdist._base.sparse_view import SparseView
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus
from xpdist._engines.reductions.ranking import Hits
from xpdist._engines.sparse.pairs import redone
from xpdist._engines.sparse.rows import BYTES_A_VALUE, Prepared, Sparse, runs
from xpdist._llvm.parallel import share

T = TypeVar("T")
R = TypeVar("R")
Consumer = Callable[[slice, slice, Array], None]

# A query's totals with one panel stay in the cache, and a tile is large enough to hide Python's part in it.
PANEL_ROWS, TILE_PAIRS = 4096, 2**19
# So many values are inverted within the cache. Those of an index are inverted once, for every search.
PANEL_VALUES, KEPT_PANEL_VALUES = 2**18, 2**20
# The most that choosing among a tile's values holds for each of them.
BYTES_A_PAIR = 96
# With less memory than this, a further thread would only make the pieces too small.
BYTES_A_THREAD = 2**22
# The stored values, or half of the pairs, that make it worth waking one.
WORK_A_THREAD = 2**16
# Compensating one pair on its own costs about as much as this many pairs of a compensated tile.
LONE_PAIR_COST = 256
# One value of a tile in so many is read to estimate how many are in doubt.
SAMPLE_STEP = 61


def usable_threads(job: Job) -> int:
    return max(min(job.threads, job.max_memory // BYTES_A_THREAD), 1)


def each(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    tasks = list(enumerate(items))
    if len(tasks) == 1:
        return [work(tasks[0][1])]

    def take(drawn: Iterator[tuple[int, T]]) -> dict[int, R]:
        with np.errstate(all="ignore"):
            return {place: work(item) for place, item in drawn}

    done = dict(pair for part in share(take, tasks, min(threads, len(tasks))) for pair in part.items())
    return [done[place] for place, _ in tasks]


@dataclass
class _Panel:
    """Some corpus rows, inverted for each expansion. The compensated one is made when a tile needs it."""

    columns: slice
    plain: Any
    compensated: Any = None


class Sweep:
    """Shows each block of queries its tiles, from the first corpus row to the last."""

    def __init__(self, sparse: Sparse, x: SparseView, corpus: Corpus, *, upper: bool = False) -> None:
        self.upper = upper
        """Whether only the tiles that reach above the diagonal are shown."""
        self.job, self.sparse, self.x, self.y, self.corpus = sparse.job, sparse, x, corpus.rows, corpus
        (n, asked), (m, stored) = ((view.shape[1], view.stored) for view in (x, self.y))
        work = asked + (0 if corpus.keep else stored) + n * m // 2
        self.threads = min(usable_threads(self.job), work // WORK_A_THREAD + 1)
        # A thread holds a panel, a tile and pairs to redo, and the rest is for the queries.
        self.room = self.job.max_memory // self.threads // 4
        self._panel_values = KEPT_PANEL_VALUES if corpus.keep else PANEL_VALUES
        if not corpus.keep and 4 * asked < stored:
            sparse.only_for(x.features())
        width = min(PANEL_ROWS, m, self._panel_values * m // max(stored, 1))
        tallest = max(min(TILE_PAIRS, self.room // BYTES_A_PAIR) // max(width, 1), 1)
        # Each thread gets the same number of blocks.
        count = math.ceil(max(n, 1) / (tallest * self.threads)) * self.threads
        self.blocks = list(runs(x.ends(), math.ceil(n / count), self.room))
        self._queries: dict[int, Prepared] = {}
        self._keeps_queries = (asked + 2 * n) * BYTES_A_VALUE <= self.job.max_memory // 2

    def _inverted(self, sparse: Sparse, columns: slice) -> Any:
        return sparse.inverted(sparse.prepared(sparse.expansion.b, self.y.read(columns)), self.corpus.keep)

    def _panel(self, columns: slice) -> _Panel:
        return _Panel(columns, self._inverted(self.sparse, columns))

    def _tile(self, rows: slice, queries: Prepared, panel: _Panel) -> Array:
        """If many pairs are in doubt, they get here the values that `redone` would give them one by one."""
        tile = self.sparse.tile(queries, panel.plain)
        doubtful = np.count_nonzero(np.isnan(tile.ravel()[::SAMPLE_STEP])) * SAMPLE_STEP
        # A few for each query are usual, such as the query itself.
        few = max(tile.size // LONE_PAIR_COST, 4 * len(tile), 4 * SAMPLE_STEP)
        if doubtful > few and (compensated := self.sparse.compensated) is not None:
            if panel.compensated is None:
                panel.compensated = self._inverted(compensated, panel.columns)
            queries = compensated.prepared(compensated.expansion.a, self.x.read(rows))
            np.copyto(tile, compensated.tile(queries, panel.compensated), where=np.isnan(tile))
        return tile

    def run(self, consume: Consumer) -> None:
        size = self._panel_values * BYTES_A_VALUE
        if self.corpus.keep:
            cuts, key = runs(self.y.ends(), PANEL_ROWS, size), (type(self.sparse), self.sparse.expansion)
            self._show(consume, self.corpus.derived(key, lambda: each(self._panel, cuts, self.threads)))
            return
        cuts = runs(self.y.ends(), PANEL_ROWS, min(self.room, size))
        while wave := list(itertools.islice(cuts, self.threads)):
            self._show(consume, each(self._panel, wave, self.threads))

    def _show(self, consume: Consumer, panels: list[_Panel]) -> None:
        def visit(rows: slice) -> None:
            queries = self._queries.get(rows.start)
            if queries is None:
                queries = self.sparse.prepared(self.sparse.expansion.a, self.x.read(rows))
                if self._keeps_queries:
                    self._queries[rows.start] = queries
            for panel in panels:
                if self.upper and panel.columns.stop <= rows.start:
                    continue
                consume(rows, panel.columns, self._tile(rows, queries, panel))
                self.job.advance(length(rows) * length(panel.columns))

        each(visit, self.blocks, self.threads)

    def repair(self, rows: slice, columns: slice, tile: Array) -> Array:
        """`tile` with all of its values final."""
        if anywhere(doubtful := np.isnan(tile)):
            hits = self.hits(rows, columns, tile, doubtful)
            tile[hits.queries, hits.indices - columns.start] = hits.values
        return tile

    def hits(self, rows: slice, columns: slice, tile: Array, chosen: Array) -> Hits:
        """The final values at the `chosen` places. Queries count from the tile's first."""
        places = np.flatnonzero(chosen)
        queries, indices = np.divmod(places, tile.shape[1])
        indices, values = indices + columns.start, tile.ravel()[places]
        if (doubtful := np.flatnonzero(np.isnan(values))).size:
            pairs = queries[doubtful] + rows.start, indices[doubtful]
            values[doubtful] = redone(self.sparse, self.x, self.y, pairs, self.room)
        return Hits(queries, indices, values)
