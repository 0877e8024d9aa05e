"""Rewriting a graph so that it reads only the values that sparse rows store."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, reduce

import numpy as np

from xpdist._base.arrays import Precision
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, ROW_B, Node, constant, node, substitute, walk
from xpdist._ir.tiling import Side, Tiling, accumulator, row_scalar, row_vector

ZERO = constant(0.0)
# The relative error that cancellation may add to a total: less than a search may be off by.
CANCELLATION = {"float32": 1e-8, "float64": 5e-13}
EPS = float(np.finfo(float).eps)
# A compensated expansion cuts each term into this many pieces, of about 50 bits each.
PIECES = 3


@dataclass(frozen=True, eq=False)
class Expansion:
    """A graph for sparse rows, in float64. Every fold that depends on a row runs over stored values."""

    a: Side
    b: Side
    crosses: tuple[Node, ...]
    """Terms of planes, to be summed over the features that both rows have. Each sum is a `total`."""
    value: Node
    """In terms of totals, stats and scalars. It is NaN where the pair must be redone by `definition`."""
    definition: Node
    """Over the union of the two rows' features."""
    graph: Graph

    @cached_property
    def of_weights(self) -> list[Node]:
        """The folds that read no row, and so run over all features."""
        graphs = walk([*self.a.vectors, *self.a.scalars, *self.b.vectors, *self.b.scalars, self.definition])
        return [fold for fold in graphs if fold.op in FEATURE_REDUCTIONS and not fold.sides]


@lru_cache(maxsize=128)
def expand(graph: Graph, dtype: Precision, compensated: bool = False) -> Expansion:
    """`graph` must fold by sums, and features that both rows lack may count only through their weights.

    A `compensated` expansion takes longer, but loses nothing where large shared features cancel.
    """
    tiling = graph.tiling
    assert tiling is not None
    sides = {"a": tiling.a, "b": tiling.b}
    stats = {name: list(side.scalars) for name, side in sides.items()}
    planes = {name: list(side.vectors) for name, side in sides.items()}
    crosses: list[Node] = []

    def new_total(cross: Node) -> Node:
        crosses.append(cross)
        return accumulator(len(crosses) - 1)

    def new_plane(side: str, definition: Node) -> Node:
        planes[side].append(definition)
        return row_vector(side, len(planes[side]) - 1)

    def new_stat(side: str, definition: Node) -> Node:
        stats[side].append(definition)
        return row_scalar(side, len(stats[side]) - 1)

    def outside_both(weight: Node) -> Node:
        """The sum of a term that reads no row, over the features that both rows lack."""
        own, everywhere = _over_stored(weight, ROW_A), node("sum", weight)
        only_in_b = node("sub", new_stat("b", own), new_total(new_plane("a", weight)))
        return node("sub", new_stat("a", node("sub", everywhere, own)), only_in_b)

    stored = {
        name: {row_vector(name, i): p for i, p in enumerate(side.vectors)} for name, side in sides.items()
    }
    # A plane that needs a fold is its row scaled, so it is zero where the row is.
    absent = {
        name: {leaf: ZERO if p.depth else substitute(p, {ROW_A: ZERO}) for leaf, p in own.items()}
        for name, own in stored.items()
    }
    totals, doubts = {}, []
    for place, fold in enumerate(tiling.accumulators):
        term = fold.args[0]
        if graph.packed:
            crosses.append(term)
            continue
        only_a, only_b = substitute(term, absent["b"]), substitute(term, absent["a"])
        neither = _unless_zero(substitute(only_a, absent["a"]))
        if compensated and tiling.geometry != "product":
            whole = size = new_total(term)
            for name, alone in (("a", only_a), ("b", only_b)):
                pieces, lost = _in_pieces(substitute(alone, stored[name]))
                # Both sums are exact, so their difference is exactly what the other row does not share.
                unshared = (
                    node("sub", new_stat(name, node("sum", piece)), new_total(new_plane(name, piece)))
                    for piece in pieces
                )
                whole = node("add", whole, reduce(partial(node, "add"), unshared))
                size = node("add", size, new_stat(name, node("div", lost, constant(EPS))))
            if neither is not None:
                pieces, lost = _in_pieces(neither)
                whole = node("add", whole, reduce(partial(node, "add"), map(outside_both, pieces)))
                size = node("add", size, new_stat("a", node("div", lost, constant(EPS))))
            totals[accumulator(place)] = whole
            roundings = [new_stat(name, _roundings(None)) for name in "ab"]
            doubts.append(_cancels(whole, size, roundings, CANCELLATION[dtype]))
            continue
        own = [
            new_stat(name, node("sum", _less(substitute(alone, stored[name]), neither)))
            for name, alone in (("a", only_a), ("b", only_b))
        ]
        apart = node("add", *own)
        if neither is not None:
            apart = node("add", apart, new_stat("a", node("sum", neither)))
        shared = new_total(_cross(tiling, term, _less(node("add", only_a, only_b), neither)))
        whole = totals[accumulator(place)] = node("add", apart, shared)
        as_stored = not graph.feature_params and tiling.geometry != "product" and tiling.a.vectors == (ROW_A,)
        roundings = [
            new_stat(name, _roundings(stats[name][leaf.label[1]] if as_stored else None))
            for name, leaf in zip("ab", own, strict=True)
        ]
        size = apart if neither is None else row_scalar("a", stats["a"].index(node("sum", neither)))
        if tiling.geometry == "product":
            size = node("abs", whole)
        doubts.append(_cancels(whole, size, roundings, CANCELLATION[dtype]))
    value = substitute(tiling.value, totals)
    if tiling.recompute is not None:
        doubts.append(substitute(tiling.recompute, totals))
    for doubt in doubts:
        value = node("where", doubt, constant(math.nan), value)
    columns = [node("feature_param", label=name) for name in graph.feature_params]
    as_planes = {column: row_vector("a", len(planes["a"]) + i) for i, column in enumerate(columns)}
    return Expansion(
        Side((*planes["a"], *columns), tuple(stats["a"])),
        Side(tuple(planes["b"]), tuple(stats["b"])),
        tuple(substitute(cross, as_planes) for cross in crosses),
        value,
        _with_absent_features(graph.definition),
        graph,
    )


