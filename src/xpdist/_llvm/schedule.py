"""A list of kernel calls that is worked out once for some shapes, and run as often as those recur."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

import numpy as np

from xpdist._engines.cpu.workload import LONGEST_TASK, threads_worth
from xpdist._engines.job import ignore_progress
from xpdist._llvm.native import CACHE_LINE, Kernel, address
from xpdist._llvm.parallel import share
from xpdist._llvm.thread_pool import MOST_ARGUMENTS, thread_pool

Task = tuple[Kernel, Sequence[int], int]
"""A kernel, its integer arguments, and the number of pairs that it finishes."""

# Calls that follow each other within this many seconds find the workers spinning, once those are woken.
SPIN_SECONDS = 1e-4
# The C library gives any larger allocation fresh pages each time, so threads had better each make their own.
MOST_REUSED = 2**25 - 2**16

_pack_head, _pack_tail = struct.Struct("2q").pack, struct.Struct("7q").pack
_last_finished = [0.0]


class Schedule:
    """Tasks, each run as ``kernel(call, *arguments, *scratch)``, which `threads` threads draw in order.

    `work` is that of all tasks together, and `scratch` the sizes of the parts that each thread needs.
    """

    def __init__(self, tasks: Sequence[Task], work: int, threads: int, scratch: Sequence[int] = ()) -> None:
        *offsets, self._size = itertools.accumulate([s + -s % CACHE_LINE for s in scratch], initial=0)
        self._tasks, self._pool, self.threads = tasks, thread_pool(), max(min(threads, len(tasks)), 1)
        self._table = np.array([(kernel.address, *own, *offsets) for kernel, own, _ in tasks], np.int64)
        assert self._table.shape[1] <= MOST_ARGUMENTS
        self._shape = self._table.shape[1], self._table.shape[1] - len(offsets), self._size
        self._pairs, self._worth_waking = sum([task[2] for task in tasks]), threads_worth(work) - 1
        # Python must see an interrupt soon, and can only do so between native calls.
        self._is_short = work <= self.threads * LONGEST_TASK // 2 and self._size * self.threads < MOST_REUSED
        self._whole = self._task_list(0, len(tasks), self.threads - 1)

    def _task_list(self, first: int, count: int, workers: int) -> bytes:
        """A `TaskList`, from its third field on."""
        tasks = address(self._table) + first * self._table.strides[0]
        return _pack_tail(self._pool.slots, workers, tasks, count, *self._shape)

    def run(self, call: bytes, advance: Callable[[int], object] = ignore_progress) -> int:
        """The sum of what the kernels return."""
        if not self._is_short:
            numbers = range(len(self._tasks))
            return sum(share(lambda some: self._run_each(some, call, advance), numbers, self.threads))
        in_a_loop = self.threads > 1 and perf_counter() - _last_finished[0] < SPIN_SECONDS
        total = self.run_natively(call, self.threads - 1 if in_a_loop else self._worth_waking)
        advance(self._pairs)
        return total

    def run_natively(self, call: bytes, woken: int) -> int:
        """All tasks in one native call, for which at most `woken` sleeping workers are woken."""
        pool, threads = self._pool, self.threads
        memory = np.empty(self._size * threads + CACHE_LINE, np.uint8)
        if pool.size < woken and pool.size < threads - 1:
            pool.grow(min(woken, threads - 1))
        total = pool.run(_pack_head(address(memory), woken) + self._whole + call)
        if threads > 1:
            _last_finished[0] = perf_counter()
        return total

    def _run_each(self, numbers: Iterator[int], call: bytes, advance: Callable[[int], object]) -> int:
        memory, total = np.empty(self._size + CACHE_LINE, np.uint8), 0
        for number in numbers:
            total += self._pool.run(_pack_head(address(memory), 0) + self._task_list(number, 1, 0) + call)
            advance(self._tasks[number][2])
        return total
