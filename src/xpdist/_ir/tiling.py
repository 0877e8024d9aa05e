"""Splitting a graph into a prologue for each row, an inner loop over a pair's features, and an epilogue."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, TypeAlias

from xpdist._ir.nodes import ROW_A, ROW_B, Node, constant, node, pair_reductions, substitute

Geometry: TypeAlias = Literal["difference", "product"]

# These cost less to repeat for each pair than a further row vector costs to load.
_TRIVIAL = ("abs", "neg", "frozen")


@dataclass(frozen=True)
class Side:
    """The prologue of one operand. Both sides are written in terms of row "a"."""

    vectors: tuple[Node, ...]
    """Each has a real value for each feature. They are just ``(ROW_A,)`` if rows are used as they are."""
    scalars: tuple[Node, ...]
    """Each has one real value for the whole row, such as its norm."""


@dataclass(frozen=True)
class Tiling:
    """A formula in the form that tile kernels run, with one pass over each pair's features."""

    a: Side
    b: Side
    accumulators: tuple[Node, ...]
    """The feature reductions of the inner loop. Their terms read row vectors, parameters and constants."""
    value: Node
    """The epilogue. Like `recompute`, it reads accumulators, row scalars, scalars and constants."""
    recompute: Node | None
    geometry: Geometry | None
    """It is set if each side has one vector, u and v, and all that is summed is w * (u - v)**2 or u * v."""
    weight: str | None
    """The name of the per-feature parameter w, which is never negative."""

    @property
    def is_length(self) -> bool:
        """Whether the value is the norm of the difference, which unlike its square exists at any scale."""
        return self.geometry == "difference" and self.value is node("sqrt", accumulator())


def row_vector(side: str, position: int = 0) -> Node:
    return node("row_vector", label=(side, position))


def row_scalar(side: str, position: int) -> Node:
    return node("row_scalar", label=(side, position))


def accumulator(position: int = 0) -> Node:
    return node("accumulator", label=position)


def split(value: Node, recompute: Node | None) -> Tiling | None:
    """The tiling of a graph, or None if it needs more than one pass over a pair's features."""
    found = pair_reductions(value, recompute or value)
    if not found or any(pair_reductions(*reduction.args) for reduction in found):
        return None
    splitter = _Splitter(found)
    accumulators = tuple(node(each.op, splitter.rewrite(each.args[0], "row_vector")) for each in found)
    value = splitter.rewrite(value, "row_scalar")
    recompute = recompute and splitter.rewrite(recompute, "row_scalar")
    a, b = (Side(*(tuple(splitter.found[op, side]) for op in ("row_vector", "row_scalar"))) for side in "ab")
    return Tiling(a, b, accumulators, value, recompute, *_geometry(accumulators))


class _Splitter:
    """Replaces each largest subgraph that depends on a single row by a row vector or a row scalar."""

    def __init__(self, reductions: list[Node]) -> None:
        self.done = {(each, "row_scalar"): accumulator(position) for position, each in enumerate(reductions)}
        self.found = defaultdict[tuple[str, str], list[Node]](list)

    def rewrite(self, current: Node, kind: str) -> Node:
        if (current, kind) not in self.done:
            self.done[current, kind] = self._rewrite(current, kind)
        return self.done[current, kind]

    def _rewrite(self, current: Node, kind: str) -> Node:
        if not current.sides and not current.depth:
            return current
        trivial = kind == "row_vector" and (current.op in _TRIVIAL or current.boolean)
        if len(current.sides) == 2 or trivial:
            return node(current.op, *(self.rewrite(argument, kind) for argument in current.args))
        # A reduction of parameters alone belongs to neither row, and is stored with row "a".
        side = min(current.sides, default="a")
        stored = substitute(node("real", current) if current.boolean else current, {ROW_B: ROW_A})
        found = self.found[kind, side]
        if stored not in found:
            found.append(stored)
        leaf = node(kind, label=(side, found.index(stored)))
        return node("ne", leaf, constant(0.0)) if current.boolean else leaf


def _geometry(accumulators: tuple[Node, ...]) -> tuple[Geometry | None, str | None]:
    if len(accumulators) != 1 or accumulators[0].op != "sum":
        return None, None
    u, v = row_vector("a"), row_vector("b")
    factors = _factors(accumulators[0].args[0])
    weights = [f.label for f in factors if f.op == "feature_param"]
    rest = [f for f in factors if f.op != "feature_param"]
    if rest in ([u, v], [v, u]) and not weights:
        return "product", None
    if rest in ([node("sub", u, v)] * 2, [node("sub", v, u)] * 2) and len(weights) <= 1:
        return "difference", next(iter(weights), None)
    return None, None


def _factors(term: Node) -> list[Node]:
    return [factor for each in term.args for factor in _factors(each)] if term.op == "mul" else [term]
