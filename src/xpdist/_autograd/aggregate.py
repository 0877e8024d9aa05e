"""An aggregate as an autograd function, with its rules for the transforms of torch.func."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from xpdist._autograd.aggregate_gradients import FIRST_COLUMN, SCALARS, Backpropagation
from xpdist._autograd.batching import first_length, merged, one_by_one
from xpdist._autograd.functions import as_output, eagerly
from xpdist._autograd.operations import is_legacy_batched, with_columns
from xpdist._base.arrays import Array, in_transform, plain_arithmetic
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.pairs import Filter, Pairs
from xpdist._engines.portable import PORTABLE
from xpdist._engines.reductions.aggregate import Aggregate
from xpdist._engines.reductions.partial import FIELDS, Partial


@dataclass(frozen=True)
class _Step:
    """All of a block but its tensors, which autograd and the transforms have to see as arguments.

    Those inputs are x, y, the aggregate's arrays, the formula's columns, and the filter's arrays.
    """

    engine: Engine
    job: Job
    reduction: Aggregate
    allow: Filter
    same: bool
    columns: int

    def with_inputs(self, inputs: Sequence[Array]) -> tuple[Job, Pairs, Aggregate]:
        # Transforms and hooks on saved tensors may hand them back in another layout.
        x, y, *own = (each if each is None else each.contiguous() for each in inputs[:FIRST_COLUMN])
        job = with_columns(self.job, inputs[FIRST_COLUMN : FIRST_COLUMN + self.columns])
        arrays = iter(inputs[FIRST_COLUMN + self.columns :])
        pairs = Pairs("all", x, x if self.same else y, self.allow.map(lambda _: next(arrays)))
        return job, pairs, self.reduction.with_arrays(*own)

    def result(self, outputs: Sequence[Array]) -> Partial:
        return Partial(**dict(zip(FIELDS[self.reduction.op], outputs, strict=True)))


def aggregated(engine: Engine, job: Job, pairs: Pairs, reduction: Aggregate) -> Partial:
    """What ``engine.run`` gives, with gradients. A peak that only shifts the weights counts as a constant."""
    assert job.graph is not None
    columns = [job.formula.parameters[name] for name in job.graph.feature_params]
    bare, allow = reduction.with_arrays(None, None, None), pairs.allow
    step = _Step(engine, job.untracked, bare, allow, pairs.x is pairs.y, len(columns))
    inputs = pairs.x, pairs.y, *reduction.arrays, *columns, *allow.arrays
    return step.result(eagerly(_Aggregated.apply)(step, *inputs))


def _refuse(ctx: Any, *changes: Any) -> Any:
    raise NotImplementedError(
        "reduce() has first derivatives in reverse mode only; for second derivatives or forward mode, "
        "reduce the matrix from cdist() or similarity(), which have both"
    )


class _Aggregated(torch.autograd.Function):
    @staticmethod
    def forward(step: _Step, *inputs: Array) -> tuple[Array, ...]:
        result = step.engine.run(*step.with_inputs(inputs))
        return tuple(as_output(field.contiguous()) for field in result if field is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Array]) -> None:
        ctx.step, result = inputs[0], inputs[0].result(output)
        # Other results are not saved, so that the caller may change them in place.
        shifts = result.weights is not None and result.peaks is not None
        ctx.save_for_backward(*inputs[1:], *(result[1:] if shifts else (None, None)))
        if shifts:
            ctx.mark_non_differentiable(result.peaks)

    @staticmethod
    def backward(ctx: Any, *seeds: Array) -> tuple[Array, ...]:
        if any(map(is_legacy_batched, seeds)):
            raise NotImplementedError(
                "reduce() takes neither is_grads_batched=True nor vectorize=True; use torch.func.jacrev"
            )
        needs = ctx.needs_input_grad[1:]
        wanted = tuple(place for place, needed in enumerate(needs) if needed)
        run = eagerly(_Gradients.apply) if torch.is_grad_enabled() or in_transform() else _Gradients.forward
        found = run(ctx.step, wanted, *ctx.saved_tensors, *ctx.step.result(seeds))
        return None, *map(dict(zip(wanted, found, strict=True)).get, range(len(needs)))

    jvp = staticmethod(_refuse)

    @staticmethod
    def vmap(info: Any, axes: Any, step: _Step, *inputs: Array) -> tuple[Any, Any]:
        apply, axes, size = partial(_Aggregated.apply, step), axes[1:], info.batch_size
        shared = SCALARS, *range(FIRST_COLUMN, FIRST_COLUMN + step.columns)
        # Groups come last, and are the same in all batches.
        shared += tuple(range(len(inputs) - len(step.allow.groups or ()), len(inputs)))
        if any(axes[place] is not None for place in shared):
            return one_by_one(apply, inputs, axes, size), 0
        batches = max(map(first_length, inputs[:2], axes))
        # What is the same throughout is not copied, except for x, as one operand must have all batches.
        flat = [
            array
            if array is None or place in shared or (place and axis is None and array.shape[0] == 1)
            else merged(array, axis, size, batches)
            for place, (array, axis) in enumerate(zip(inputs, axes, strict=True))
        ]
        step = replace(step, same=step.same and axes[1] is not None)
        if not size:
            step = replace(step, engine=PORTABLE)
        return tuple(each.unflatten(0, (size, batches)) for each in _Aggregated.apply(step, *flat)), 0


class _Gradients(torch.autograd.Function):
    """It takes the inputs, the weights and peaks that were saved, and a cotangent for each field."""

    @staticmethod
    def forward(step: _Step, wanted: tuple[int, ...], *arrays: Array) -> tuple[Array, ...]:
        inputs, result, seeds = arrays[:-5], Partial(None, *arrays[-5:-3]), Partial(*arrays[-3:])
        job, pairs, reduction = step.with_inputs(inputs)
        with plain_arithmetic(job.xp, job.device):
            backward = Backpropagation(step.engine, job, pairs, reduction, wanted)
            return tuple(backward.gradients(result, seeds))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to differentiate."""

    backward, jvp = staticmethod(_refuse), staticmethod(_refuse)

    @staticmethod
    def vmap(info: Any, axes: Any, step: _Step, wanted: Any, *arrays: Array) -> tuple[Any, Any]:
        return one_by_one(partial(_Gradients.apply, step, wanted), arrays, axes[2:], info.batch_size), 0
