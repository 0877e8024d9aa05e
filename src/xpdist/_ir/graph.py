"""Tracing a formula once into the graphs that the engines run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from xpdist._base.arrays import Precision
from xpdist._ir.formula import Formula, Function
from xpdist._ir.nodes import LIMIT, ROW_A, ROW_B, Node, node
from xpdist._ir.tiling import Tiling, split
from xpdist._ir.tracing import TraceError, Tracer, as_node, as_real


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced formula. It holds no parameter values, and its identity is the key of compiled kernels.

    The exact value of a pair, which `paired` and search return, is `quick` unless `doubt` holds, and
    then `definition`.
    """

    dtype: Precision
    packed: bool
    columns: tuple[str, ...]
    """Names of the parameters with one value a feature."""
    scalars: tuple[str, ...]
    definition: Node
    quick: Node
    doubt: Node | None
    hazard: Node | None
    """Where this is false of a pair, `quick` is right despite its doubt."""
    tiling: Tiling | None
    """`quick`, split for tile kernels. Without it, each pair is computed on its own."""
    monotone: bool
    reach: Node | None
    """In terms of `LIMIT`, scalars and constants. It leaves room for rounding after the total, not in it."""


def graph_of(formula: Formula, dtype: Precision) -> Graph | str:
    """The formula's graph, or the reason why it cannot be traced."""
    if formula.untraceable is not None:
        return formula.untraceable
    kinds = tuple((name, isinstance(value, float)) for name, value in formula.parameters.items())
    functions = formula.definition, formula.shortcut, formula.hazard, formula.reach
    return _trace(*functions, formula.monotone, formula.packed, kinds, dtype)


@lru_cache(maxsize=512)
def _trace(
    definition: Function,
    shortcut: Callable[..., Any] | None,
    hazard: Function | None,
    reach: Function | None,
    monotone: bool,
    packed: bool,
    kinds: tuple[tuple[str, bool], ...],
    dtype: Precision,
) -> Graph | str:
    xp = Tracer(dtype)
    parameters = {
        name: xp.symbol(node("scalar" if scalar else "column", label=name)) for name, scalar in kinds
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
    quick, doubt = (exact, None) if shortcut is None else map(as_node, run(shortcut, ROW_A, ROW_B))
    assert quick is not None
    tile_doubt, either = doubt, None
    if doubt is not None and hazard is not None:
        either = as_node(run(hazard, ROW_A) | run(hazard, ROW_B))
        tile_doubt = node("and", doubt, either)
    return Graph(
        dtype=dtype,
        packed=packed,
        columns=tuple(name for name, scalar in kinds if not scalar),
        scalars=tuple(name for name, scalar in kinds if scalar),
        definition=exact,
        quick=quick,
        doubt=doubt,
        hazard=either,
        tiling=split(quick, tile_doubt),
        monotone=monotone,
        reach=None if reach is None else as_real(run(reach, LIMIT)),
    )
