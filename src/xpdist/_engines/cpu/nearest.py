"""The k nearest rows of each query, by a scan that keeps a list and a limit for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.search.candidates import list_capacity, write_top_k_kernel
from xpdist._engines.cpu.kernels.search.entries import ENTRY, MAX_INT64
from xpdist._engines.cpu.scanning import Scanner, open_cuts
from xpdist._engines.cpu.strategy import Strategy, Task, Tasks, across, parts, triangle
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.workload import ENTRY_WORK, SORTED_AT_ONCE, Host
from xpdist._engines.job import ignore_progress
from xpdist._llvm.native import Scratch, address
from xpdist._llvm.parallel import share

# Lists beyond this size no longer stay in any cache, and cost more to fault in than to scan again.
LIST_BYTES = 2**25
Advance = Callable[[int], object]


class _Lists:
    """Each query's candidates so far, and the cut that a further one must make."""

    def __init__(self, strategy: Strategy, window: Window, k: int, cuts: tuple[Host, Host] | None) -> None:
        self._strategy, self._window, self._k, self._capacity = (
            strategy,
            window,
            k,
            list_capacity(k, window.m),
        )
        count = window.batches * window.n
        self._limits, self._lasts = open_cuts(count, strategy.load.job.dtype)
        if cuts is not None:
            self._limits[:count], self._lasts[:count] = cuts
        self._counts, self._entries = (
            np.zeros((count, 2), np.int64),
            Scratch(count * self._capacity * ENTRY.size),
        )
        self._warm_up = 64 + (k if cuts is not None else 64 + 4 * k)

    def fill(self, tasks: Tasks, advance: Advance) -> None:
        def work(some: Iterator[Task]) -> None:
            scanner = Scanner(self._strategy, self._window, tasks.most_queries, self._warm_up)
            state = scanner.state
            state.k, state.capacity, state.entries = self._k, self._capacity, self._entries.parts[0]
            state.thresholds, state.threshold_indices, state.counts = map(
                address, (self._limits, self._lasts, self._counts)
            )
            state.is_shared = tasks.threads > 1
            for task in some:
                scanner.scan(task)
                advance(self._window.batches * task.pairs)

        share(work, tasks.in_order(), tasks.threads)

    def write(self, values: Host, indices: Host, threads: int) -> None:
        load, count, k = self._strategy.load, len(self._counts), self._k
        threads = min(threads, load.threads_for(values.size * ENTRY_WORK))
        step = min(ceil_div(count, threads), ceil_div(SORTED_AT_ONCE, k))
        kernel = write_top_k_kernel(load.program.machine, load.program.real)
        lists = self._entries.parts[0], address(self._counts), k, self._capacity

        def work(starts: Iterator[int]) -> None:
            for start in starts:
                kernel.run(*lists, start, min(start + step, count), address(values), address(indices))

        share(work, range(0, count, step), threads)


def scan_nearest(strategy: Strategy, window: Window, k: int, advance: Advance) -> tuple[Host, Host]:
    job, shape = strategy.load.job, (window.batches, window.n, k)
    values, indices = np.empty(shape, job.dtype), np.empty(shape, np.int64)
    list_bytes = list_capacity(k, window.m) * ENTRY.size + 32
    # With long lists the candidates take the time, and there are as many of them either way.
    if (
        window.n * list_bytes <= job.max_memory // 2
        and k * 256 <= window.m
        and (tasks := triangle(strategy, window))
    ):
        lists = _Lists(strategy, window, k, None)
        lists.fill(tasks, advance)
        lists.write(values, indices, strategy.threads)
        return values, indices
    cut, threads = parts(strategy, window, min(strategy.room, LIST_BYTES) // list_bytes)

    def work(some: Iterator[tuple[slice, slice]]) -> None:
        for part in some:
            found = values[part], indices[part]
            _search(strategy, window.part(*part), strategy.threads // threads, advance, *found)

    share(work, cut, threads)
    return values, indices


def _sampled_cuts(strategy: Strategy, window: Window, k: int, threads: int) -> tuple[Host, Host] | None:
    """Cuts that very likely leave k rows, from a search of evenly spaced ones.

    They spare a large k most of its candidates, and any k a corpus whose rows come ever nearer.
    """
    # Primes, as rows often repeat with a round period.
    stride = 127 if k < 32 else 31
    expected = k / stride
    rank = min(math.ceil(expected + 3.5 * math.sqrt(expected) + 2), k)
    if window.batches > 1 or window.m < 8 * stride * max(rank, 4) or window.n * k < 256:
        return None
    shape, dtype = (1, window.n, rank), strategy.load.job.dtype
    values, indices = np.empty(shape, dtype), np.empty(shape, np.int64)
    _search(
        strategy, window._replace(stride=window.stride * stride), threads, ignore_progress, values, indices
    )
    return values[0, :, -1], np.where(indices[0, :, -1] < 0, MAX_INT64, indices[0, :, -1])


def _search(
    strategy: Strategy, window: Window, threads: int, advance: Advance, values: Host, indices: Host
) -> None:
    """Fills `values` and `indices`, which are contiguous."""
    k = values.shape[2]
    cuts = _sampled_cuts(strategy, window, k, threads) if strategy.tree is None else None
    lists = _Lists(strategy, window, k, cuts)
    lists.fill(across(strategy, window, threads), advance)
    lists.write(values, indices, threads)
    if cuts is None or not (short := np.flatnonzero((indices[0, :, -1] < 0) & (cuts[1] != MAX_INT64))).size:
        return
    del lists
    window, again = window.selection(short), (values.take(short, 1), indices.take(short, 1))
    lists = _Lists(strategy, window, k, None)
    lists.fill(across(strategy, window, threads), ignore_progress)
    lists.write(*again, threads)
    values[:, short], indices[:, short] = again
