"""Choosing how to scan, and one thread's part in a scan."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from xpdist._arrays import to_numpy
from xpdist._engines.cpu.jit.native import Scratch, address
from xpdist._engines.cpu.kernels.state import NO_DIAGONAL, State
from xpdist._engines.cpu.methods import FEW_QUERIES, Method, Pairwise, Screened, Tiled
from xpdist._engines.cpu.symmetry import rounds_symmetrically
from xpdist._engines.cpu.workload import (
    LONGEST_TASK,
    PAIRWISE_PENALTY,
    TINY,
    Host,
    Workload,
    batch_step,
    ceiling,
    even_step,
)
from xpdist._engines.job import Corpus, Filter, broadcast_window

# Below these, encoding the rows or scoring the first candidates costs more than the screen saves.
SCREEN_QUERIES, SCREEN_ROWS, SCREEN_FEATURES = 24, 2048, 12
# Ordering a block by bit counts costs as much as scanning it for about a dozen queries.
PRUNE_QUERIES = 64
# After giving up, the screen waits for at least this many columns, and four times as many each time.
FIRST_WAIT = 4096
TASKS_A_THREAD = 16
# Both blocks of a game are prepared anew, which for smaller ones outweighs the saving.
LEAST_BLOCK = 512


@dataclass(frozen=True)
class Window:
    """Some queries (batches, n, d), and the rows and the filters that go with them."""

    x: Host
    y: Host
    allow: Filter
    batches: int
    numbers: Host | None = None
    """The places of the queries in the filters, if they are a selection."""
    stride: int = 1
    """Only one in this many rows is searched."""

    @staticmethod
    def whole(x: Host, y: Host, allow: Filter) -> Window:
        if allow.mask is not None or allow.labels is not None:
            mask = None if allow.mask is None else to_numpy(allow.mask)
            labels = None if allow.labels is None else (_labels(allow.labels[0]), _labels(allow.labels[1]))
            allow = Filter(mask, labels, allow.diagonal)
        return Window(x, y, allow, max(len(x), len(y)))

    @property
    def n(self) -> int:
        return self.x.shape[1]

    @property
    def m(self) -> int:
        return ceiling(self.y.shape[1], self.stride)

    def part(self, batches: slice, queries: slice) -> Window:
        count = batches.stop - batches.start
        if count == self.batches and queries.stop - queries.start == self.n:
            return self
        x, y = broadcast_window(self.x, batches, queries), broadcast_window(self.y, batches)
        return Window(x, y, self.allow.window(queries, slice(None), batches), count)

    def selection(self, queries: Host) -> Window:
        return replace(
            self, x=self.x[:, queries], numbers=queries if self.numbers is None else self.numbers[queries]
        )


def _labels(given: object) -> Host:
    labels = to_numpy(given)
    return labels if labels.flags.aligned else labels.copy()


def _steps(array: Host) -> list[int]:
    return [
        0 if size == 1 else step // array.itemsize
        for size, step in zip(array.shape, array.strides, strict=True)
    ]


class Strategy:
    """How one call scans: directly, and through the screen first if there is one."""

    def __init__(self, load: Workload, window: Window, corpus: Corpus) -> None:
        program, d, n, m = load.program, load.d, window.n, window.m
        self.load, work = load, window.batches * (n + 8) * m * program.work(d)
        self.threads = load.threads_for(work * (PAIRWISE_PENALTY if program.plan.tiling is None else 1))
        self.room = load.job.max_memory // self.threads // 4
        """For each thread: for the direct scan, for the screen, and twice for its lists."""
        self.direct: Method = Pairwise(load)
        self.screen: Screened | None = None
        if program.plan.tiling is None or work <= 4 * TINY:
            return
        keep, y = corpus.keep and len(window.y) == 1, window.y[0]
        worth_screening = len(window.y) == 1 and m >= SCREEN_ROWS and (keep or n >= SCREEN_QUERIES)
        if worth_screening and d >= SCREEN_FEATURES and Screened.applies(load):
            screen = Screened(load, n, m, self.room)
            if screen.fits:
                screen.adapt(corpus, y)
                if keep:
                    screen.keep(corpus, y, "codes")
                self.screen, keep = screen, False
        if keep or n >= FEW_QUERIES or d <= 8:
            tiled = Tiled(load, n, m, self.room, prune=keep or n >= PRUNE_QUERIES)
            if tiled.fits:
                if keep:
                    tiled.keep(corpus, y, tiled.layout[1:])
                self.direct = tiled

    @property
    def most_queries(self) -> int:
        return min(method.most_queries for method in (self.direct, self.screen) if method is not None)

    @property
    def _pair_work(self) -> int:
        return self.load.program.work(self.load.d) * self.direct.slowness

    @property
    def task_pairs(self) -> int:
        return max(LONGEST_TASK // self._pair_work, 1)

    def threads_for(self, window: Window) -> int:
        pairs = window.batches * (window.n + 8) * window.m
        return self.load.threads_for(pairs * self._pair_work)

    def tournament_size(self, window: Window) -> int:
        """The rows in a block if it pays to compute each pair only once, and otherwise 0."""
        direct, plan = self.direct, self.load.program.plan
        if (
            window.x is not window.y
            or window.batches > 1
            or not isinstance(direct, Tiled)
            or direct.layout.by_count
        ):
            return 0
        most = min(self.most_queries, math.isqrt(2 * self.task_pairs))
        # Each round then has as many games for one thread as for another.
        blocks = 2 * self.threads * max(ceiling(window.n, 2 * self.threads * most), ceiling(4, self.threads))
        size = min(ceiling(window.n, 64 * blocks) * 64, most // 64 * 64)
        return size if size >= LEAST_BLOCK and rounds_symmetrically(plan) else 0

    def spans(
        self, window: Window, threads: int, most_pairs: int = LONGEST_TASK
    ) -> Iterator[tuple[int, int]]:
        """The columns of each task."""
        m, block = window.m, (self.screen or self.direct).columns
        most = min(self.task_pairs, most_pairs) // (window.batches * (window.n + 8))
        if threads > 1:
            # For few queries a task is so quick that handing it out must be rare.
            most = min(most, ceiling(m, threads * (TASKS_A_THREAD if window.n > 8 else 2)))
        step = even_step(m, most, block if most >= block else 64)
        return ((left, min(left + step, m)) for left in range(0, m, step))

    def parts(self, window: Window, most_queries: int) -> tuple[list[tuple[slice, slice]], int]:
        """Ranges of batches and of queries, and how many threads should share them and not their corpus."""
        batches, n, m, threads = window.batches, window.n, window.m, self.threads
        most = max(min(most_queries, self.most_queries, self.task_pairs // 256), 1)
        if threads == 1 and batches * n <= most and batches == 1:
            return [(slice(0, 1), slice(0, n))], 1
        # Threads that share a corpus each need a list for every query, and must merge them.
        apart = batches * n >= threads * min(256, most) * 4 or m < 16 * n or batches >= 4 * threads
        if apart:
            most = min(most, max(ceiling(batches * n, 4 * threads), min(256, ceiling(batches * n, threads))))
        together = max(min(most // n, self.task_pairs // (n * m)), 1) if self.screen is None else 1
        step = min(even_step(n, most, 1), most)
        return [
            (slice(batch, min(batch + together, batches)), slice(top, min(top + step, n)))
            for batch in range(0, batches, together)
            for top in range(0, n, step)
        ], threads if apart else 1


class Scanner:
    """One thread's state and scratch for one window. The caller fills in the state's lists."""

    def __init__(self, strategy: Strategy, window: Window, most_queries: int, warm_up: int) -> None:
        """A query may let `warm_up` pairs through the screen in vain before its limit is expected to hold."""
        self._strategy, self._window, self._most_queries = strategy, window, most_queries
        self._arguments: dict[Method, tuple[list[int], Scratch | None]] = {}
        self._waiting, self._wait = 0, FIRST_WAIT
        x, y, load = window.x, window.y, strategy.load
        self.state = state = State(
            load.parameters_address,
            load.d,
            window.n,
            address(x),
            x.strides[0] // x.itemsize * (len(x) > 1),
            address(y),
            batch_step(y),
            window.stride,
        )
        self.address = ctypes.addressof(state)
        state.credit = state.most_credit = most_queries * warm_up + 1024
        self._filter(window)

    def _filter(self, window: Window) -> None:
        state, allow = self.state, window.allow
        state.diagonal = NO_DIAGONAL if allow.diagonal is None else allow.diagonal
        if window.numbers is not None:
            state.numbers = address(window.numbers)
        if allow.mask is not None:
            state.mask, state.mask_length = address(allow.mask), allow.mask.shape[2]
            state.mask_batch_step, state.mask_query_step, state.mask_row_step = _steps(allow.mask)
        if allow.labels is not None:
            state.query_labels, state.row_labels = map(address, allow.labels)
            state.query_labels_batch_step, state.query_labels_step = _steps(allow.labels[0])
            state.row_labels_batch_step, state.row_labels_step = _steps(allow.labels[1])

    def _run(self, method: Method, both_ways: bool, *ranges: int) -> int:
        if method not in self._arguments:
            self._arguments[method] = method.arguments(self._most_queries, self._window.stride == 1)
        return method.kernel(both_ways).run(
            self.address, self._window.batches, *ranges, *self._arguments[method][0]
        )

    def scan(self, top: int, bottom: int, left: int, right: int, both_ways: bool = False) -> None:
        """Offers the queries from `top` the columns from `left`, which is a multiple of 64."""
        screen, direct, state = self._strategy.screen, self._strategy.direct, self.state
        while left < right:
            if screen is None or self._waiting:
                stop = right if screen is None else min(left + self._waiting, right)
                self._run(direct, both_ways, top, bottom, left, stop)
                self._waiting, left = max(self._waiting - ceiling(stop - left, 64) * 64, 0), stop
                continue
            start, left = left, self._run(screen, both_ways, top, bottom, left, right)
            if left - start >= FIRST_WAIT:
                self._wait = FIRST_WAIT
            if left < right:
                stop = min(left + screen.columns, right)
                if state.stopped_at < bottom:
                    self._run(direct, both_ways, state.stopped_at, bottom, left, stop)
                left, state.credit = stop, 16 * self._most_queries + 1024
                self._waiting, self._wait = self._wait, 4 * self._wait


def open_cuts(count: int, dtype: str, limit: float = np.nan) -> tuple[Host, Host]:
    """Limits and lasts that let any index through. Kernels read whole vectors, so there are some to spare."""
    return np.full(count + 64, limit, dtype), np.full(count + 64, 2**63 - 1, np.int64)


def tournament(count: int, size: int) -> Iterator[list[tuple[int, int, int, int]]]:
    """Rounds in which blocks of `size` rows meet each other once, and no block plays twice in a round.

    In the first round each block meets itself.
    """
    spans = [(start, min(start + size, count)) for start in range(0, count, size)]
    yield [span + span for span in spans]
    circle = len(spans) - 1 + len(spans) % 2
    for turn in range(circle):
        games = [(turn, circle)] + [
            ((turn + i) % circle, (turn - i) % circle) for i in range(1, circle // 2 + 1)
        ]
        yield [spans[a] + spans[b] for a, b in games if b < len(spans)]
