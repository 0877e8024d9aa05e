"""Tracing a formula once into the graphs that the engines run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from xpdist._base.arrays import Precision
from xpdist._ir.formula import Formula, Function
from xpdist._ir.nodes import ROW_A, ROW_B, THRESHOLD, Node, node
from xpdist._ir.tiling import Tiling, split
from xpdist._ir.tracing import TraceError, Tracer, as_node, as_real


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced formula. It holds no parameter values, and its identity is the key of compiled kernels.

    The exact value of a pair, which `paired` and search return, is `fast_path`, or `definition` where
    `recompute` is true. The fields that `Formula` also has are explained there.
    """

    dtype: Precision
    packed: bool
    feature_params: tuple[str, ...]
    """The names of the parameters with one value a feature. Those with a single value are `scalars`."""
    scalars: tuple[str, ...]
    definition: Node
    fast_path: Node
    recompute: Node | None
    overflow_guard: Node | None
    """It is true of a pair if the formula's guard is true of either row."""
    tiling: Tiling | None
    """The fast path, split for tile kernels. Without it, each pair is computed on its own."""
    monotone: bool
    surrogate_bound: Node | None
    """A function of `THRESHOLD`. It allows for rounding in the epilogue, but not in the accumulator."""


def graph_of(formula: Formula, dtype: Precision) -> Graph | str:
    """The formula's graph, or the reason why it cannot be traced."""
    if formula.untraceable is not None:
        return formula.untraceable
    given = formula.parameters.items()
    kinds = tuple((name, "scalar" if isinstance(value, float) else "feature_param") for name, value in given)
    functions = formula.definition, formula.fast_path, formula.overflow_guard, formula.surrogate_bound
    return _trace(functions, formula.monotone, formula.packed, kinds, dtype)


@lru_cache(maxsize=512)
def _trace(functions: Any, monotone: bool, packed: bool, kinds: Any, dtype: Precision) -> Graph | str:
    xp, (definition, fast_path, guard, bound) = Tracer(dtype), functions
    parameters = {name: xp.symbol(node(op, label=name)) for name, op in kinds}

    def run(function: Function, *leaves: Node) -> Any:
        return function(xp, *map(xp.symbol, leaves), **parameters)

    try:
        exact = as_real(run(definition, ROW_A, ROW_B))
    except TraceError as error:
        return str(error)
    except (TypeError, AttributeError) as error:
        # A user's function may use any method of a real array, which symbols lack.
        return f"tracing it raised {type(error).__name__}: {error}"
    fast, recompute = (exact, None) if fast_path is None else map(as_node, run(fast_path, ROW_A, ROW_B))
    assert fast is not None
    either = guard and recompute and as_node(run(guard, ROW_A) | run(guard, ROW_B))
    tiling = split(fast, node("and", recompute, either) if recompute and either else recompute)
    arrays, scalars = (tuple(n for n, op in kinds if op == kind) for kind in ("feature_param", "scalar"))
    surrogate = bound and as_real(run(bound, THRESHOLD))
    return Graph(dtype, packed, arrays, scalars, exact, fast, recompute, either, tiling, monotone, surrogate)
