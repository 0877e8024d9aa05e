"""The work of an aggregate, and how it is cut into bands of queries and parts of the corpus.

The order in which a query's terms are added follows from the parts and blocks, so the threads play no part
in choosing those. They do decide the height of a band, on which no result depends.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.aggregate.bands import aggregate_kernel
from xpdist._engines.cpu.kernels.aggregate.call import MOST_FOLDED, StripScratch
from xpdist._engines.cpu.kernels.aggregate.folds import Fold, totals_of
from xpdist._engines.cpu.kernels.aggregate.strips import StripTiles
from xpdist._engines.cpu.kernels.matrix.tiled import tile_shape
from xpdist._engines.cpu.kernels.printer import SUM_CHUNK
from xpdist._engines.cpu.kernels.program import cost
from xpdist._engines.cpu.kernels.tiles.loops import band_bytes
from xpdist._engines.cpu.store_tasks import Matrix
from xpdist._engines.cpu.tasks import is_short, native_threads_for, scheduled, task_pairs, task_size
from xpdist._engines.pairs import NO_FILTER_FORM
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.aggregate import AggregateForm
from xpdist._engines.reductions.partial import Labels
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, ROW_B, substitute
from xpdist._ir.tiling import split
from xpdist._llvm.native import Scratch
from xpdist._llvm.parallel import parallel_map, share
from xpdist._llvm.values import F64

Advance = Callable[[int], object]


def _typical_matrix(problem: Problem) -> Matrix:
    """The corpus rows of a typical group with its queries, in the order in which a strip has them."""
    assert problem.graph is not None
    graph, sizes = problem.graph if problem.symmetric else _swapped(problem.graph), problem.blocks
    n, m = (problem.n, problem.m) if sizes is None else (min(sizes.queries, problem.n), sizes.rows)
    return Matrix(
        problem._replace(graph=graph, x_shape=(1, m, problem.d), y_shape=(1, n, problem.d), same=False)
    )


@lru_cache(maxsize=256)
def _swapped(graph: Graph) -> Graph:
    """The graph that takes its two rows in the other order."""
    roots = graph.definition, graph.fast_path, graph.recompute
    exact, fast, flag = (root and substitute(root, {ROW_A: ROW_B, ROW_B: ROW_A}) for root in roots)
    assert exact is not None
    assert fast is not None
    return replace(graph, definition=exact, fast_path=fast, recompute=flag, tiling=split(fast, flag))


class Part(NamedTuple):
    """Some corpus rows, which have only some of the labels, and where their results go."""

    left: int
    right: int
    first_label: int
    last_label: int
    slot: int


class Aggregation:
    """An aggregate whose values come from tiles, if it wants those and can have them, or else from pairs."""

    def __init__(self, problem: Problem, wants_tiles: bool) -> None:
        matrix = _typical_matrix(problem)
        self.problem, self.program, (_, self._reach, self._together) = problem, matrix.program, matrix.extent
        self.batches, self.n, self.m = problem.batches, problem.n, problem.m
        self.form = cast(AggregateForm, problem.setting)
        self.columns, self.labels = (self.form.values or (1,))[-1], self.form.labels or 1
        self.tiles = self._tiles() if wants_tiles and "tiles" in matrix.work() else None
        self.fold = self._fold()
        height = self.tiles.shape.height if self.tiles and not self.tiles.features else 1
        cached = tuning.STRIP_BLOCK_BYTES // (problem.d * self.program.stored.size)
        self.block_rows = min(max(cached, tuning.FEWEST_STRIP_ROWS), SUM_CHUNK) // height * height
        self.work = self._work(matrix) * self.batches * self.n // self._together
        self.pair_work = ceil_div(self.work, self.batches * self.n * (self._reach + self.fold.width))
        self._cut_corpus()
        self._cut_queries()

    def _widest(self) -> int:
        """The most queries in a strip, as a power of two, for whose totals there is room."""
        labels = min(self.labels, tuning.MOST_LABELS) if self.form.ascending else self.labels
        fitting = self.problem.max_memory // 4 // (labels * totals_of(self.form.op, self.columns) * F64.size)
        return 1 << max(fitting.bit_length() - 1, 0)

    def _tiles(self) -> StripTiles | None:
        program, d = self.program, self.problem.d
        shape = tile_shape(program, min(self._together, self._widest(), 2 * program.lanes))
        is_unrolled = not program.graph.packed and d * program.term_cost <= tuning.UNROLLED_COST
        return StripTiles(program, shape, d * is_unrolled) if shape.width <= self._widest() else None

    def _fold(self) -> Fold:
        form, machine = self.form, self.program.machine
        lanes = machine.vector_bytes // self.program.real.size
        width = min(1 << (self._together - 1).bit_length(), 2 * lanes, self._widest())
        width, is_filtered = (
            self.tiles.shape.width if self.tiles else width,
            self.problem.filter != NO_FILTER_FORM,
        )
        # Besides the sums, registers hold a row of the strip, which of it is allowed, and a value.
        fitting = (machine.registers - 2) // ceil_div(width, lanes) - 1 - is_filtered
        columns = even_step(self.columns, min(fitting, tuning.COLUMNS_AT_ONCE)) if form.values else 0
        rows = max(min(tuning.FOLDED_VECTORS * lanes, MOST_FOLDED) // width, 1)
        if form.labels is not None and (not form.ascending or self.m < rows * form.labels):
            rows = 1
        has = form.bias is not None, form.labels is not None
        return Fold(form.op, form.kernel, form.scalars, *has, is_filtered, columns, width, rows)

    def _work(self, matrix: Matrix) -> int:
        """For the queries and rows of the typical matrix."""
        fold, program, blocks = self.fold, self.program, ceil_div(self._reach, self.block_rows)
        if self.tiles is None:
            waiting = self._reach * self.problem.d * program.stored.size * tuning.UNFETCHED_BYTE_WORK
            lines = self._together * blocks * tuning.LINE_WORK
            values = matrix.pairs * program.single_work(self.problem.d) + lines + waiting
        else:
            values = matrix.tiled_work()
        exponential = tuning.EXPONENTIAL_WORK * (fold.op in ("logsumexp", "softmax"))
        score = (cost([fold.kernel]) + exponential + tuning.FOLD_WORK) * max(fold.lanes, program.lanes)
        row = score // fold.rows_at_once + self.columns * max(fold.width, program.lanes)
        panel = self._reach * row * program.real.size // 4 + blocks * tuning.STRIP_WORK
        return values + ceil_div(self._together, fold.width) * panel

    def _cut_corpus(self) -> None:
        """Few queries cannot occupy the threads, which then share out parts of the corpus.

        Each part has its own slot in the results, or else its own range of many ascending labels.
        """
        bands, labels = self.batches * ceil_div(self.n, tuning.LOWEST_BAND), self.labels
        limits = tuning.AGGREGATE_TASKS // bands, self.work // tuning.PART_WORK, self.m // self.block_rows
        wanted, self.slots, self._part_labels = max(min(limits), 1), 1, labels
        if self.form.ascending and labels > min(tuning.LABELS_A_PART * wanted, tuning.MOST_LABELS):
            self._part_labels = even_step(labels, min(ceil_div(labels, wanted), tuning.MOST_LABELS))
            return
        size = self.batches * self.n * labels * totals_of(self.form.op, self.columns) * self.program.real.size
        room = min(self.problem.max_memory // 8, self.work // tuning.WORK_A_JOINED_BYTE)
        self.slots = 1 << max(min(wanted, room // size), 1).bit_length() - 1

    def _cut_queries(self) -> None:
        """Chooses the height of a band, and so the scratch of a thread and how many threads fit."""
        problem, program, width, rows = self.problem, self.program, self.fold.width, self.block_rows
        strip = StripScratch.size(width, program.real)
        totals = self._part_labels * totals_of(self.form.op, self.columns) * width * F64.size
        panel = staging = vectors = scalars = 0
        if self.tiles is not None:
            panel, staging = self.tiles.layout.size(problem.d), self.tiles.layout.staging_size(problem.d, 0)
            vectors, scalars = (rows * size for size in band_bytes(program.unguarded, problem.d))
        fixed, room = strip + staging + vectors + scalars, problem.max_memory // 2
        threads = native_threads_for(self.work, problem.threads)
        self.threads = max(min(threads, room // (fixed + totals + panel)), 1)
        fitting = min(room // self.threads - fixed, tuning.BAND_BYTES) // (totals + panel) * width
        parts = self.slots * ceil_div(self.labels, self._part_labels)
        share = task_size(self.batches * parts * self.n, self.threads, tuning.LOWEST_BAND)
        self.band_queries = even_step(self.n, max(min(fitting, tuning.BAND_ROWS, share), width), width)
        panels = self.band_queries // width
        self.scratch = strip, panels * totals, vectors, scalars, panels * panel, staging

    @property
    def cuts_labels(self) -> bool:
        """Whether its `parts` depend on the labels."""
        return self._part_labels < self.labels

    def parts(self, by: Labels | None) -> list[Part]:
        if by is None or not self.cuts_labels:
            edges = [self.m * slot // self.slots for slot in range(self.slots + 1)]
            return [Part(*rows, 0, self.labels, slot) for slot, rows in enumerate(pairwise(edges))]
        cuts = [*range(0, self.labels, self._part_labels), self.labels]
        edges = np.searchsorted(by, cuts).tolist()
        return [Part(*rows, *own, 0) for rows, own in zip(pairwise(edges), pairwise(cuts), strict=True)]


class _Task(NamedTuple):
    bands: tuple[int, int]
    """They are numbered through all batches."""
    part: Part


class Tasks:
    """The calls of `aggregate_kernel` for queries with these spans of rows, or with one that they share."""

    def __init__(self, aggregation: Aggregation, spans: tuple[Array, Array], by: Labels | None) -> None:
        starts, stops = spans
        batches, n, program = aggregation.batches, aggregation.n, aggregation.program
        self._aggregation, self._spans = aggregation, (np.broadcast_to(starts, n), np.broadcast_to(stops, n))
        self._kernel = aggregate_kernel(program, aggregation.tiles, aggregation.fold)
        # A panel meets the rows of all its queries, however small their groups are.
        lengths = np.broadcast_to(stops - starts + aggregation.fold.width, n)
        pairs = np.add.reduceat(lengths, np.arange(0, n, aggregation.band_queries))
        pair_work, total = aggregation.pair_work, batches * int(pairs.sum())
        self._bands, self._longest = len(pairs), task_pairs(program, pair_work)
        self._threads, parts = (
            native_threads_for(total * pair_work, aggregation.threads),
            aggregation.parts(by),
        )
        most = min(self._longest, task_size(total, self._threads, 1)) * len(parts)
        self._tasks = [_Task(bands, part) for bands in _cuts(pairs, batches, most) for part in parts]
        self._schedule = None
        if is_short(total * pair_work, min(self._threads, len(self._tasks))):
            whole = [
                (self._kernel, (*bands, *part, *part[:2]), self._pairs(bands, *part[:2]))
                for bands, part in self._tasks
            ]
            self._schedule = scheduled(whole, total * pair_work, self._threads, aggregation.scratch)

    def _first_query(self, band: int) -> int:
        """Counted through all batches."""
        batch, band = divmod(band, self._bands)
        return batch * self._aggregation.n + band * self._aggregation.band_queries

    def _pairs(self, bands: tuple[int, int], left: int, right: int) -> int:
        return (self._first_query(bands[1]) - self._first_query(bands[0])) * (right - left)

    def run(self, call: bytes, advance: Advance) -> None:
        if self._schedule is None:
            share(partial(self._run_each, call, advance), self._tasks, self._threads)
        else:
            self._schedule.run(call, advance)

    def _run_each(self, call: bytes, advance: Advance, tasks: Iterator[_Task]) -> None:
        scratch = Scratch(*self._aggregation.scratch)

        def run(task: _Task, rows: tuple[int, int]) -> None:
            self._kernel.run(call, *task.bands, *task.part, *rows, *scratch.parts)
            advance(self._pairs(task.bands, *rows))

        for task in tasks:
            # This stops between steps if the call has been interrupted.
            parallel_map(
                partial(run, task), pairwise((task.part.left, *self._steps(task), task.part.right)), 1
            )

    def _steps(self, task: _Task) -> range:
        """The rows at which a single band returns to Python. A task of several bands is short anyway."""
        (first, last), part, n, block = *task, self._aggregation.n, self._aggregation.block_rows
        if last > first + 1:
            return range(0)
        top, height = self._first_query(first) % n, self._pairs(task.bands, 0, 1)
        starts, stops = self._spans
        start, stop = max(int(starts[top]), part.left), min(int(stops[top + height - 1]), part.right)
        step = max(self._longest // (height * block), 1) * block
        return range(start - start % step + step, stop, step)


def _cuts(pairs: Array, batches: int, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of bands, numbered through all batches. Each is a single band, or has at most `most` pairs."""
    before, count, first = [0, *accumulate(pairs.tolist())], len(pairs), 0
    while first < batches * count:
        batch, rest = divmod(first // count * before[-1] + before[first % count] + most, before[-1])
        last = min(max(batch * count + bisect_right(before, rest) - 1, first + 1), batches * count)
        yield first, last
        first = last
