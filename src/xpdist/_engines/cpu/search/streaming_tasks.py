"""The producers of a streaming plan, and how its pairs are cut into tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from xpdist._base.spans import ceil_div, even_step, spans
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.search.candidates import list_capacity
from xpdist._engines.cpu.kernels.search.entries import ENTRY
from xpdist._engines.cpu.kernels.search.selection import WORD
from xpdist._engines.cpu.search.block_list import QUERIES, ROWS, BlockList
from xpdist._engines.cpu.search.cost import triangle_band, work_of
from xpdist._engines.cpu.search.kd_tree import tree_bytes
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem
from xpdist._engines.cpu.search.producers import ExactTiles, Int8Tiles, Producer, SinglePairs
from xpdist._engines.cpu.search.window import Window
from xpdist._engines.cpu.tasks import task_pairs, task_size, threads_for

_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2
# Each query has a threshold with its index, and a count with a lock.
_QUERY_BYTES = 32
# Each probe may have a contiguous copy, and has a place among the members of a block.
_PROBE_BYTES = 16


class Task(NamedTuple):
    """The queries from `top` to `bottom` against corpus rows from `left`, a multiple of 64, to `right`."""

    top: int
    bottom: int
    left: int
    right: int
    both_ways: bool = False
    """Whether those rows are queries too, so that each value is offered to both of its rows."""
    blocks: BlockList | None = None
    """If given, only these of its pairs are searched."""

    @property
    def ranges(self) -> tuple[int, ...]:
        return self[:4]

    @property
    def pairs(self) -> int:
        if self.blocks is not None:
            return self.blocks.pairs
        return (self.bottom - self.top) * (self.right - self.left) * (1 + self.both_ways)


class Tasks(NamedTuple):
    """Tasks whose threads share the thresholds of the same queries."""

    total: int
    numbered: Callable[[int], Task]
    """Some numbers may give a task with no rows."""
    most_queries: int
    threads: int

    def taken(self, numbers: Iterable[int]) -> Iterator[Task]:
        return (task for task in map(self.numbered, numbers) if task.left < task.right)


def scattered(count: int) -> Iterator[int]:
    """The numbers below `count`, in an order of which any beginning is spread evenly over them."""
    steps = itertools.count(round(count * _GOLDEN_SECTION))
    step = next(step for step in steps if math.gcd(step, count) == 1)
    return (number * step % count for number in range(count))


class Streaming:
    """All of a streaming plan that does not depend on the rows."""

    def __init__(self, search: SearchProblem, plan: SearchPlan) -> None:
        self.search, self.plan, program, memory = search, plan, search.program, search.problem.max_memory
        self._work = work_of(search, plan)
        self.threads = threads_for(self._work, search.problem.threads)
        self.room = memory // 3 // self.threads
        """Each thread has so many bytes for its exact producer, again for a prefilter and for lists."""
        room = self.room * (1 if plan.prefilter in ("int8", "k-d tree") else 2)
        is_tiled = plan.tiles != "single pairs"
        typical = search.typical
        self.exact: Producer = ExactTiles(typical, plan, program, room) if is_tiled else SinglePairs(typical)
        self.first = Int8Tiles(typical, self.room) if plan.prefilter == "int8" else self.exact
        """The producer that sees the pairs first."""
        self.pair_work = program.work(search.d) if is_tiled else program.single_work(search.d)
        self._task_pairs = min(task_pairs(program, self.pair_work), tuning.MOST_STREAMED_PAIRS)
        self._most_queries = min(self.exact.most_queries, self.first.most_queries)
        if not search.problem.filter.probed:
            self._most_queries = min(self._most_queries, tuning.TALLEST_STREAMED_BAND)
        self._query_bytes = _QUERY_BYTES + list_capacity(search.k or 1, search.m) * ENTRY.size
        if search.is_listed:
            self._query_bytes += search.problem.blocks.probes * _PROBE_BYTES

    @property
    def fits(self) -> bool:
        """Whether the plan stays within the memory. Single pairs with no prefilter always do."""
        search, plan, memory = self.search, self.plan, self.search.problem.max_memory
        if plan.prefilter == "k-d tree" and not plan.keeps_prepared and tree_bytes(search) > memory // 3:
            return False
        if plan.each_pair_once:
            return self._most_queries >= WORD and search.n * self._query_bytes <= memory // 2
        return self._most_queries > 0

    def pairs(self, window: Window) -> int:
        """How many pairs the tasks of a window have in each batch."""
        return window.n * window.m

    @property
    def _tallest_band(self) -> int:
        return min(min(self.room, tuning.MOST_LIST_BYTES) // self._query_bytes, self._most_queries)

    def bands(self) -> tuple[list[tuple[slice, slice]], int]:
        """Ranges of batches and of queries, and the number of threads that each take ranges of their own.

        If that number is 1, all threads work on one range at a time, and take separate corpus rows.
        """
        search, threads = self.search, self.threads
        batches, n, m, queries = search.batches, search.n, search.m, search.batches * search.n
        if self.plan.each_pair_once:
            return [(slice(0, 1), slice(0, n))], 1
        most = max(min(self._tallest_band, self._task_pairs // tuning.PACKED_BAND), 1)
        # Lists that threads share pass from cache to cache. But each range packs the corpus again unless
        # that is kept, so threads take separate ranges only if the queries are many.
        enough = threads * tuning.TASKS_A_THREAD
        apart = (
            self.plan.prefilter == "k-d tree"
            or m < 4 * n
            or 2 * batches >= enough
            or queries >= enough * most
        )
        if apart := apart or (
            self.plan.keeps_prepared and search.k > 0 and n >= threads * tuning.PACKED_BAND
        ):
            least = queries * tuning.LONGEST_TASK // (tuning.TASKS_A_THREAD * self._work)
            most = min(most, task_size(queries, threads, max(least, tuning.PACKED_BAND)))
        together = max(min(most // n, self._task_pairs // (n * m)), 1) if self.first is self.exact else 1
        return list(
            itertools.product(spans(batches, together), spans(n, even_step(n, most)))
        ), threads if apart else 1

    def tasks(self, window: Window, threads: int) -> Tasks:
        """The tasks for one of the `bands`, or for a sample of its rows or a selection of its queries."""
        n, m = window.n, window.m
        if self.plan.each_pair_once:
            return self._triangle()
        if self.plan.prefilter == "k-d tree":
            # A tree passes over most pairs, so each of its tasks can span many more.
            step = even_step(n, tuning.TREE_BUDGET_QUERIES * self._task_pairs // m)
            return Tasks(ceil_div(n, step), lambda i: Task(i * step, min((i + 1) * step, n), 0, m), step, 1)
        search, block = self.search, self.first.columns
        work = self._work * window.batches * n * m // (search.batches * search.n * search.m)
        threads = threads_for(work, threads)
        most = self._task_pairs // (window.batches * (n + tuning.PACKING_QUERIES))
        most = min(most, task_size(m, threads, ceil_div(m * tuning.WORTH_A_THREAD, work + 1)))
        step = even_step(m, most, block if most >= block and block % WORD == 0 else WORD)
        return Tasks(ceil_div(m, step), lambda i: Task(0, n, i * step, min((i + 1) * step, m)), n, threads)

    def _triangle(self) -> Tasks:
        n = self.search.n
        height = max(min(triangle_band(n), n // (2 * self.threads), self._most_queries) // WORD, 1) * WORD
        width = ceil_div(min(self._task_pairs // height + 1, 4 * height), WORD) * WORD
        bands, on_diagonal = ceil_div(n, height), ceil_div(height, width)

        def numbered(number: int) -> Task:
            """The diagonal comes first, and neighbours are in different bands so that threads keep apart."""
            turn, top = number // bands, number % bands * height
            bottom = min(top + height, n)
            if turn < on_diagonal:
                return Task(top, bottom, top + turn * width, min(top + (turn + 1) * width, bottom))
            left = bottom + (turn - on_diagonal) * width
            return Task(top, bottom, left, min(left + width, n), both_ways=True)

        return Tasks(bands * (on_diagonal + ceil_div(n, width)), numbered, height, self.threads)


class ListedStreaming(Streaming):
    """Streams a list of blocks. A band's queries are prepared once, and keep their lists throughout."""

    def _blocks(self, window: Window, *, with_members: bool = True) -> BlockList:
        return BlockList.of(self.search.program.machine, window.allow, with_members=with_members)

    def pairs(self, window: Window) -> int:
        return self._blocks(window, with_members=False).pairs

    def bands(self) -> tuple[list[tuple[slice, slice]], int]:
        search, sizes, threads = self.search, self.search.problem.blocks, self.threads
        queries, most = search.batches * search.n, max(self._tallest_band, 1)
        # Threads that took separate queries would wait for one that has a large share of the pairs.
        is_even = min(sizes.tallest, most) * sizes.widest * threads <= 2 * queries * sizes.rows
        if apart := is_even and queries >= threads:
            # Each band reads the cells that its queries probe, so those bands had better be few.
            least = most if search.problem.filter.probed else tuning.PACKED_BAND
            count = ceil_div(queries, min(most, task_size(queries, threads, least)) * threads) * threads
            most = ceil_div(queries, count)
        bands = itertools.product(spans(search.batches, 1), spans(search.n, even_step(search.n, most)))
        return list(bands), threads if apart else 1

    def tasks(self, window: Window, threads: int) -> Tasks:
        blocks = self._blocks(window)
        if blocks.members is None:
            blocks = blocks._replace(members=np.arange(window.n, dtype=np.int64))
        pairs = blocks.pairs
        threads = threads_for(self._work * pairs // (self.search.typical.m * self.search.n), threads)
        most = min(self._task_pairs, task_size(pairs, threads, 1))
        if most < pairs:
            blocks = blocks.cut(ROWS, np.maximum(most // blocks.lengths(QUERIES), WORD))
        runs = [Task(0, window.n, 0, window.m, blocks=run) for run in blocks.runs(ceil_div(pairs, most or 1))]
        return Tasks(len(runs) if pairs else 0, runs.__getitem__, window.n, threads)


def streaming_for(search: SearchProblem, plan: SearchPlan) -> Streaming:
    return (ListedStreaming if search.is_listed else Streaming)(search, plan)
