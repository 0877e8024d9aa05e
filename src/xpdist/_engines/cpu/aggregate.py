"""Sums, extremes and log-sum-exps on the CPU: their plans, and the executables that compute them."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from xpdist._engines.base import Executable
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.aggregate_tasks import Aggregation, Tasks
from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall
from xpdist._engines.cpu.search.window import aligned, set_filter
from xpdist._engines.cpu.tasks import kernel_parameters
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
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
    form, (batches, n, m, d) = problem.setting, (problem.batches, problem.n, problem.m, problem.d)
    everything, labels = np.array([[0], [m]], np.int64), form.labels or 1
    sizes = bytes(
        AggregateCall(
            span_step=problem.filter.grouped,
            x_batch_step=n * d * (problem.x_shape[0] > 1),
            y_batch_step=m * d * (problem.y_shape[0] > 1),
            bias_batch_step=m * (form.bias is not None and form.bias[0] > 1),
            values_batch_step=m * aggregation.columns * (form.values is not None and form.values[0] > 1),
            y_size=problem.y_shape[0] * m * d,
            batches=batches, n=n, m=m, d=d, labels=labels, columns=aggregation.columns,
            band_queries=aggregation.band_queries, block_rows=aggregation.block_rows,
        )
    )  # fmt: skip
    widths = {
        name: labels * (aggregation.columns if name == "sums" else 1) for name in aggregation.fold.fields
    }
    given = {
        "scalars": form.scalars and (form.scalars,),
        "bias": form.bias,
        "values": form.values,
        "by": form.labels and (m,),
    }
    shapes = {name: shape for name, shape in given.items() if shape}
    is_fixed = not (problem.filter.grouped or aggregation.cuts_labels)
    fixed = Tasks(aggregation, *everything, None) if is_fixed else None

    def run(job: Job, pairs: Pairs, aggregate: Aggregate) -> Partial:
        allow = aligned(pairs.allow)
        starts, stops = everything if allow.groups is None else allow.spans()
        results = {
            name: np.empty((aggregation.slots, batches, n, width), problem.dtype)
            for name, width in widths.items()
        }
        arrays = results | {"x": pairs.x, "y": pairs.y, "starts": starts, "stops": stops}
        for name, shape in shapes.items():
            arrays[name] = np.ascontiguousarray(
                getattr(aggregate, name), np.int64 if name == "by" else problem.dtype
            )
            assert arrays[name].shape == shape
        call = AggregateCall.from_buffer_copy(sizes)
        set_filter(call, allow)
        for name, array in arrays.items():
            setattr(call, name, address(array))
        tasks = fixed or Tasks(aggregation, starts, stops, aggregate.by)
        tasks.run(bytes(call) + kernel_parameters(job), job.advance)
        return _slots_joined(form.op, Partial(**results), aggregation.slots)

    return run


def _slots_joined(op: Op, result: Partial, slots: int) -> Partial:
    """Joins the results along their first axis, whose length is a power of two, in a balanced tree."""
    if slots == 1:
        return result.map(lambda array: array[0])
    halves = result.map(lambda array: array[: slots // 2]), result.map(lambda array: array[slots // 2 :])
    with np.errstate(all="ignore"):
        return _slots_joined(op, joined(op, *halves), slots // 2)
