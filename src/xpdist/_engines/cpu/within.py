"""All rows within a radius of each query."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from xpdist._engines.capacity import check_hits
from xpdist._engines.cpu.jit.native import address
from xpdist._engines.cpu.kernels.candidates import group_kernel, within_kernel
from xpdist._engines.cpu.kernels.ordering import ENTRY
from xpdist._engines.cpu.nearest import ENTRY_WORK
from xpdist._engines.cpu.pool import share
from xpdist._engines.cpu.scanning import Scanner, Strategy, Window, open_cuts, tournament
from xpdist._engines.cpu.workload import Host
from xpdist._engines.job import Job

FIRST_CAPACITY = 2**18
# A task that finds every one of its pairs must still be short.
MOST_PAIRS = 2**23
SORTED_AT_ONCE = 2**16

Task = tuple[int, int, int, int]
"""Ranges of queries and of columns."""
Found = tuple[Host, Host, Host]
"""Values, indices and offsets."""


class _Tally:
    """Refuses a result that will not fit, as soon as the hits so far show it."""

    def __init__(self, job: Job, pairs: int) -> None:
        self._job, self._all, self._lock = job, pairs, threading.Lock()
        self._hits = self._pairs = 0

    def add(self, hits: int, pairs: int) -> None:
        with self._lock:
            self._hits, self._pairs = self._hits + hits, self._pairs + pairs
            check_hits(self._job, self._hits, self._pairs / self._all)
        self._job.advance(pairs)


def within(strategy: Strategy, window: Window, radius: float) -> Found:
    tally = _Tally(strategy.load.job, window.n * window.m)
    if size := strategy.tournament_size(window):
        games = itertools.chain.from_iterable(tournament(window.n, size))
        return _search(strategy, window, radius, tally, games, size, strategy.threads, once=True)
    parts, threads = strategy.parts(window, strategy.room // 32)
    found: dict[int, Found] = {}

    def work(some: Iterator[tuple[slice, slice]]) -> None:
        for batches, queries in some:
            part, sharing = window.part(batches, queries), strategy.threads // threads
            tasks = ((0, part.n, *span) for span in strategy.spans(part, sharing, MOST_PAIRS))
            found[queries.start] = _search(strategy, part, radius, tally, tasks, part.n, sharing, once=False)

    share(work, parts, threads)
    if len(found) == 1:
        return found[0]
    values, indices, offsets = zip(*(found[start] for start in sorted(found)), strict=True)
    counts = np.concatenate([[0], *map(np.diff, offsets)])
    return np.concatenate(values), np.concatenate(indices), np.cumsum(counts, dtype=np.int64)


def _entries(count: int) -> Host:
    return np.empty((count, ENTRY.size), np.uint8)


def _search(
    strategy: Strategy,
    window: Window,
    radius: float,
    tally: _Tally,
    tasks: Iterable[Task],
    most_queries: int,
    threads: int,
    *,
    once: bool,
) -> Found:
    """If each pair comes up only `once`, tasks off the diagonal serve both of its rows."""
    limits, lasts = open_cuts(window.n, strategy.load.job.dtype, radius)
    shift = window.m.bit_length()

    def work(some: Iterator[Task]) -> list[Host]:
        scanner, chunks = Scanner(strategy, window, most_queries, 32), []
        state, buffer = (
            scanner.state,
            _entries(min(FIRST_CAPACITY, window.n * window.m, strategy.room // 16 + 1)),
        )
        state.limits, state.lasts, state.query_shift = address(limits), address(lasts), shift
        for top, bottom, left, right in some:
            both_ways = once and top != left
            pairs = (bottom - top) * (right - left) * (1 + both_ways)
            for is_repeat in (False, True):
                state.entries, state.capacity, state.hits = address(buffer), len(buffer), 0
                scanner.scan(top, bottom, left, right, both_ways)
                if not is_repeat:
                    tally.add(state.hits, pairs)
                if state.hits <= len(buffer):
                    break
                buffer = _entries(min(2 * state.hits, pairs))
            chunks += [buffer[: state.hits].copy()] if state.hits else []
        return chunks

    chunks = list(itertools.chain.from_iterable(share(work, tasks, threads)))
    return _in_order(strategy, chunks, window.n, shift, threads)


def _in_order(strategy: Strategy, chunks: list[Host], n: int, shift: int, threads: int) -> Found:
    program, offsets = strategy.load.program, np.zeros(n + 1, np.int64)
    group, finish = group_kernel(program.machine), within_kernel(program.machine, program.real)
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
