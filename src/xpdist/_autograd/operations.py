"""One step of a computation that autograd records: some values, or a derivative of them."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from xpdist._autograd import portable
from xpdist._base.arrays import Array
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.pairs import PairKind, Pairs
from xpdist._engines.reductions.store import STORE
from xpdist._ir import expressions
from xpdist._ir.expressions import Expression
from xpdist._ir.graph import Graph
from xpdist._ir.tiled_vjp import VALUE
from xpdist._ir.vjp import Derivative, derivative_of

KNOWN_VALUES: ContextVar[Array] = ContextVar("xpdist known values", default=None)
"""The result of the call that is being run again only to record its graph."""

is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def with_columns(job: Job, columns: Sequence[Array]) -> Job:
    """The job with these arrays as its column parameters, in the order of its graph."""
    if not columns:
        return job
    assert job.graph is not None
    given = {name: array.contiguous() for name, array in zip(job.graph.feature_params, columns, strict=True)}
    return replace(job, formula=replace(job.formula, parameters={**job.formula.parameters, **given}))


@lru_cache(maxsize=1024)
def derivative_by(graph: Graph, wanted: tuple[int, ...]) -> Derivative:
    """For the gradients by the `wanted` inputs of the graph's values."""
    leaves = expressions.values_of(graph).leaves
    return derivative_of(graph, tuple([leaves[place] for place in wanted]))


class Operation(NamedTuple):
    """It takes two lists of row numbers, which may be None, and then the inputs of its expression."""

    engine: Engine
    job: Job
    kind: PairKind
    same: bool
    """Whether y is x."""
    expression: Expression
    order: Literal["values", "gradients", "higher"] = "values"
    """Engines have kernels for the first two."""

    def needs_values(self, wanted: tuple[int, ...]) -> bool:
        """Whether kernels could use the values for the gradients by the `wanted` inputs."""
        fused = self.kind != "listed" and self.engine.backward is not None
        return fused and bool(wanted) and VALUE in derivative_by(self.job.graph, wanted).inputs

    def reverse(self, wanted: tuple[int, ...]) -> Operation:
        if self.order == "values":
            return Operation(*self[:4], expressions.first_gradients(self.expression, wanted), "gradients")
        return Operation(*self[:4], expressions.reverse(self.expression, wanted), "higher")

    def forward(self, moving: tuple[int, ...]) -> Operation:
        return Operation(*self[:4], expressions.forward(self.expression, moving), "higher")

    def run(self, left: Array, right: Array, *inputs: Array) -> Sequence[Array]:
        assert self.job.graph is not None
        job = with_columns(self.job, inputs[2 : 2 + len(self.job.graph.feature_params)])
        chosen = None if left is None else (left, right)
        if self.order == "values":
            return (self._values(job, inputs[0], inputs[1], chosen),)
        if (
            self.order == "gradients"
            and self.engine.backward is not None
            and not is_legacy_batched(inputs[-2])
        ):
            return self._gradients(job, inputs, chosen)
        if self.kind == "all":
            return portable.on_matrix(job, self.expression, inputs)
        if self.kind == "triangle":
            return portable.on_condensed(job, self.expression, inputs)
        if chosen is None:
            return portable.on_pairs(job, self.expression, inputs, inputs[0].shape[0], None)
        return portable.on_pairs(
            job, self.expression, inputs, len(left), lambda some: (left[some], right[some])
        )

    def _values(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None) -> Array:
        if self.kind != "listed" and (known := KNOWN_VALUES.get()) is not None and known.dtype == x.dtype:
            batches, n = max(x.shape[0], y.shape[0]), x.shape[1]
            shape = torch.Size(
                (batches, n, y.shape[1]) if self.kind == "all" else (batches, n * (n - 1) // 2)
            )
            if shape.numel() == known.numel():
                return known.view(shape).detach()
        return self.engine.run(job, Pairs(self.kind, x, x if self.same else y, numbers=chosen), STORE)

    def _gradients(
        self, job: Job, inputs: Sequence[Array], chosen: tuple[Array, Array] | None
    ) -> list[Array]:
        x, y, *_, seed, values = inputs
        backward, wanted = self.engine.backward, self.expression.shaped_as
        assert backward is not None
        derivative, seed = derivative_by(job.graph, wanted), seed.resolve_neg()
        # Hooks on saved tensors may hand them back in another layout.
        x, y = x.contiguous(), y.contiguous()
        chosen = chosen and (chosen[0].contiguous(), chosen[1].contiguous())
        if not derivative.vjps or not seed.numel() or seed._is_zerotensor():
            found = {}
        elif self.kind == "listed":
            found = backward.pairs(job, derivative, x, y, chosen, seed)
        elif self.kind == "triangle":
            found = backward.condensed(job, derivative, x, seed, values)
        else:
            found = backward.matrix(job, derivative, x, x if self.same else y, seed, values)
        leaves = self.expression.leaves
        return [
            found[leaves[place]] if leaves[place] in found else torch.zeros_like(inputs[place])
            for place in wanted
            if place is not None
        ]
