"""Streaming: each value is held against its query's threshold, and only those that pass are stored."""

from __future__ import annotations

import ctypes

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.search.entries import MAX_INT64
from xpdist._engines.cpu.kernels.search.kd_tree import PAIR_WORK, tree_search_kernel
from xpdist._engines.cpu.kernels.search.selection import WORD
from xpdist._engines.cpu.kernels.search.state import StreamState
from xpdist._engines.cpu.search.kd_tree import KdTree
from xpdist._engines.cpu.search.producers import PanelReader, Prepared, Producer, prepare
from xpdist._engines.cpu.search.streaming_tasks import Streaming, Task
from xpdist._engines.cpu.search.window import Window, set_filter, steps
from xpdist._engines.cpu.tasks import address_of, kernel_parameters
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._llvm.native import Scratch, address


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

    def scan(self, task: Task) -> None:
        streaming = self._stream.streaming
        if self._stream.tree is not None:
            self._through_tree(self._stream.tree, task)
        elif streaming.first is not streaming.exact:
            self._through_codes(streaming.first, task)
        else:
            self._run(streaming.exact, task)

    def _run(self, producer: Producer, task: Task) -> int:
        stream, window = self._stream, self._window
        if producer not in self._arguments:
            # A sample of the rows cannot be read from the panels of them all.
            panels, settings, _ = stream.prepared
            panels *= producer is stream.streaming.first and window.stride == 1
            self._arguments[producer] = producer.arguments(self._most_queries, panels, settings)
        kernel, (arguments, _) = producer.kernel(task.both_ways), self._arguments[producer]
        return kernel.run(ctypes.addressof(self.state), window.batches, *task.ranges, *arguments)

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
                left, state.budget = (
                    stop,
                    self._most_queries * tuning.WARM_UP_PAIRS // 4 + tuning.SPARE_BUDGET,
                )
                self._columns_to_wait, self._next_wait = self._next_wait, 4 * self._next_wait


def open_thresholds(count: int, dtype: str, value: float = np.nan) -> tuple[Array, Array]:
    """Thresholds, and indices that let every tie pass. Kernels read whole vectors, so some are spare."""
    return np.full(count + WORD, value, dtype), np.full(count + WORD, MAX_INT64, np.int64)
