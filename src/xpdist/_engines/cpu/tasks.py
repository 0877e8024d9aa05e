"""Sizing tasks and choosing a number of threads, from an amount of work."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from xpdist._base.arrays import to_numpy
from xpdist._base.spans import ceil_div
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.printer import packed_parameters
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.job import Job
from xpdist._llvm.schedule import Schedule, Task


def task_pairs(program: Program, pair_work: int) -> int:
    """How many pairs a task may hold. In short rows it is recomputing a pair that takes the time."""
    return max(tuning.LONGEST_TASK // (pair_work + program.fallback_cost), 1)


def task_size(count: int, threads: int, least: int) -> int:
    """How many of `count` items a task takes. Each thread gets several tasks, if those hold `least` items."""
    if threads == 1:
        return count
    return ceil_div(count, threads * min(max(count // (threads * least), 1), tuning.TASKS_A_THREAD))


def threads_for(work: int, most: int) -> int:
    """For tasks that Python hands out, which must first wake the workers."""
    return max(min(most, work // tuning.WORTH_A_THREAD), 1)


def native_threads_for(work: int, most: int) -> int:
    """For a `Schedule`, which also uses workers that are still spinning after an earlier call."""
    return threads_for(work * tuning.SPINNING_GAIN, most)


def is_short(work: int, threads: int) -> bool:
    """Whether these threads finish the work so soon that an interrupt can wait for them."""
    return work <= threads * tuning.LONGEST_TASK // 2


def scheduled(tasks: Sequence[Task], work: int, threads: int, scratch: Sequence[int] = ()) -> Schedule:
    """`work` is that of all tasks together."""
    short = is_short(work, min(threads, len(tasks)))
    return Schedule(tasks, threads, scratch, woken=work // tuning.WORTH_A_THREAD - 1, is_short=short)


def kernel_parameters(job: Job) -> bytes:
    """The job's parameters as kernels read them. They hold addresses, which are valid while the job lives."""
    graph, values = job.graph, job.formula.parameters
    assert graph is not None
    if not values:
        return b""
    return packed_parameters(graph, values, [to_numpy(values[name]) for name in graph.feature_params])


def address_of(record: bytes) -> int:
    """It is valid for as long as the bytes live."""
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(record)).value or 0
