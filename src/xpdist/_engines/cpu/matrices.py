"""Matrices and listed pairs, made ready for operands of some shapes, dtypes and strides."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._engines.cpu.kernels.matrix import Layout
from xpdist._engines.cpu.kernels.reading import reading_kernel
from xpdist._engines.cpu.matrix_tasks import (
    Problem,
    listed_schedule,
    matrix_schedule,
    narrowing_schedule,
    rough_schedule,
)
from xpdist._engines.cpu.results import Fill, Sizes
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.job import Job, ignore_progress
from xpdist._ir.graph import graph_of
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address
from xpdist._llvm.schedule import Schedule

# A float32 matrix of at least this many pairs first tries a few. If some overflow or underflow, so that
# repairs would take longer than float64 does, it is computed in float64.
WORTH_A_SAMPLE, SAMPLE, TOO_MANY_REPAIRS = 2**17, 8, 2

_packed_arrays, _packed_rest = struct.Struct("3q").pack, struct.Struct("14q").pack


class _Source(NamedTuple):
    """An operand, all but its address. Steps are in bytes."""

    dtype: np.dtype[Any]
    contiguous: bool
    batch_step: int
    row_step: int
    feature_step: int

    @staticmethod
    def of(rows: Host) -> _Source:
        contiguous, size = rows.flags.c_contiguous, rows.itemsize
        steps = (rows.shape[-1] * size, size) if contiguous else rows.strides[-2:]
        return _Source(
            rows.dtype, contiguous, rows.strides[0] if rows.ndim == 3 and len(rows) > 1 else 0, *steps
        )

    def read_bytes(self, load: Workload) -> int:
        """The scratch that a row is read into, if any."""
        graph = load.program.graph
        return (
            0
            if self.contiguous and (graph.packed or self.dtype == graph.dtype)
            else load.d * load.program.real.size
        )


_Sources = tuple[_Source, _Source]


def matrix(machine: Machine, job: Job, x: Host, y: Host | None, once: bool) -> tuple[Fill, Sizes]:
    """For operands with or without a batch axis."""
    layout = Layout.MIRRORED if y is None and job.formula.symmetric else Layout.FULL
    y = x if y is None else y
    shape = *max(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2]
    return _matrix(Workload(machine, job, x.shape[-1]), x, y, layout, once), shape


def condensed(machine: Machine, job: Job, x: Host, _: None, once: bool) -> tuple[Fill, Sizes]:
    *lead, n, d = x.shape
    return _matrix(Workload(machine, job, d), x, x, Layout.CONDENSED, once), (*lead, n * (n - 1) // 2)


def pairs(
    machine: Machine, job: Job, x: Host, y: Host, once: bool, chosen: tuple[Host, Host] | None = None
) -> tuple[Fill, Sizes]:
    """The `chosen` row numbers must outlive the result, and their rows must need no reading."""
    load, count = Workload(machine, job, x.shape[1]), len(x if chosen is None else chosen[0])
    sources, numbers = (_Source.of(x), _Source.of(y)), (0, 0) if chosen is None else map(address, chosen)
    return _fill(load, listed_schedule(load, count, _read(load, sources)), sources, (0, 0, 0, *numbers)), (
        count,
    )


def _read(load: Workload, sources: _Sources) -> tuple[int, int]:
    return sources[0].read_bytes(load), sources[1].read_bytes(load)


def _fill(
    load: Workload, schedule: Schedule, sources: _Sources, fields: Iterable[int], *, counted: bool = True
) -> Fill:
    """`fields` are those of a `Call` after d."""
    machine, real, run = load.program.machine, load.program.real, schedule.run
    x, y = sources
    left = reading_kernel(machine, x.dtype, real) if x.read_bytes(load) else None
    right = reading_kernel(machine, y.dtype, real) if y.read_bytes(load) else None
    rest = _packed_rest(
        left.address if left else 0, *x[2:], right.address if right else 0, *y[2:], load.d, *fields
    )
    rest += load.parameters
    # The call has the addresses of the readers and of the parameters, which must live as long as it does.
    held = load.job.advance if counted else ignore_progress, load, left, right
    return lambda x, y, out: run(_packed_arrays(x, y, out) + rest, held[0])


def _matrix(load: Workload, x: Host, y: Host, layout: Layout, once: bool) -> Fill:
    sources, batches = (_Source.of(x), _Source.of(y)), max(len(x), len(y)) if x.ndim == 3 else 1
    problem, graph = (
        Problem(batches, x.shape[-2], y.shape[-2], layout, _read(load, sources)),
        load.program.graph,
    )
    # A progress bar would be told of the pairs of a larger problem.
    schedule = rough_schedule(load, problem) if once and load.job.advance is ignore_progress else None
    schedule = schedule or load.job.decided(
        ("matrix", problem, load.d), lambda: matrix_schedule(load, problem)
    )
    fill = _fill(load, schedule, sources, (layout, problem.n, problem.m, 0, 0))
    if (
        graph.dtype != "float32"
        or graph.doubt is None
        or graph.tiling is None
        or problem.pairs < WORTH_A_SAMPLE
    ):
        return fill
    # Read straight into float64, wider rows would miss their rounding to the working dtype.
    if not all(np.can_cast(source.dtype, np.float32) for source in sources):
        return fill
    is_extreme = _sampler(load, sources, problem)
    widened = cache(lambda: _widened(load, sources, problem) or fill)
    return lambda x, y, out: (widened() if is_extreme(x, y) else fill)(x, y, out)


def _sampler(load: Workload, sources: _Sources, problem: Problem) -> Callable[[int, int], bool]:
    """The rows of y are taken from its end, to stay off the diagonal."""
    (x, y), schedule = sources, listed_schedule(load, SAMPLE, problem.read)
    last, steps = (problem.m - 1) * y.row_step, (problem.n // SAMPLE, -(problem.m // SAMPLE))
    spaced = x._replace(row_step=x.row_step * steps[0]), y._replace(row_step=y.row_step * steps[1])
    count_repairs = _fill(load, schedule, spaced, [0] * 5, counted=False)

    def is_extreme(first: int, second: int) -> bool:
        values = np.empty(SAMPLE, np.float32)
        return count_repairs(first, second + last, address(values)) >= TOO_MANY_REPAIRS

    return is_extreme


def _widened(load: Workload, sources: _Sources, problem: Problem) -> Fill | None:
    job, formula = load.job, load.job.formula
    graph = graph_of(formula, "float64")
    # Gradients run graphs that are derived from the formula's.
    if isinstance(graph, str) or graph_of(formula, "float32") is not job.graph:
        return None
    columns = {name: to_numpy(formula.parameters[name]).astype(np.float64) for name in graph.columns}
    formula = replace(formula, parameters={**formula.parameters, **columns})
    wide = Workload(load.program.machine, replace(job, formula=formula, graph=graph, dtype="float64"), load.d)
    schedule = narrowing_schedule(wide, problem._replace(read=_read(wide, sources)))
    if schedule is None:
        return None
    return _fill(wide, schedule, sources, (problem.layout, problem.n, problem.m, 0, 0))
