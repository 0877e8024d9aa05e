"""Giving JAX the derivatives of a graph that torch gets.

JAX's own rules make NaN of a square root at 0, and of any singularity in a branch that `where` did not take.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache

from xpdist._base.arrays import Array, Namespace
from xpdist._engines.job import Job
from xpdist._ir.derivatives import ONE, either_is_zero, gradients, lowered
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, ROW_B, Node, node
from xpdist._ir.tiled_vjp import feature_param
from xpdist._ir.vjp import exact


def differentiable(job: Job, graph: Graph, a: Array, b: Array) -> Array:
    """The graph's definition on rows that broadcast together."""
    parameters = (job.formula.parameters[name] for name in (*graph.feature_params, *graph.scalars))
    return _function(job.xp, graph)(a, b, *(job.xp.asarray(each, dtype=a.dtype) for each in parameters))


@lru_cache(maxsize=256)
def _function(xp: Namespace, graph: Graph) -> Callable[..., Array]:
    from xpdist._engines.portable.jax_product import product

    jax = sys.modules["jax"]
    varying = ROW_A, ROW_B, *map(feature_param, graph.feature_params)
    leaves = *varying, *(node("scalar", label=name) for name in graph.scalars)
    slopes = lowered(gradients([(exact(graph), ONE)], varying), either_is_zero)

    def evaluate(kind: type[Evaluator], roots: Sequence[Node], inputs: Sequence[Array]) -> list[Array]:
        return kind(xp, inputs[0].dtype, None, {})(roots, dict(zip(leaves, inputs, strict=True)))

    definition = jax.custom_jvp(lambda *inputs: evaluate(Evaluator, [graph.definition], inputs)[0])

    def with_change(inputs: Sequence[Array], changes: Sequence[Array]) -> tuple[Array, Array]:
        value, change = definition(*inputs), 0
        for slope, moved in zip(evaluate(_FlatAtSingularities, slopes, inputs), changes, strict=False):
            if not isinstance(moved, jax.custom_derivatives.SymbolicZero):
                change = change + xp.sum(product(slope, moved), axis=-1, keepdims=True)
        return value, xp.broadcast_to(change, value.shape)

    definition.defjvp(with_change, symbolic_zeros=True)
    # The slopes are as large as the tile times its features, so reverse mode must not keep them.
    return jax.jit(jax.checkpoint(definition))


class _FlatAtSingularities(Evaluator):
    """For higher derivatives, which JAX takes of the slopes: where an operation has none, it is 0."""

    def _apply(self, current: Node, *args: Array) -> Array:
        xp, stopped = self.xp, sys.modules["jax"].lax.stop_gradient
        if not args or current.boolean or current.op in ("where", "real", *FEATURE_REDUCTIONS):
            return super()._apply(current, *args)
        value = super()._apply(current, *map(stopped, args))
        if current.op == "frozen":
            return value
        singular = ~xp.isfinite(value)
        if current.op in ("sqrt", "pow", "abs"):
            singular = singular | (args[0] == 0)
        elif current.op == "asin":
            singular = singular | (xp.abs(args[0]) == 1)
        return xp.where(singular, value, super()._apply(current, *(xp.where(singular, 0.5, a) for a in args)))
