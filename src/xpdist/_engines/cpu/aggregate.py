"""Sums, extremes and log-sum-exps on the CPU: their plans, and the executables that compute them."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.base import Executable
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.aggregate_tasks import Aggregation, Tasks
from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall
from xpdist._engines.cpu.search.window import aligned, set_filter
from xpdist._engines.cpu.tasks import kernel_parameters
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs, Shape
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.aggregate import Aggregate
from xpdist._engines.reductions.partial import Op, Partial, joined
from xpdist._llvm.native import address


class AggregatePlan(NamedTuple):
    kernel: Literal["vectors of pairs", "tiles"]
    """What computes the values, as for a matrix."""


def estimates(problem: Problem) -> dict[AggregatePlan, float]:
    seconds, each = 1e-9 / tuning.WORK_A_NANOSECOND, [Aggregation(problem, tiles) for tiles in (False, True)]
    return {AggregatePlan("tiles" if one.tiles else "vectors of pairs"): one.work * seconds for one in each}


def build(problem: Problem, plan: AggregatePlan) -> Executable:
    aggregation = Aggregation(problem, plan.kernel == "tiles")
    form, m, sizes = aggregation.form, problem.m, _sizes(aggregation)
    everything = np.array([0], np.int64), np.array([m], np.int64)
    fixed = (
        None if problem.filter.grouped or aggregation.cuts_labels else Tasks(aggregation, everything, None)
    )
    inputs = {"scalars": form.scalars and (form.scalars,), "bias": form.bias, "values": form.values}
    lead, widths = (aggregation.slots, problem.batches, problem.n), {"sums": aggregation.columns}
    outputs = {name: (*lead, aggregation.labels * widths.get(name, 1)) for name in aggregation.fold.fields}

    def run(job: Job, pairs: Pairs, aggregate: Aggregate) -> Partial:
        allow, call = aligned(pairs.allow), AggregateCall.from_buffer_copy(sizes)
        spans = everything if allow.groups is None else allow.spans()
        results = {name: np.empty(shape, problem.dtype) for name, shape in outputs.items()}
        arrays = results | {"x": pairs.x, "y": pairs.y, "starts": spans[0], "stops": spans[1]}
        for name, shape in inputs.items():
            if shape:
                arrays[name] = _checked(getattr(aggregate, name), shape, problem.dtype)
        if aggregate.by is not None:
            arrays["by"] = _checked(aggregate.by, (m,), "int64")
        set_filter(call, allow)
        for name, array in arrays.items():
            setattr(call, name, address(array))
        tasks = fixed or Tasks(aggregation, spans, aggregate.by)
        tasks.run(bytes(call) + kernel_parameters(job), job.advance)
        return _slots_joined(form.op, Partial(**results), aggregation.slots)

    return run


def _checked(array: Array, shape: Shape, dtype: str) -> Array:
    assert array.shape == shape
    return np.ascontiguousarray(array, dtype)


def _sizes(aggregation: Aggregation) -> bytes:
    """An `AggregateCall` with all but its filter and its addresses."""
    problem, form, call = aggregation.problem, aggregation.form, AggregateCall()
    shapes = {"x": problem.x_shape, "y": problem.y_shape, "bias": form.bias, "values": form.values}
    for name, shape in shapes.items():
        setattr(call, f"{name}_batch_step", math.prod(shape[1:]) if shape and shape[0] > 1 else 0)
    for name in ("batches", "n", "m", "labels", "columns", "band_queries", "block_rows"):
        setattr(call, name, getattr(aggregation, name))
    call.d, call.y_size, call.span_step = problem.d, math.prod(problem.y_shape), problem.filter.grouped
    return bytes(call)


def _slots_joined(op: Op, result: Partial, slots: int) -> Partial:
    """Joins the results along their first axis, whose length is a power of two, in a balanced tree."""
    if slots == 1:
        return result.map(lambda array: array[0])
    halves = result.map(lambda array: array[: slots // 2]), result.map(lambda array: array[slots // 2 :])
    with np.errstate(all="ignore"):
        return _slots_joined(op, joined(op, *halves), slots // 2)
