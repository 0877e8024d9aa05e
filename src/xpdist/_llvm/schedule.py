"""A list of kernel calls that is worked out once for some shapes, and run as often as those recur."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

import numpy as np

from xpdist._llvm.native import CACHE_LINE, Kernel, address
from xpdist._llvm.parallel import share
from xpdist._llvm.thread_pool import MOST_ARGUMENTS, thread_pool

Task = tuple[Kernel, Sequence[int], int]
"""A kernel, its integer arguments, and the number of pairs that it finishes."""

# A call that follows another within this many seconds is taken to be in a loop, such as a forward and a
# backward pass, and wakes its workers however small it is.
LOOP_SECONDS = 4e-4
# The C library gives any larger allocation fresh pages each time, so threads had better each make their own.
MOST_REUSED = 2**25 - 2**16

_pack_head, _pack_tail = struct.Struct("2q").pack, struct.Struct("7q").pack
_last_finished = [0.0]


class Schedule:
    """Tasks, each run as ``kernel(call, *arguments, *scratch)``, which `threads` threads draw in order.

    `scratch` holds the sizes of the parts that each thread needs. A schedule that `is_short` is one native
    call, which is worth waking `woken` workers for. Any other returns to Python after each task, as only
    Python can see an interrupt.
    """

    def __init__(
        self, tasks: Sequence[Task], threads: int, scratch: Sequence[int], *, woken: int, is_short: bool
    ) -> None:
        *offsets, self._size = itertools.accumulate([s + -s % CACHE_LINE for s in scratch], initial=0)
        self._tasks, self._pool, self.threads = tasks, thread_pool(), max(min(threads, len(tasks)), 1)
        self._table = np.array([(kernel.address, *own, *offsets) for kernel, own, _ in tasks], np.int64)
        assert self._table.shape[1] <= MOST_ARGUMENTS
        self._shape = self._table.shape[1], self._table.shape[1] - len(offsets), self._size
        self._pairs, self._worth_waking = sum([task[2] for task in tasks]), woken
        self._is_short = is_short and self._size * self.threads < MOST_REUSED
        self._whole = self._task_list(0, len(tasks), self.threads - 1)

    def _task_list(self, first: int, count: int, workers: int) -> bytes:
        """A `TaskList`, from its third field on."""
        tasks = address(self._table) + first * self._table.strides[0]
        return _pack_tail(self._pool.slots, workers, tasks, count, *self._shape)

    def run(self, call: bytes, advance: Callable[[int], object] = int) -> int:
        """The sum of what the kernels return. `advance` is told how many more pairs are finished."""
        pool, threads, woken = self._pool, self.threads, 0
        if not self._is_short:
            numbers = range(len(self._tasks))
            return sum(share(lambda some: self._run_each(some, call, advance), numbers, threads))
        if threads > 1:
            in_a_loop = perf_counter() - _last_finished[0] < LOOP_SECONDS
            woken = threads - 1 if in_a_loop else min(self._worth_waking, threads - 1)
            if pool.size < woken:
                pool.grow(woken)
        memory = np.empty(self._size * threads + CACHE_LINE, np.uint8) if self._size else None
        total = pool.run(_pack_head(0 if memory is None else address(memory), woken) + self._whole + call)
        if threads > 1:
            _last_finished[0] = perf_counter()
        advance(self._pairs)
        return total

    def _run_each(self, numbers: Iterator[int], call: bytes, advance: Callable[[int], object]) -> int:
        memory, total = np.empty(self._size + CACHE_LINE, np.uint8), 0
        for number in numbers:
            total += self._pool.run(_pack_head(address(memory), 0) + self._task_list(number, 1, 0) + call)
            advance(self._tasks[number][2])
        return total
