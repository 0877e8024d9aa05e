"""Making a `Formula` of a function that is traced anew for each call, and may use variables around it.

The numbers and arrays that it uses become parameters. Functions that differ only in those, or not at all,
then have the same graph, and share one graph and its compiled kernels.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from xpdist._base.arrays import Array, Namespace, is_cheap_to_read, to_numpy, tracks_gradient
from xpdist._ir import nodes
from xpdist._ir.algebra import is_symmetric
from xpdist._ir.formula import Formula
from xpdist._ir.nodes import ROW_A, ROW_B, Node, constant, is_nonnegative, node, substitute, walk
from xpdist._ir.tiling import split
from xpdist._ir.tracing import CAPTURE, TraceError, Tracer
from xpdist._measures.base import Setting

# Numbers that are part of a formula's shape, and that a compiler can make use of.
_LITERAL = (0.0, 0.5, 1.0, 2.0, math.inf)


def traced(graph_of: Callable[[Tracer], Node], xp: Tracer, capture: Callable[[Array], Node]) -> Node:
    """The graph, in which `capture` gives the node of each array that the function takes from around it."""
    context = contextvars.copy_context()
    context.run(CAPTURE.set, capture)
    return context.run(graph_of, xp)


def traced_formula(graph_of: Callable[[Tracer], Node], setting: Setting) -> Formula:
    parameters: dict[str, Array | float] = {}
    # Each array is held, so that no other can take its id.
    seen: dict[int, tuple[Array, Node]] = {}

    def capture(array: Array) -> Node:
        if id(array) not in seen:
            seen[id(array)] = array, _captured(array, setting, parameters)
        return seen[id(array)][1]

    graph = traced(graph_of, Tracer(setting.dtype, all(rows.binary for rows in setting.operands)), capture)
    formula, numbers = _with_scalars(graph)
    return replace(formula, parameters=parameters | numbers)


def numbers_in(graph: Node) -> list[Node]:
    """The constants that are to become parameters."""
    return [n for n in walk([graph]) if n.op == "constant" and n.label not in _LITERAL]


@lru_cache(maxsize=256)
def _with_scalars(graph: Node) -> tuple[Formula, dict[str, float]]:
    """The formula in which the graph's numbers are parameters, and their values."""
    scalars = {number: node("scalar", label=f"number{at}") for at, number in enumerate(numbers_in(graph))}
    formula = _formula(substitute(graph, scalars), _last_step(graph))
    return formula, {scalar.label: number.label for number, scalar in scalars.items()}


def _captured(array: Array, setting: Setting, parameters: dict[str, Array | float]) -> Node:
    if array.ndim == 0 and not tracks_gradient(array):
        # A number that JAX is tracing has no value yet, and becomes a per-feature parameter.
        with contextlib.suppress(TypeError):
            return constant(float(array))
    if tuple(array.shape) not in ((), (1,), (setting.width,)):
        raise TraceError(f"it uses an array of shape {tuple(array.shape)}, which is not one value a feature")
    name, column = f"column{len(parameters)}", setting.per_feature(array)
    parameters[name] = setting.per_feature(setting.xp.broadcast_to(column, (setting.width,)))
    leaf = node("feature_param", label=name)
    # Engines take a bare parameter times a squared difference for a weight, which must not be negative.
    values = to_numpy(array) if is_cheap_to_read(array) and not tracks_gradient(array) else None
    is_weight = values is not None and ((values >= 0) & (values < math.inf)).all()
    return leaf if is_weight else node("add", leaf, constant(0.0))


def _last_step(graph: Node) -> str | None:
    """The operation that makes the value of the only accumulator, if it suits `Formula.monotone`."""
    tiling = split(graph, None)
    if tiling is None or len(tiling.accumulators) != 1:
        return None
    if graph.op in nodes.FEATURE_REDUCTIONS:
        return None if tiling.geometry == "product" else "same"
    if not graph.args or graph.args[0].op not in nodes.FEATURE_REDUCTIONS:
        return None
    if tiling.geometry == "product":
        return "neg" if graph.op == "neg" else None
    is_root = graph.op == "pow" and graph.args[1].op == "constant" and 0 < graph.args[1].label < 1
    is_defined = tiling.geometry == "difference" or is_nonnegative(graph.args[0])
    return graph.op if (is_root or graph.op == "sqrt") and is_defined else None


@lru_cache(maxsize=256)
def _formula(graph: Node, last_step: str | None) -> Formula:
    def definition(xp: Tracer, a: Array, b: Array, **_: Any) -> Array:
        return xp.symbol(substitute(graph, {ROW_A: a.node, ROW_B: b.node}))

    def surrogate_bound(xp: Namespace, limit: Array, **_: Any) -> Array:
        if last_step in ("same", "neg"):
            return limit if last_step == "same" else -limit
        info = xp.finfo(limit.dtype)
        power, rounding = (2, 4) if last_step == "sqrt" else (1 / xp.symbol(graph.args[1]), 4096)
        return (xp.abs(limit) * (1 + rounding * float(info.eps))) ** power + float(info.smallest_normal)

    bound = surrogate_bound if last_step else None
    return Formula(definition, monotone=bool(last_step), surrogate_bound=bound, symmetric=is_symmetric(graph))
