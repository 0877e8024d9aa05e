"""Streaming: each value is held against its query's threshold, and only those that pass are stored."""

from __future__ import annotations

import ctypes

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.search.block_list import stream_blocks_kernel
from xpdist._engines.cpu.kernels.search.entries import MAX_INT64
from xpdist._engines.cpu.kernels.search.kd_tree import PAIR_WORK, tree_search_kernel
from xpdist._engines.cpu.kernels.search.selection import WORD
from xpdist._engines.cpu.kernels.search.state import StreamState
from xpdist._engines.cpu.search.block_list import BlockList
from xpdist._engines.cpu.search.kd_tree import KdTree
from xpdist._engines.cpu.search.producers import PanelReader, Prepared, Producer, prepare
from xpdist._engines.cpu.search.streaming_tasks import Streaming, Task
from xpdist._engines.cpu.search.window import Window, set_filter, steps
from xpdist._engines.cpu.tasks import address_of, kernel_parameters
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.stored_codes import PANEL_ROWS
from xpdist._llvm.native import CACHE_LINE, Scratch, address


class Stream:
    """One call of a streaming plan, with what it has derived from the corpus. Its threads share it."""

    def __init__(self, streaming: Streaming, job: Job, pairs: Pairs) -> None:
        self.streaming, self.job, self.parameters = streaming, job, kernel_parameters(job)
        plan, program, y = streaming.plan, streaming.search.program, pairs.y[0]
        corpus, self.prepared = plan.corpus_of(pairs), Prepared()
        self.tree: KdTree | None = None
        if plan.prefilter == "k-d tree":
            self.tree = corpus.derived((program.machine, "k-d tree"), lambda: KdTree(program, y, job.threads))
        elif isinstance(streaming.first, PanelReader):
            self.prepared = prepare(streaming.first, job, corpus, y, packs=plan.keeps_prepared)


