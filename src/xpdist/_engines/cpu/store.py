"""Matrices, triangles and listed pairs on the CPU: their plans, and the executables that fill them."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, is_contiguous, to_numpy
from xpdist._base.cache import remembered
from xpdist._engines.base import Executable
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.reading import reading_kernel
from xpdist._engines.cpu.store_tasks import Matrix, StoreKernel
from xpdist._engines.cpu.tasks import kernel_parameters
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs, Shape
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.store import Store
from xpdist._ir.graph import graph_of
from xpdist._llvm.native import address
from xpdist._llvm.schedule import Schedule
from xpdist._llvm.values import F32

HUGE_PAGE = 2**21

_pack_addresses, _pack_sizes = struct.Struct("5q").pack, struct.Struct("2q").pack


class StorePlan(NamedTuple):
    kernel: StoreKernel


def estimates(problem: Problem) -> dict[StorePlan, float]:
    def estimated() -> dict[StorePlan, float]:
        seconds = 1e-9 / tuning.WORK_A_NANOSECOND
        return {StorePlan(kernel): work * seconds for kernel, work in Matrix(shared).work().items()}

    return remembered(("estimates", shared := _size_class(problem)), estimated)


def build(problem: Problem, plan: StorePlan) -> Executable:
    def prepared() -> tuple[_Fill, Callable[[Job, int, int], bool] | None]:
        matrix = Matrix(shared)
        return _Fill(matrix, matrix.schedule(plan.kernel)), _sampler(matrix)

    fill, sample = remembered((plan, shared := _size_class(problem)), prepared)
    shape, sizes = _result_shape(problem), _pack_sizes(problem.n, problem.m)
    allocate, count = _allocator(problem, shape), math.prod(shape)

    def run(job: Job, pairs: Pairs, store: Store) -> Array:
        out = allocate() if store.out is None else _checked(to_numpy(store.out), shape, problem.dtype)
        x, y, numbers = address(pairs.x), address(pairs.y), [0, 0]
        if pairs.numbers is not None:
            numbers = [address(_checked(each, shape, "int64")) for each in pairs.numbers]
        if sample is not None and sample(job, x, y) and _fill_in_float64(problem, job, x, y, out):
            return out
        if shared is problem:
            fill(job, _pack_addresses(x, y, address(out), *numbers), sizes, job.advance)
        else:
            fill(job, _pack_addresses(x, y, address(out), *numbers), sizes)
            job.advance(count)
        return out

    return run


def _size_class(problem: Problem) -> Problem:
    """A small matrix rounded up to a size that many share, since scheduling it takes longer than filling it.

    Kernels stop at the true size.
    """
    if problem.kind == "listed" or problem.x_shape[0] > 1 or problem.y_shape[0] > 1:
        return problem
    (_, n, d), m = problem.x_shape, problem.y_shape[1]
    if n * m * d > tuning.MOST_SHARED_TERMS:
        return problem
    n, m = (count + -count % (1 << max(count.bit_length() - 2, 0)) for count in (n, m))
    # A matrix that is sampled must keep its own size, by which the rows of the sample are spaced.
    rounded = problem._replace(x_shape=(1, n, d), y_shape=(1, m, d))
    return problem if n * m >= tuning.WORTH_A_SAMPLE else rounded


def _result_shape(problem: Problem) -> Shape:
    if problem.kind == "all":
        return problem.batches, problem.n, problem.m
    return (problem.n,) if problem.kind == "listed" else (problem.batches, math.comb(problem.n, 2))


def _checked(array: Array, shape: Shape, dtype: str) -> Array:
    assert (array.shape, array.dtype, is_contiguous(array)) == (shape, dtype, True)
    return array


def _allocator(problem: Problem, shape: Shape) -> Callable[[], Array]:
    """A large result lies wholly on huge pages, or its ends would take hundreds of page faults."""
    count, spare, dtype = math.prod(shape), HUGE_PAGE // problem.item_bytes, np.dtype(problem.dtype)
    if count < 8 * spare or problem.max_memory < 64 * HUGE_PAGE:
        return partial(np.empty, shape, dtype)

    def aligned() -> Array:
        memory = np.empty(count + 2 * spare, dtype)
        first = -address(memory) % HUGE_PAGE // problem.item_bytes
        return memory[first : first + count].reshape(shape)

    return aligned


class _Fill:
    """A schedule with its kernels' `MatrixCall` record, all but the addresses and the numbers of rows."""

    def __init__(self, matrix: Matrix, schedule: Schedule, spacing: tuple[int, int] = (1, 1)) -> None:
        """It takes one row in so many of each operand as `spacing` says."""
        program, problem, fields = matrix.program, matrix.problem, list[int]()
        # The record holds the readers' addresses, so they must live as long as it does.
        self._schedule, self._readers = schedule, []
        for source, every in zip(matrix.sources, spacing, strict=True):
            if source.read_bytes:
                self._readers.append(reading_kernel(program.machine, source.dtype, program.real))
            fields.append(self._readers[-1].address if source.read_bytes else 0)
            fields += source.batch_step, source.row_step * every, source.feature_step
        self._layout = struct.pack("10q", *fields, problem.d, matrix.layout)

    def __call__(
        self, job: Job, addresses: bytes, sizes: bytes, advance: Callable[[int], object] = int
    ) -> int:
        """Listed pairs return how many of them had to be recomputed."""
        return self._schedule.run(addresses + self._layout + sizes + kernel_parameters(job), advance)


