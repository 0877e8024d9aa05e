"""Tracing a formula once into the graphs that the engines run."""

from __future__ import annotations

from collections.abc import Callable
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

    The exact value of a pair, which `paired` and search return, is `fast_path` unless `recompute` holds, and
    then `definition`.
    """

    dtype: Precision
    packed: bool
    feature_params: tuple[str, ...]
    """Names of the parameters with one value a feature."""
    scalars: tuple[str, ...]
    definition: Node
    fast_path: Node
    recompute: Node | None
    overflow_guard: Node | None
    """Where this is false of a pair, `fast_path` is right despite its recompute."""
    tiling: Tiling | None
    """`fast_path`, split for tile kernels. Without it, each pair is computed on its own."""
    monotone: bool
    surrogate_bound: Node | None
    """In terms of `THRESHOLD`, scalars and constants. It leaves room for rounding after the total, not
    in it."""


def graph_of(formula: Formula, dtype: Precision) -> Graph | str:
    """The formula's graph, or the reason why it cannot be traced."""
    if formula.untraceable is not None:
        return formula.untraceable
    kinds = tuple((name, isinstance(value, float)) for name, value in formula.parameters.items())
    functions = formula.definition, formula.fast_path, formula.overflow_guard, formula.surrogate_bound
    return _trace(*functions, formula.monotone, formula.packed, kinds, dtype)


@lru_cache(maxsize=512)
def _trace(
    definition: Function,
    fast_path: Callable[..., Any] | None,
    overflow_guard: Function | None,
    surrogate_bound: Function | None,
    monotone: bool,
    packed: bool,
    kinds: tuple[tuple[str, bool], ...],
    dtype: Precision,
) -> Graph | str:
    xp = Tracer(dtype)
    parameters = {
        name: xp.symbol(node("scalar" if scalar else "feature_param", label=name)) for name, scalar in kinds
    }

    def run(function: Callable[..., Any], *leaves: Node) -> Any:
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
    tile_doubt, either = recompute, None
    if recompute is not None and overflow_guard is not None:
        either = as_node(run(overflow_guard, ROW_A) | run(overflow_guard, ROW_B))
        tile_doubt = node("and", recompute, either)
    return Graph(
        dtype=dtype,
        packed=packed,
        feature_params=tuple(name for name, scalar in kinds if not scalar),
        scalars=tuple(name for name, scalar in kinds if scalar),
        definition=exact,
        fast_path=fast,
        recompute=recompute,
        overflow_guard=either,
        tiling=split(fast, tile_doubt),
        monotone=monotone,
        surrogate_bound=None if surrogate_bound is None else as_real(run(surrogate_bound, THRESHOLD)),
    )
