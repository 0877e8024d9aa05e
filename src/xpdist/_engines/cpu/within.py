"""All rows within a radius of each query, by a scan."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from xpdist._engines.cpu.kernels.search.candidates import bucket_hits_kernel, write_hits_kernel
from xpdist._engines.cpu.kernels.search.entries import ENTRY
from xpdist._engines.cpu.scanning import Scanner, open_cuts
from xpdist._engines.cpu.strategy import Strategy, Task, Tasks, across, parts, scattered, triangle
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.workload import ENTRY_WORK, SORTED_AT_ONCE, Host
from xpdist._engines.job import Job
from xpdist._engines.reductions.threshold import check_hits
from xpdist._llvm.native import address
from xpdist._llvm.parallel import share

FIRST_CAPACITY = 2**18
CUT_BYTES = 32

Found = tuple[Host, Host, Host]
"""Values, indices and offsets."""


class Tally:
    """Refuses a result that will not fit, as soon as the hits so far show it.

    Work is taken in a scattered order, or sorted rows would seem to have far more hits than they do.
    """

    def __init__(self, job: Job, pairs: int) -> None:
        self._job, self._all, self._lock = job, pairs, threading.Lock()
        self._hits = self._pairs = 0

    def add(self, hits: int, pairs: int) -> None:
        with self._lock:
            self._hits, self._pairs = self._hits + hits, self._pairs + pairs
            check_hits(self._job, self._hits, self._pairs / self._all)
        self._job.advance(pairs)


def scan_within(strategy: Strategy, window: Window, radius: float) -> Found:
    tally = Tally(strategy.load.job, window.n * window.m)
    if window.n * CUT_BYTES <= strategy.room // 2 and (tasks := triangle(strategy, window)):
        return _search(strategy, window, radius, tally, tasks)
    cut, threads = parts(strategy, window, strategy.room // 2 // CUT_BYTES)
    found: dict[int, Found] = {}

    def work(some: Iterator[tuple[slice, slice]]) -> None:
        for batches, queries in some:
            part = window.part(batches, queries)
            tasks = across(strategy, part, strategy.threads // threads)
            found[queries.start] = _search(strategy, part, radius, tally, tasks)

    ranges = list(cut)
    share(work, (ranges[number] for number in scattered(len(ranges))), threads)
    return in_one(found)


def in_one(found: dict[int, Found]) -> Found:
    """Joins the hits of ranges of queries, given by where those start."""
    if len(found) == 1:
        return found[0]
    values, indices, offsets = zip(*(found[start] for start in sorted(found)), strict=True)
    counts = np.concatenate([[0], *map(np.diff, offsets)])
    return np.concatenate(values), np.concatenate(indices), np.cumsum(counts, dtype=np.int64)


def _entries(count: int) -> Host:
    return np.empty((count, ENTRY.size), np.uint8)


def _search(strategy: Strategy, window: Window, radius: float, tally: Tally, tasks: Tasks) -> Found:
    limits, lasts = open_cuts(window.n, strategy.load.job.dtype, radius)
    shift = window.m.bit_length()

    def work(some: Iterator[Task]) -> list[Host]:
        scanner, chunks = Scanner(strategy, window, tasks.most_queries, 32), []
        state = scanner.state
        state.thresholds, state.threshold_indices, state.query_shift = address(limits), address(lasts), shift

        def count_hits(task: Task, buffer: Host) -> int:
            state.entries, state.capacity, state.hits = address(buffer), len(buffer), 0
            scanner.scan(task)
            return state.hits

        buffer = _entries(min(FIRST_CAPACITY, window.n * window.m, strategy.room // 2 // ENTRY.size + 1))
        for task in some:
            hits = count_hits(task, buffer)
            tally.add(hits, task.pairs)
            if hits > len(buffer):
                buffer = _entries(min(2 * hits, task.pairs))
                count_hits(task, buffer)
            if hits:
                chunks.append(buffer[:hits].copy())
        return chunks

    chunks = list(itertools.chain.from_iterable(share(work, tasks.scattered(), tasks.threads)))
    return _in_order(strategy, chunks, window.n, shift, tasks.threads)


def _in_order(strategy: Strategy, chunks: list[Host], n: int, shift: int, threads: int) -> Found:
    program, offsets = strategy.load.program, np.zeros(n + 1, np.int64)
    group, finish = bucket_hits_kernel(program.machine), write_hits_kernel(program.machine, program.real)
    for chunk in chunks:
        group.run(address(chunk), len(chunk), shift, address(offsets[1:]), 0)
    np.cumsum(offsets, out=offsets)
    count, places = int(offsets[-1]), offsets.copy()
    hits = _entries(count)
    while chunks:
        chunk = chunks.pop()
        group.run(address(chunk), len(chunk), shift, address(places), address(hits))
    values, indices = np.empty(count, strategy.load.job.dtype), np.empty(count, np.int64)

    def work(ranges: Iterator[tuple[int, int]]) -> None:
        for first, last in ranges:
            finish.run(address(hits), address(offsets), first, last, shift, address(values), address(indices))

    edges = [*np.searchsorted(offsets, np.arange(0, count, SORTED_AT_ONCE)).tolist(), n]
    share(work, itertools.pairwise(edges), min(threads, strategy.load.threads_for(count * ENTRY_WORK)))
    return values, indices, offsets
