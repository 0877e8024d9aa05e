"""An engine's results with their derivatives, and its searches inside the transforms of torch.func."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from xpdist._autograd.aggregate import aggregated
from xpdist._autograd.batching import first_length, merged, one_by_one
from xpdist._autograd.functions import eagerly, record
from xpdist._autograd.operations import Operation, with_columns
from xpdist._base.arrays import Array
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.portable import PORTABLE
from xpdist._engines.reductions.aggregate import Aggregate
from xpdist._engines.reductions.base import Reduction
from xpdist._engines.reductions.store import Store
from xpdist._engines.reductions.threshold import Inside, Threshold
from xpdist._engines.reductions.top_k import Nearest, TopK
from xpdist._ir.expressions import values_of


def recorded(engine: Engine, job: Job, pairs: Pairs, reduction: Reduction) -> Any:
    """What ``engine.run`` gives. Stored values carry gradients, and a search's are added by scoring it."""
    assert job.graph is not None
    if isinstance(reduction, Aggregate):
        return aggregated(engine, job, pairs, reduction)
    (kind, x, y, _, numbers, _), columns = pairs, _columns(job)
    if not isinstance(reduction, Store):
        search = _Search(engine, job.untracked, reduction, pairs)
        found = eagerly(_Searched.apply)(search, x, y, *search.arrays(), *columns)
        return (Nearest if isinstance(reduction, TopK) else Inside)(*found)
    # Fused engines take no empty axis, and a result with no entries must still have its graph.
    if numbers is not None and not numbers[0].numel():
        engine = PORTABLE
    operation = Operation(engine, job.untracked, kind, y is x, values_of(job.graph))
    return record(operation, *(numbers or (None, None)), x, y, *columns)[0]


def _columns(job: Job) -> list[Array]:
    assert job.graph is not None
    return [job.formula.parameters[name] for name in job.graph.feature_params]


def inspected(check: Callable[[Array], None], array: Array) -> None:
    """Calls `check` outside all transforms, on `array` with any mapped axes in front."""
    _Inspected.apply(check, array)


class _Inspected(torch.autograd.Function):
    @staticmethod
    def forward(check: Callable[[Array], None], array: Array) -> None:
        check(array)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: None) -> None:
        """There is nothing to differentiate."""

    @staticmethod
    def vmap(info: Any, axes: Any, check: Callable[[Array], None], array: Array) -> tuple[None, None]:
        inspected(check, array.movedim(axes[1], 0))
        return None, None


@dataclass(frozen=True)
class _Search:
    engine: Engine
    job: Job
    reduction: Reduction
    pairs: Pairs

    def arrays(self) -> list[Array]:
        """Those of the filter, and then those of the reduction."""
        found = list(self.pairs.allow.arrays)

        def noted(array: Array) -> Array:
            found.append(array)
            return array

        self.reduction.converted(noted)
        return found


class _Searched(torch.autograd.Function):
    """Kernels need plain tensors, which a transform hands only to a function such as this."""

    @staticmethod
    def forward(search: _Search, x: Array, rows: Array, *arrays: Array) -> Any:
        given, y, rest = search.pairs, rows.contiguous(), iter(arrays)
        allow = given.allow.map(lambda _: next(rest))
        reduction = search.reduction.converted(lambda _: next(rest))
        corpus = given.corpus if rows is given.y else None
        pairs = Pairs("all", y if given.x is given.y else x.contiguous(), y, allow, corpus=corpus)
        return tuple(search.engine.run(with_columns(search.job, list(rest)), pairs, reduction)[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Array]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, axes: Any, search: _Search, *arrays: Array) -> tuple[Any, Any]:
        if isinstance(search.reduction, Threshold):
            raise ValueError(
                "within() cannot run under vmap, as the size of its result depends on the rows; "
                "use knn(), or call it for each batch"
            )
        apply, axes, size = partial(_Searched.apply, search), axes[1:], info.batch_size
        # Rows, masks and labels have an axis of batches. Groups, which come next, are the same in all.
        batched = 2 + len(search.pairs.allow._replace(groups=None).arrays)
        if any(axis is not None for axis in axes[batched:]):
            return one_by_one(apply, arrays, axes, size), (0, 0)
        batches = max(map(first_length, arrays[:2], axes))
        flat = [
            array if place and axis is None and array.shape[0] == 1 else merged(array, axis, size, batches)
            for place, (array, axis) in enumerate(zip(arrays[:batched], axes, strict=False))
        ]
        return tuple(each.unflatten(0, (size, batches)) for each in apply(*flat, *arrays[batched:])), (0, 0)