def _sampler(matrix: Matrix) -> Callable[[Job, int, int], bool] | None:
    """Tells from a few pairs whether float32 would overflow or underflow in many. None if it cannot."""
    problem, graph = matrix.problem, matrix.program.graph
    if problem.kind == "listed" or matrix.pairs < tuning.WORTH_A_SAMPLE:
        return None
    if graph.dtype != "float32" or graph.recompute is None or graph.tiling is None:
        return None
    # Wider rows that were read straight into float64 would miss their rounding to the working dtype.
    if not all(np.can_cast(source.dtype, np.float32) for source in matrix.sources):
        return None
    # The rows of y are taken from its end, to stay off the diagonal.
    spacing = problem.n // tuning.SAMPLE, -(problem.m // tuning.SAMPLE)
    fill = _Fill(matrix, matrix.listed_schedule(tuning.SAMPLE), spacing)
    last = (problem.m - 1) * matrix.sources[1].row_step

    def is_extreme(job: Job, x: int, y: int) -> bool:
        values = np.empty(tuning.SAMPLE, np.float32)
        addresses = _pack_addresses(x, y + last, address(values), 0, 0)
        return fill(job, addresses, _pack_sizes(0, 0)) >= tuning.TOO_MANY_REPAIRS

    return is_extreme


def _fill_in_float64(problem: Problem, job: Job, x: int, y: int, out: Array) -> bool:
    """Computes in float64 tiles and rounds to float32, and tells whether that was possible."""
    formula, graph = job.formula, graph_of(job.formula, "float64")
    # Gradients run graphs that are derived from the formula's.
    if isinstance(graph, str) or graph_of(formula, "float32") is not job.graph:
        return False
    wide = Matrix(problem._replace(graph=graph, dtype="float64"))
    if "tiles" not in wide.work():
        return False
    fill = remembered(("in float64", problem), lambda: _Fill(wide, wide.schedule("tiles", F32)))
    columns = {name: to_numpy(formula.parameters[name]).astype(np.float64) for name in graph.feature_params}
    formula = replace(formula, parameters={**formula.parameters, **columns})
    job = replace(job, formula=formula, graph=graph, dtype="float64")
    fill(job, _pack_addresses(x, y, address(out), 0, 0), _pack_sizes(problem.n, problem.m), job.advance)
    return True