def _in_pieces(term: Node) -> tuple[list[Node], Node]:
    """Pieces that add up to one row's `term`, and a bound on the sum of what they leave out.

    Within a row, the values of a piece are multiples of one power of two, and any sum of them is exact.
    """
    pieces, rest = [], term
    negligible = node("mul", node("abs", term), constant(CANCELLATION["float64"] / 8))
    for _ in range(PIECES):
        # Adding a number above the row's total and taking it off again rounds to that number's last place.
        above = node("mul", node("sum", node("abs", rest)), constant(2.0))
        pieces.append(node("sub", node("add", rest, above), above))
        rest = node("sub", rest, pieces[-1])
        # Dropping the last bits of large terms lets the next piece start at the small ones.
        rest = node("where", node("le", node("abs", rest), negligible), ZERO, rest)
    return pieces, node("sum", node("abs", rest))


def _over_stored(term: Node, other_row: Node) -> Node:
    """The sum of `term` over the features that row a or `other_row` stores. Reading them has that effect."""
    return node("sum", node("where", node("eq", ROW_A, other_row), term, term))


def _less(term: Node, other: Node | None) -> Node:
    return term if other is None else node("sub", term, other)


def _unless_zero(term: Node) -> Node | None:
    """`term`, which reads no row, or None if it is zero whatever the weights."""
    weights = {leaf.label: np.ones(1) for leaf in walk([term]) if leaf.op == "feature_param"}
    return term if Evaluator(np, np.float64, "cpu", weights)([term], {})[0].any() else None


def _cross(tiling: Tiling, term: Node, apart: Node) -> Node:
    if tiling.geometry is None:
        return node("sub", term, apart)
    if tiling.geometry == "product":
        return term
    factor = constant(-2.0)
    if tiling.weight is not None:
        factor = node("mul", factor, node("feature_param", label=tiling.weight))
    return node("mul", node("mul", factor, row_vector("a")), row_vector("b"))


def _roundings(own_total: Node | None) -> Node:
    """How far a running sum over a row's features may drift, in units of the last place.

    It is negated where the row holds modest whole numbers, if `own_total` is given as a sum of those.
    """
    length = node("sum", node("real", node("ne", ROW_A, ZERO)))
    # Errors mostly average out, but those of equal terms add up.
    drift = node("add", node("sqrt", length), node("mul", length, constant(1 / 16)))
    drift = node("add", node("add", drift, drift), constant(4.0))
    if own_total is None:
        return drift
    whole = node("eq", node("sum", node("sub", ROW_A, node("floor", ROW_A))), ZERO)
    exact = node("and", whole, node("lt", own_total, constant(2.0**48)))
    return node("where", exact, node("neg", drift), drift)


def _cancels(whole: Node, size: Node, roundings: list[Node], tolerance: float) -> Node:
    # Two rows share no more features than the shorter has. Counts add up exactly, so that their many
    # duplicates need not be redone.
    fewest = node("minimum", *(node("abs", side) for side in roundings))
    inexact = node("or", *(node("lt", ZERO, side) for side in roundings))
    share = node("mul", node("where", inexact, fewest, ZERO), constant(EPS / tolerance))
    sound = node("le", node("mul", size, share), node("abs", whole))
    return node(
        "not", node("and", sound, node("lt", node("add", size, node("abs", whole)), constant(math.inf)))
    )


def _with_absent_features(definition: Node) -> Node:
    """Adds to each sum the weight of the features that neither row has, where that counts."""
    completed = {}
    for fold in walk([definition]):
        if fold.op == "sum" and fold.depth == 1 and len(fold.sides) == 2:
            zeroed = substitute(fold.args[0], {ROW_A: ZERO, ROW_B: ZERO})
            if (neither := _unless_zero(zeroed)) is not None:
                rest = node("sub", node("sum", neither), _over_stored(neither, ROW_B))
                completed[fold] = node("add", fold, node("maximum", rest, ZERO))
    return substitute(definition, completed)