class Scanner:
    """One thread's state and scratch for one window. The caller fills in the state's thresholds and lists.

    A prefilter has a budget, which grows with the pairs that it rules out and shrinks with those that it
    lets through in vain. When the budget is spent, the exact producer takes over for a while.
    """

    def __init__(self, stream: Stream, window: Window, most_queries: int, warm_up: int) -> None:
        """Each query may let `warm_up` pairs through in vain before its threshold is expected to be tight."""
        self._stream, self._window, self._most_queries = stream, window, most_queries
        self._arguments: dict[Producer, tuple[list[int], Scratch | None]] = {}
        self._columns_to_wait, self._next_wait = 0, tuning.FIRST_WAIT
        self.state = state = StreamState()
        state.parameters, state.d = address_of(stream.parameters), stream.streaming.search.d
        state.x, state.x_batch_step, state.n = address(window.x), steps(window.x)[0], window.n
        state.y, state.y_batch_step, state.stride = address(window.y), steps(window.y)[0], window.stride
        state.budget = state.max_budget = most_queries * warm_up + tuning.SPARE_BUDGET
        if stream.tree is not None:
            # A tree's budget counts work, of which each query earns what the exact producer would take.
            self._earned = window.m * stream.streaming.pair_work + warm_up * PAIR_WORK // 4
            state.budget, state.max_budget = self._earned, tuning.TREE_BUDGET_QUERIES * self._earned
        set_filter(state, window.allow)
        if window.query_numbers is not None:
            state.query_numbers = address(window.query_numbers)
        if window.allow.probes is not None:
            streaming = stream.streaming
            columns = max(
                each.columns * isinstance(each, PanelReader) for each in (streaming.first, streaming.exact)
            )
            # Eight-bit rows are read in whole vectors, even at the end of a block.
            self._gathered = Scratch(columns * streaming.search.gathered_bytes + CACHE_LINE)
            state.row_numbers, state.gathered = address(window.allow.probes[1].order), self._gathered.parts[0]

    def scan(self, task: Task) -> None:
        streaming = self._stream.streaming
        if self._stream.tree is not None:
            self._through_tree(self._stream.tree, task)
        elif streaming.first is streaming.exact:
            self._run(streaming.exact, task)
        elif task.blocks is None:
            self._through_codes(streaming.first, task)
        else:
            self._blocks_through_codes(streaming.first, task, task.blocks)

    def _run(self, producer: Producer, task: Task) -> int:
        stream, window, (panels, settings, _) = self._stream, self._window, self._stream.prepared
        # A sample of the rows cannot be read from the panels of them all.
        panels *= producer is stream.streaming.first and window.stride == 1
        if producer not in self._arguments:
            self._arguments[producer] = producer.arguments(self._most_queries, panels, settings)
        kernel, (arguments, _) = producer.kernel(task.both_ways), self._arguments[producer]
        if task.blocks is None:
            return kernel.run(ctypes.addressof(self.state), window.batches, *task.ranges, *arguments)
        machine, (table, members) = stream.streaming.search.program.machine, task.blocks
        assert members is not None
        width = producer.shape.width if panels and isinstance(producer, PanelReader) else 1
        panel = width if producer is stream.streaming.exact else min(width, PANEL_ROWS)
        kernel = stream_blocks_kernel(machine, kernel, producer is not stream.streaming.exact)
        blocks = address(table), address(members), len(table), panel, width
        return kernel.run(ctypes.addressof(self.state), *blocks, *arguments)

    def _through_tree(self, tree: KdTree, task: Task) -> None:
        streaming, state = self._stream.streaming, self.state
        kernel = tree_search_kernel(streaming.search.program)
        top = kernel.run(ctypes.addressof(state), 1, *task.ranges, *tree.arguments, self._earned)
        if top < task.bottom:
            self._run(streaming.exact, task._replace(top=top))
            state.budget += (task.bottom - top) * self._earned // tuning.TREE_BUDGET_QUERIES

    def _through_codes(self, codes: Producer, task: Task) -> None:
        exact, state, left = self._stream.streaming.exact, self.state, task.left
        while left < task.right:
            if self._columns_to_wait:
                stop = min(left + self._columns_to_wait, task.right)
                self._run(exact, task._replace(left=left, right=stop))
                self._columns_to_wait = max(self._columns_to_wait - ceil_div(stop - left, WORD) * WORD, 0)
                left = stop
                continue
            start, left = left, self._run(codes, task._replace(left=left))
            if left - start >= tuning.FIRST_WAIT:
                self._next_wait = tuning.FIRST_WAIT
            if left < task.right:
                # The prefilter gave up in the block from `left`, of which some queries remain.
                stop = min(left + codes.columns, task.right)
                if state.stopped_at < task.bottom:
                    self._run(exact, task._replace(top=state.stopped_at, left=left, right=stop))
                left = stop
                self._rest_prefilter()

    def _blocks_through_codes(self, codes: Producer, task: Task, blocks: BlockList) -> None:
        exact, state, table = self._stream.streaming.exact, self.state, blocks.table

        def run(producer: Producer, some: Array) -> int:
            return self._run(producer, task._replace(blocks=blocks._replace(table=some)))

        while len(table):
            if self._columns_to_wait:
                columns = np.cumsum(table[:, 3] - table[:, 2])
                count = run(exact, table[: columns.searchsorted(self._columns_to_wait) + 1])
                self._columns_to_wait = max(self._columns_to_wait - int(columns[count - 1]), 0)
                table = table[count:]
                continue
            if (done := run(codes, table)) == len(table):
                return
            if np.sum(table[:done, 3] - table[:done, 2]) >= tuning.FIRST_WAIT:
                self._next_wait = tuning.FIRST_WAIT
            # Some queries remain of the columns in which the prefilter gave up, and all of those after them.
            (first, last, left, right), table = table[done].tolist(), table[done + 1 :]
            left, stop = max(state.stopped_column, left), min(state.stopped_column + codes.columns, right)
            run(exact, np.array([[first + state.stopped_at, last, left, stop], [first, last, stop, right]]))
            self._rest_prefilter()

    def _rest_prefilter(self) -> None:
        self.state.budget = self._most_queries * tuning.WARM_UP_PAIRS // 4 + tuning.SPARE_BUDGET
        self._columns_to_wait, self._next_wait = self._next_wait, 4 * self._next_wait


def open_thresholds(count: int, dtype: str, values: float | Array = np.nan) -> tuple[Array, Array]:
    """Thresholds, and indices that let every tie pass. Kernels read whole vectors, so some are spare."""
    thresholds = np.zeros(count + WORD, dtype)
    thresholds[:count] = values
    return thresholds, np.full(count + WORD, MAX_INT64, np.int64)
