"""A job as the kernels take it, and the sizes into which its work is cut."""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.printer import packed_parameters
from xpdist._engines.cpu.kernels.program import program_for
from xpdist._engines.cpu.tuning import LONGEST_TASK
from xpdist._engines.job import Job
from xpdist._llvm.machine import Machine

Host: TypeAlias = np.ndarray[Any, Any]

TINY = 2**16
"""Below this, preparing tiles takes longer than computing each pair on its own."""
PAIRWISE_PENALTY = 8
"""How much slower a pair is on its own than in a tile."""
ENTRY_WORK = 2**12
"""Sorting one search result."""
SORTED_AT_ONCE = 2**16


class Workload:
    """Holds on to the parameters whose addresses the kernels are given."""

    __slots__ = ("_columns", "d", "job", "parameters", "program")

    def __init__(self, machine: Machine, job: Job, d: int) -> None:
        graph, values = job.graph, job.formula.parameters
        assert graph is not None
        self.job, self.d, self.program = job, d, program_for(machine, graph, d)
        self._columns = [to_numpy(values[name]) for name in graph.columns]
        self.parameters = packed_parameters(graph, values, self._columns) if values else b""

    @property
    def parameters_address(self) -> int:
        return ctypes.c_void_p.from_buffer(ctypes.c_char_p(self.parameters)).value or 0

    def task_pairs(self, pair_work: int) -> int:
        """How many pairs a task may hold. In short rows it is a repair that takes the time."""
        return max(LONGEST_TASK // (pair_work + self.program.fallback_cost), 1)

    def threads_for(self, work: int) -> int:
        return max(min(self.job.threads, threads_worth(work)), 1)

    def crew_for(self, work: int) -> int:
        """The threads of a `Schedule`."""
        return self.threads_for(work * tuning.SPINNING_GAIN)


def threads_worth(work: int) -> int:
    return work // tuning.WORTH_A_THREAD


def batch_step(rows: Host) -> int:
    """Elements from one batch to the next. A single batch serves them all."""
    return 0 if rows.shape[0] == 1 else rows.shape[1] * rows.shape[2]
