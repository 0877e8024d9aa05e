"""Splitting the graph of a pair into work done once a row, once a pair and feature, and once a pair."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, ROW_B, Node, constant, node, substitute, walk

Geometry: TypeAlias = Literal["difference", "product"]

# These cost less to repeat for each pair than a further plane costs to load.
_TRIVIAL = ("abs", "neg", "frozen")


@dataclass(frozen=True)
class Side:
    """What is computed from each row of one operand. Both sides are written in terms of row "a"."""

    vectors: tuple[Node, ...]
    """Real values for each feature; just ``(ROW_A,)`` if rows are used as they are."""
    scalars: tuple[Node, ...]
    """Real values for the whole row."""


@dataclass(frozen=True)
class Tiling:
    """A formula in the form that tile kernels run: one pass over each pair's features."""

    a: Side
    b: Side
    accumulators: tuple[Node, ...]
    """Folds, whose terms use only vectors, columns, scalars and constants."""
    value: Node
    """In terms of accumulators, scalars, scalars and constants."""
    recompute: Node | None
    """Likewise; where true, the value must be recomputed by the graph's definition."""
    geometry: Geometry | None
    """Set if each side has one plane, u and v, and the one total is sum(w * (u - v)**2) or sum(u * v)."""
    weight: str | None
    """The column parameter w of a weighted gap. It is not negative."""

    @property
    def is_length(self) -> bool:
        """Whether the value is the length of the gap, which unlike its square can be had at any scale."""
        return self.geometry == "difference" and self.value is node("sqrt", accumulator())


def row_vector(side: str, position: int = 0) -> Node:
    return node("row_vector", label=(side, position))


def row_scalar(side: str, position: int) -> Node:
    return node("row_scalar", label=(side, position))


def accumulator(position: int = 0) -> Node:
    return node("accumulator", label=position)


def split(value: Node, recompute: Node | None) -> Tiling | None:
    """The tiling of a graph, or None if it needs one fold over the pair before it can start another."""
    roots = [value] if recompute is None else [value, recompute]
    folds = [n for n in walk(roots) if n.op in FEATURE_REDUCTIONS and len(n.sides) == 2]
    if not folds or any(inner in folds for fold in folds for inner in walk(fold.args)):
        return None
    splitter = _Splitter(folds)
    accumulators = tuple(node(fold.op, splitter.rewrite(fold.args[0], "row_vector")) for fold in folds)
    value = splitter.rewrite(value, "row_scalar")
    recompute = None if recompute is None else splitter.rewrite(recompute, "row_scalar")
    a, b = (
        Side(tuple(splitter.found["row_vector", s]), tuple(splitter.found["row_scalar", s])) for s in "ab"
    )
    return Tiling(a, b, accumulators, value, recompute, *_geometry(accumulators))


class _Splitter:
    """Replaces each largest subgraph that depends on a single row by a plane or a stat."""

    def __init__(self, folds: list[Node]) -> None:
        self.done = {(fold, "row_scalar"): accumulator(position) for position, fold in enumerate(folds)}
        self.found: dict[tuple[str, str], list[Node]] = {
            (kind, side): [] for kind in ("row_vector", "row_scalar") for side in "ab"
        }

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
        # A fold over parameters alone belongs to neither row, and rides along with "a".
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


def _factors(current: Node) -> list[Node]:
    if current.op != "mul":
        return [current]
    return [factor for argument in current.args for factor in _factors(argument)]
