"""The work of an aggregate, and how it is cut into bands of queries and parts of the corpus.

The order in which a query's terms are added follows from the parts and blocks, so the threads play no part
in choosing those. They do decide the height of a band, on which no result depends.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.aggregate.bands import aggregate_kernel
from xpdist._engines.cpu.kernels.aggregate.folds import Fold
from xpdist._engines.cpu.kernels.printer import SUM_CHUNK
from xpdist._engines.cpu.kernels.program import cost
from xpdist._engines.cpu.kernels.tiles.loops import band_bytes, shape_for
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout
from xpdist._engines.cpu.store_tasks import Matrix
from xpdist._engines.cpu.tasks import is_short, native_threads_for, scheduled, task_pairs, task_size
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


def transposed(problem: Problem) -> Problem:
    """The matrix of the corpus with the queries, which is what the strips are parts of."""
    assert problem.graph is not None
    graph = problem.graph if problem.symmetric else _swapped(problem.graph)
    return problem._replace(graph=graph, x_shape=problem.y_shape, y_shape=problem.x_shape, same=False)


@lru_cache(maxsize=256)
def _swapped(graph: Graph) -> Graph:
    """The graph that takes its two rows in the other order."""
    roots = graph.definition, graph.fast_path, graph.recompute
    exact, fast, flag = (root and substitute(root, {ROW_A: ROW_B, ROW_B: ROW_A}) for root in roots)
    assert exact is not None
    assert fast is not None
    return replace(graph, definition=exact, fast_path=fast, recompute=flag, tiling=split(fast, flag))


class _Task(NamedTuple):
    """The leading arguments of `aggregate_kernel`."""

    first_band: int
    last_band: int
    left: int
    right: int
    first_label: int
    last_label: int
    slot: int


class Aggregation:
    """An aggregate of the values of a `transposed` matrix, which come from tiles or from vectors of pairs."""

    def __init__(self, matrix: Matrix, is_tiled: bool) -> None:
        problem, program = matrix.problem, matrix.program
        self._problem, self._program, self._form = problem, program, problem.setting
        self._batches, self._m, self._n = batches, m, n = matrix.extent
        self._shape = shape_for(program, n, 2) if is_tiled else None
        self.columns: int = 1 if self._form.values is None else self._form.values[2]
        self.fold = self._fold(self._form)
        lanes = n + -n % self.fold.width
        values = matrix.tiled_work() if is_tiled else matrix.pairs * program.single_work(problem.d)
        self.work = values + batches * lanes * m * self._fold_work()
        height = 1 if self._shape is None else self._shape.height
        cached = tuning.STRIP_BLOCK_BYTES // (problem.d * program.stored.size)
        self.block_rows = min(max(cached, tuning.FEWEST_STRIP_ROWS), SUM_CHUNK) // height * height
        self._cut_corpus()
        self._cut_queries()

    def _fold(self, form: AggregateForm) -> Fold:
        program, allow = self._program, self._problem.filter
        lanes = program.machine.vector_bytes // program.real.size
        width = self._shape.width if self._shape else lanes * (1 + (self._n > lanes))
        is_filtered = allow != type(allow)()
        # Besides the sums, registers hold a row of the strip, which of it is allowed, and a value.
        most = (program.machine.registers - 2) // (width // lanes) - 1 - is_filtered
        at_once = 0 if form.values is None else even_step(self.columns, min(most, tuning.COLUMNS_AT_ONCE))
        has = form.bias is not None, form.labels is not None
        return Fold(form.op, form.kernel, form.scalars, *has, is_filtered, at_once, width)

    def _fold_work(self) -> int:
        """For each lane of each row of a strip."""
        exponential = tuning.EXPONENTIAL_WORK * (self.fold.op in ("logsumexp", "softmax"))
        return (
            (cost([self.fold.kernel]) + exponential + self.columns + tuning.FOLD_WORK)
            * self._program.real.size
            // 4
        )

    def _cut_corpus(self) -> None:
        """Few queries cannot occupy the threads, which then share out parts of the corpus.

        Each part has its own slot in the results, or else its own range of many ascending labels.
        """
        bands, labels = self._batches * ceil_div(self._n, tuning.LOWEST_BAND), self._form.labels or 1
        wanted = min(
            tuning.AGGREGATE_TASKS // bands, self.work // tuning.PART_WORK, self._m // self.block_rows
        )
        self.cuts_labels = self._form.ascending and labels > tuning.LABELS_A_PART * max(wanted, 1)
        if self.cuts_labels:
            self.slots, self._labels = (
                1,
                even_step(labels, min(ceil_div(labels, max(wanted, 1)), tuning.MOST_LABELS)),
            )
            return
        size = self._batches * self._n * labels * self.fold.totals(self.columns) * self._program.real.size
        room = min(self._problem.max_memory // 8, self.work // tuning.WORK_A_JOINED_BYTE)
        self.slots, self._labels = 1 << max(min(wanted, room // size), 1).bit_length() - 1, labels

    def _cut_queries(self) -> None:
        """Chooses the height of a band, and so the scratch of a thread and how many threads fit."""
        problem, program, width, rows = self._problem, self._program, self.fold.width, self.block_rows
        strips = ((2 * width + 1) * rows + width) * program.real.size
        totals, panel, staging, block = (
            self._labels * self.fold.totals(self.columns) * width * F64.size,
            0,
            0,
            (0, 0),
        )
        if self._shape is not None:
            layout = PanelLayout(program.unguarded, width)
            panel, staging = layout.size(problem.d), layout.staging_size(problem.d, 0)
            block = band_bytes(program.unguarded, problem.d)
        fixed, room = strips + staging + rows * sum(block), problem.max_memory // 2
        threads = native_threads_for(self.work, problem.threads)
        self._threads = max(min(threads, room // (fixed + totals + panel)), 1)
        fitting = min(room // self._threads - fixed, tuning.BAND_BYTES) // (totals + panel)
        parts = self.slots * ceil_div(self._form.labels or 1, self._labels)
        share = task_size(self._batches * parts * self._n, self._threads, tuning.LOWEST_BAND)
        self.band_queries = even_step(
            self._n, max(min(fitting * width, tuning.BAND_ROWS, share), width), width
        )
        panels = self.band_queries // width
        self._scratch = strips, panels * totals, rows * block[0], rows * block[1], panels * panel, staging

    def tasks(self, starts: Array, stops: Array, by: Labels | None) -> Callable[[bytes, Advance], object]:
        """Runs an `AggregateCall` with these spans, of which all queries may share one, and these labels."""
        n, m, batches = self._n, self._m, self._batches
        tops = np.arange(0, n, self.band_queries)
        heights = np.minimum(n - tops, self.band_queries)
        # A band computes whole panels, however few of their lanes a group fills.
        lengths = np.broadcast_to(stops - starts, n)
        pairs = np.add.reduceat(lengths, tops) + heights * self.fold.width
        pair_work, total = ceil_div(self.work, batches * n * m), batches * int(pairs.sum())
        threads = native_threads_for(total * pair_work, self._threads)
        longest, parts = task_pairs(self._program, pair_work), self._parts(by)
        most = min(longest, task_size(total, threads, 1)) * len(parts)
        kernel = aggregate_kernel(self._program, self._shape, self.fold)
        tasks = [_Task(*bands, *part) for bands in _cuts(pairs, batches, most) for part in parts]

        def covered(task: _Task) -> int:
            first, last = (band // len(tops) * n + band % len(tops) * self.band_queries for band in task[:2])
            return (last - first) * (task.right - task.left)

        if is_short(total * pair_work, min(threads, len(tasks))):
            whole = [(kernel, (*task, task.left, task.right), covered(task)) for task in tasks]
            return scheduled(whole, total * pair_work, threads, self._scratch).run
        step = max(longest // (min(n, self.band_queries) * self.block_rows), 1) * self.block_rows

        def run_each(call: bytes, advance: Advance, some: Iterator[_Task]) -> None:
            scratch = Scratch(*self._scratch)

            def run(task: _Task, rows: tuple[int, int]) -> None:
                kernel.run(call, *task, *rows, *scratch.parts)
                advance(covered(task._replace(left=rows[0], right=rows[1])))

            for task in some:
                inner = range(0)
                if task.last_band - task.first_band == 1:
                    top, bottom = (
                        (band := task.first_band % len(tops)) * self.band_queries,
                        tops[band] + heights[band],
                    )
                    start, stop = int(starts[top % len(starts)]), int(stops[(bottom - 1) % len(stops)])
                    inner = range((max(start, task.left) // step + 1) * step, min(stop, task.right), step)
                # This returns to Python between the steps of a long band, and stops if the call has.
                parallel_map(partial(run, task), itertools.pairwise((task.left, *inner, task.right)), 1)

        return lambda call, advance: share(partial(run_each, call, advance), tasks, threads)

    def _parts(self, by: Labels | None) -> list[tuple[int, ...]]:
        """The range of rows, the range of labels and the slot of each part."""
        labels = self._form.labels or 1
        if not self.cuts_labels:
            edges = [self._m * slot // self.slots for slot in range(self.slots + 1)]
            return [(*rows, 0, labels, slot) for slot, rows in enumerate(itertools.pairwise(edges))]
        assert by is not None
        cuts = [*range(0, labels, self._labels), labels]
        rows = itertools.pairwise(np.searchsorted(by, cuts).tolist())
        return [(*some, *own, 0) for some, own in zip(rows, itertools.pairwise(cuts), strict=True)]


def _cuts(pairs: Array, batches: int, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of bands, numbered through all batches. Each is a single band, or has at most `most` pairs."""
    before, count = [0, *itertools.accumulate(pairs.tolist())], len(pairs)
    first = 0
    while first < batches * count:
        batch, rest = divmod(first // count * before[-1] + before[first % count] + most, before[-1])
        last = min(max(batch * count + bisect.bisect_right(before, rest) - 1, first + 1), batches * count)
        yield first, last
        first = last
