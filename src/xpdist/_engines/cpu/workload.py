"""A job as the kernels take it, and the sizes into which its work is cut."""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.printer import packed_parameters
from xpdist._engines.cpu.kernels.program import program_for
from xpdist._engines.job import Job
from xpdist._llvm.machine import Machine

Host: TypeAlias = np.ndarray[Any, Any]

# Work is counted as `Program.work` does. A core gets through about 2**28 of it in a millisecond.
LONGEST_TASK = 2**30
"""Short enough for an interrupt even when every pair has to be recomputed, a hundred times more slowly."""
WORTH_A_THREAD = 2**24
WATCHING_HELPERS = 16
"""A helper that is already watching for tasks is worth asking for this many times less."""
TINY = 2**16
"""Below this, preparing tiles takes longer than computing each pair on its own."""
PAIRWISE_PENALTY = 8
"""How much slower a pair is on its own than in a tile."""
ENTRY_WORK = 2**12
"""Sorting one search result."""
SORTED_AT_ONCE = 2**16
BLOCK_BYTES = 2**18
"""Panels are packed in blocks that stay in the second-level cache."""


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
        return max(LONGEST_TASK // (pair_work + self.program.repair_cost), 1)

    def threads_for(self, work: int) -> int:
        return max(min(self.job.threads, threads_worth(work)), 1)

    def crew_for(self, work: int) -> int:
        """The threads of a `Schedule`."""
        return self.threads_for(work * WATCHING_HELPERS)


def threads_worth(work: int) -> int:
    return work // WORTH_A_THREAD


def batch_step(rows: Host) -> int:
    """Elements from one batch to the next. A single batch serves them all."""
    return 0 if rows.shape[0] == 1 else rows.shape[1] * rows.shape[2]


def even_step(count: int, most: int, multiple: int = 1) -> int:
    """The step that cuts `count` into the fewest parts of `most` or so, all of about one size."""
    return ceil_div(ceil_div(count, ceil_div(count, max(most, 1))), multiple) * multiple
