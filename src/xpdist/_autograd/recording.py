"""Another engine's results with their derivatives, and its searches inside torch.func's transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from xpdist._autograd.batching import first_length, merged, one_by_one
from xpdist._autograd.functions import eagerly, record
from xpdist._autograd.operations import Layout, Operation, with_columns
from xpdist._autograd.unbatched import Unbatched, is_plain_autograd
from xpdist._base.arrays import Array
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus, Filter
from xpdist._engines.portable import PORTABLE
from xpdist._ir.expressions import values_of


class Differentiable(Engine):
    """The values are those that the inner engine gives when no gradient is asked for."""

    def __init__(self, inner: Engine) -> None:
        self.inner, self.name = inner, inner.name
        self._jobs: tuple[Job, Job] | None = None

    def _plain(self, job: Job) -> Job:
        jobs = self._jobs
        if jobs is None or jobs[0] is not job:
            jobs = self._jobs = job, replace(job, tracked=False)
        return jobs[1]

    def _values(self, job: Job, layout: Layout, x: Array, y: Array | None, chosen: Sequence[Array]) -> Array:
        assert job.graph is not None
        # Fused engines take no empty axis, and a result with no entries must still have its graph.
        empty = layout == "pairs" and not (x if chosen[0] is None else chosen[0]).numel()
        engine = PORTABLE if empty else self.inner
        operation = Operation(engine, self._plain(job), layout, y is None, values_of(job.graph))
        return record(operation, *chosen, x, x if y is None else y, *_columns(job))[0]

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        return self._values(job, "matrix", x, y, (None, None))

    def repeated_matrix(self, job: Job, same: bool) -> Callable[[Array, Array], Array]:
        assert job.graph is not None
        general = super().repeated_matrix(job, same)
        if job.graph.columns or self.inner.backward is None:
            return general
        quick = Unbatched(Operation(self.inner, self._plain(job), "matrix", same, values_of(job.graph)))
        return lambda x, y: quick(x, y) if is_plain_autograd() else general(x, y)

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        return self._values(job, "condensed", x, None, (None, None))

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        return self._values(job, "pairs", x, y, chosen or (None, None))

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        return self._searched(partial(self.inner.nearest, k=k), job, x, corpus, allow, batches=True)

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        return self._searched(partial(self.inner.within, radius=radius), job, x, corpus, allow, batches=False)

    def _searched(
        self, find: Callable[..., Any], job: Job, x: Array, corpus: Corpus, allow: Filter, *, batches: bool
    ) -> Any:
        search = _Search(find, self._plain(job), corpus, allow.diagonal, x is corpus.rows, batches)
        arrays = x, corpus.rows, allow.mask, *(allow.labels or (None, None)), *_columns(job)
        return eagerly(_Searched.apply)(search, *arrays)


def _columns(job: Job) -> list[Array]:
    assert job.graph is not None
    return [job.formula.parameters[name] for name in job.graph.columns]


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
    find: Callable[..., Any]
    job: Job
    corpus: Corpus
    diagonal: int | None
    among_themselves: bool
    takes_batches: bool


class _Searched(torch.autograd.Function):
    """Kernels need plain tensors, which a transform hands only to a function such as this."""

    @staticmethod
    def forward(search: _Search, x: Array, rows: Array, mask: Array, *rest: Array) -> Any:
        corpus = search.corpus if rows is search.corpus.rows else Corpus(rows.contiguous())
        allow = Filter(mask, None if rest[0] is None else (rest[0], rest[1]), search.diagonal)
        queries = corpus.rows if search.among_themselves else x.contiguous()
        return search.find(with_columns(search.job, rest[2:]), queries, corpus, allow=allow)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Array]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, axes: Any, search: _Search, *arrays: Array) -> tuple[Any, Any]:
        if not search.takes_batches:
            raise ValueError(
                "within() cannot run under vmap, as the size of its result depends on the rows; "
                "use knn(), or call it for each batch"
            )
        apply, axes, size = partial(_Searched.apply, search), axes[1:], info.batch_size
        if any(axis is not None for axis in axes[5:]):
            return one_by_one(apply, arrays, axes, size), (0, 0)
        batches = max(map(first_length, arrays[:2], axes))
        flat = [
            array
            if array is None or (place and axis is None and array.shape[0] == 1)
            else merged(array, axis, size, batches)
            for place, (array, axis) in enumerate(zip(arrays[:5], axes, strict=False))
        ]
        return tuple(each.unflatten(0, (size, batches)) for each in apply(*flat, *arrays[5:])), (0, 0)
