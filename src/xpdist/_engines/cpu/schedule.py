"""Calls of kernels that are worked out once for some shapes, and then run as often as those recur."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

import numpy as np

from xpdist._engines.cpu.jit.crew import MOST_ARGUMENTS, STACK_SCRATCH, crew_for
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import CACHE_LINE, Kernel, address
from xpdist._engines.cpu.pool import share
from xpdist._engines.cpu.workload import LONGEST_TASK, threads_worth
from xpdist._engines.job import ignore_progress

Task = tuple[Kernel, Sequence[int], int]
"""A kernel, its integer arguments, and the pairs that it finishes."""

# Calls that follow each other within this many seconds find the helpers watching, once those are woken.
BURST = 1e-4
# The C library gives any larger allocation fresh pages each time, so threads had better each make their own.
MOST_REUSED = 2**25 - 2**16

_packed_start = struct.Struct("2q").pack
_last_finished = [0.0]


class Schedule:
    """Tasks, each run as ``kernel(call, *arguments, *scratch)``, which `threads` threads draw in order.

    `work` is that of all tasks together, and `scratch` the sizes of the parts that each thread needs.
    """

    def __init__(
        self, machine: Machine, tasks: Sequence[Task], work: int, threads: int, scratch: Sequence[int] = ()
    ) -> None:
        *offsets, self._size = itertools.accumulate((s + -s % CACHE_LINE for s in scratch), initial=0)
        self._tasks, self._crew, self.threads = tasks, crew_for(machine), max(min(threads, len(tasks)), 1)
        self._table = np.array([(kernel.address, *own, *offsets) for kernel, own, _ in tasks], np.int64)
        assert self._table.shape[1] <= MOST_ARGUMENTS
        self._shape = self._table.shape[1], self._table.shape[1] - len(offsets), self._size
        self._pairs, self._worth_waking = sum(task[2] for task in tasks), threads_worth(work) - 1
        # Python must see an interrupt soon, and can only do so between native calls.
        self._is_brief = work <= self.threads * LONGEST_TASK // 2 and self._size * self.threads < MOST_REUSED
        self._whole = self._order(0, len(tasks), self.threads - 1)

    def _order(self, first: int, count: int, helpers: int) -> bytes:
        """An `Order`, from its third field."""
        tasks = address(self._table) + first * self._table.strides[0]
        return struct.pack("7q", self._crew.seats, helpers, tasks, count, *self._shape)

    def run(self, call: bytes, advance: Callable[[int], object] = ignore_progress) -> int:
        """The sum of what the kernels return."""
        if not self._is_brief:
            return sum(
                share(lambda some: self._run_each(some, call, advance), range(len(self._tasks)), self.threads)
            )
        crew, threads = self._crew, self.threads
        memory = (
            None if self._size <= STACK_SCRATCH else np.empty(self._size * threads + CACHE_LINE, np.uint8)
        )
        scratch = 0 if memory is None else address(memory)
        if threads == 1:
            total = crew.lead(_packed_start(scratch, 0) + self._whole + call)
        else:
            woken = threads - 1 if perf_counter() - _last_finished[0] < BURST else self._worth_waking
            if crew.size < woken and crew.size < threads - 1:
                crew.grow(min(woken, threads - 1))
            total = crew.lead(_packed_start(scratch, woken) + self._whole + call)
            _last_finished[0] = perf_counter()
        advance(self._pairs)
        return total

    def _run_each(self, numbers: Iterator[int], call: bytes, advance: Callable[[int], object]) -> int:
        memory, total = np.empty(self._size + CACHE_LINE, np.uint8), 0
        for number in numbers:
            total += self._crew.lead(_packed_start(address(memory), 0) + self._order(number, 1, 0) + call)
            advance(self._tasks[number][2])
        return total
