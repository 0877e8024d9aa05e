"""The k nearest rows of each query."""

from __future__ import annotations

import math
import queue
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from xpdist._engines.cpu.jit.native import Scratch, address
from xpdist._engines.cpu.kernels.candidates import nearest_kernel
from xpdist._engines.cpu.kernels.ordering import ENTRY, LARGEST
from xpdist._engines.cpu.pool import share
from xpdist._engines.cpu.scanning import Scanner, Strategy, Window, open_cuts, tournament
from xpdist._engines.cpu.workload import Host, ceiling
from xpdist._engines.job import ignore_progress

# Lists beyond this size no longer stay in any cache, and cost more to fault in than to scan again.
LIST_BYTES = 2**25
# Sorting an entry takes about as long as this much of `Program.work`.
ENTRY_WORK = 2**12
Advance = Callable[[int], object]


class _Lists:
    """Each query's candidates so far, and the cut that a further one must make."""

    def __init__(self, window: Window, k: int, dtype: str, cuts: tuple[Host, Host] | None) -> None:
        count, self._k, self._capacity = window.batches * window.n, k, _capacity(k, window.m)
        self._limits, self._lasts = open_cuts(count, dtype)
        if cuts is not None:
            self._limits[:count], self._lasts[:count] = cuts
        self._counts, self._entries = np.zeros(count, np.int64), Scratch(count * self._capacity * ENTRY.size)
        self.warm_up = 64 + (k if cuts is not None else 64 + 4 * k)

    def lend(self, scanner: Scanner) -> Scanner:
        state = scanner.state
        state.k, state.capacity, state.entries = self._k, self._capacity, self._entries.parts[0]
        state.limits, state.lasts, state.counts = map(address, (self._limits, self._lasts, self._counts))
        return scanner


def _capacity(k: int, m: int) -> int:
    return min(2 * k, max(m, k) + 1)


def _bytes_a_query(k: int, m: int) -> int:
    return _capacity(k, m) * ENTRY.size + 32


def nearest(strategy: Strategy, window: Window, k: int) -> tuple[Host, Host]:
    job, shape = strategy.load.job, (window.batches, window.n, k)
    values, indices = np.empty(shape, job.dtype), np.empty(shape, np.int64)
    size = strategy.tournament_size(window)
    if size and window.n * _bytes_a_query(k, window.m) <= job.max_memory // 2 and k * 256 <= window.m:
        _among_themselves(strategy, window, size, values, indices)
        return values, indices
    room = min(2 * strategy.room, LIST_BYTES)
    parts, threads = strategy.parts(window, room // _bytes_a_query(k, window.m))

    def work(some: Iterator[tuple[slice, slice]]) -> None:
        for part in some:
            found = values[part], indices[part]
            _search(strategy, window.part(*part), strategy.threads // threads, job.advance, *found)

    share(work, parts, threads)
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
        strategy, replace(window, stride=window.stride * stride), threads, ignore_progress, values, indices
    )
    return values[0, :, -1], np.where(indices[0, :, -1] < 0, LARGEST, indices[0, :, -1])


def _search(
    strategy: Strategy, window: Window, threads: int, advance: Advance, values: Host, indices: Host
) -> None:
    """Fills `values` and `indices`, which are contiguous."""
    cuts = _sampled_cuts(strategy, window, values.shape[2], threads)
    _scan(strategy, window, cuts, threads, advance, values, indices)
    if cuts is not None and (short := np.flatnonzero((indices[0, :, -1] < 0) & (cuts[1] != LARGEST))).size:
        again = np.ascontiguousarray(values[:, short]), np.ascontiguousarray(indices[:, short])
        _scan(strategy, window.selection(short), None, threads, ignore_progress, *again)
        values[:, short], indices[:, short] = again


def _scan(
    strategy: Strategy,
    window: Window,
    cuts: tuple[Host, Host] | None,
    threads: int,
    advance: Advance,
    values: Host,
    indices: Host,
) -> None:
    n, k = window.n, values.shape[2]

    def work(spans: Iterator[tuple[int, int]]) -> tuple[Scanner, _Lists]:
        lists = _Lists(window, k, strategy.load.job.dtype, cuts)
        scanner = lists.lend(Scanner(strategy, window, n, lists.warm_up))
        for left, right in spans:
            scanner.scan(0, n, left, right)
            advance(window.batches * n * (right - left))
        return scanner, lists

    threads = min(threads, strategy.threads_for(window))
    finished = share(work, strategy.spans(window, threads), threads)
    _write(strategy, [scanner for scanner, _ in finished], threads, values, indices)


def _write(strategy: Strategy, scanners: list[Scanner], threads: int, values: Host, indices: Host) -> None:
    program, k = strategy.load.program, values.shape[2]
    states, count = np.array([scanner.address for scanner in scanners], np.int64), values.size // k
    threads = min(threads, strategy.load.threads_for(values.size * len(scanners) * ENTRY_WORK))
    kernel, step = (
        nearest_kernel(program.machine, program.real),
        min(ceiling(count, threads), ceiling(2**17, k)),
    )

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            kernel.run(
                address(states),
                len(states),
                start,
                min(start + step, count),
                address(values),
                address(indices),
            )

    share(work, range(0, count, step), threads)


def _among_themselves(strategy: Strategy, window: Window, size: int, values: Host, indices: Host) -> None:
    """Computes each pair once. A block is in one task at a time, so all threads can use the same lists."""
    job = strategy.load.job
    lists = _Lists(window, values.shape[2], job.dtype, None)
    scanners = [lists.lend(Scanner(strategy, window, size, lists.warm_up)) for _ in range(strategy.threads)]
    idle: queue.SimpleQueue[Scanner] = queue.SimpleQueue()
    for scanner in scanners:
        idle.put(scanner)

    def work(games: Iterator[tuple[int, int, int, int]]) -> None:
        scanner = idle.get()
        for top, bottom, left, right in games:
            scanner.scan(top, bottom, left, right, both_ways=top != left)
            job.advance((bottom - top) * (right - left) * (1 + (top != left)))
        idle.put(scanner)

    for games in tournament(window.n, size):
        share(work, games, strategy.threads)
    _write(strategy, scanners[:1], strategy.threads, values, indices)
