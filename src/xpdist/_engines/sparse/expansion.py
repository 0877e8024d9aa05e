"""Rewriting a graph so that it reads only the values that sparse rows store."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import numpy as np

from xpdist._base.arrays import Precision
from xpdist._ir.derivatives import ZERO, add, mul, sub, where
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, ROW_B, Node, constant, node, substitute, walk
from xpdist._ir.tiled_vjp import feature_param
from xpdist._ir.tiling import Side, Tiling, accumulator, row_scalar, row_vector

# The relative error that cancellation may add to a sum. It is less than a search may be off by.
CANCELLATION = {"float32": 1e-8, "float64": 5e-13}
EPS = float(np.finfo(float).eps)
# A compensated expansion cuts each term into this many pieces, of about 50 bits each.
PIECES = 3


@dataclass(frozen=True, eq=False)
class Expansion:
    """A graph for sparse rows, in float64. Every feature reduction that reads a row covers stored values."""

    graph: Graph
    is_compensated: bool
    """A compensated expansion takes longer, but loses nothing where large shared features cancel."""
    a: Side
    b: Side
    cross_terms: tuple[Node, ...]
    """Each is summed into an accumulator, over the features that both rows store."""
    value: Node
    """The epilogue. It is NaN where the pair must be recomputed."""
    definition: Node
    """The last resort, to be evaluated on the union of the two rows' features."""

    @cached_property
    def weight_reductions(self) -> list[Node]:
        """The feature reductions that read no row, and so cover all features."""
        nodes = walk([*self.a.vectors, *self.a.scalars, *self.b.vectors, *self.b.scalars, self.definition])
        return [each for each in nodes if each.op in FEATURE_REDUCTIONS and not each.sides]


@lru_cache(maxsize=128)
def expand(graph: Graph, dtype: Precision, compensated: bool) -> Expansion:
    """`graph` must reduce by sums, and features that both rows lack may count only through their weights."""
    assert graph.tiling is not None
    tiling, parts = graph.tiling, _Expander(graph, graph.tiling, CANCELLATION[dtype])
    rewrite = parts.compensated if compensated and tiling.geometry != "product" else parts.plain
    # The terms of packed rows are products of bits, which are 0 unless both rows store the feature.
    sums = {
        accumulator(place): (parts.accumulator if graph.packed else rewrite)(reduction.args[0])
        for place, reduction in enumerate(tiling.accumulators)
    }
    value = substitute(tiling.value, sums)
    for flag in (*parts.flags, *([substitute(tiling.recompute, sums)] if tiling.recompute else [])):
        value = where(flag, constant(math.nan), value)
    weights = {each: parts.vector("a", each) for each in map(feature_param, graph.feature_params)}
    a, b = (Side(tuple(parts.vectors[side]), tuple(parts.scalars[side])) for side in "ab")
    cross_terms = tuple(substitute(term, weights) for term in parts.cross_terms)
    return Expansion(graph, compensated, a, b, cross_terms, value, _with_absent_features(graph.definition))


class _Expander:
    """Rewrites sums over all features, and collects the leaves and the recompute flags that they need."""

    def __init__(self, graph: Graph, tiling: Tiling, tolerance: float) -> None:
        self._weighted, self._tiling, self._tolerance = bool(graph.feature_params), tiling, tolerance
        self.vectors = {"a": list(tiling.a.vectors), "b": list(tiling.b.vectors)}
        self.scalars = {"a": list(tiling.a.scalars), "b": list(tiling.b.scalars)}
        self.cross_terms, self.flags = list[Node](), list[Node]()

    def accumulator(self, term: Node) -> Node:
        self.cross_terms.append(term)
        return accumulator(len(self.cross_terms) - 1)

    def vector(self, side: str, definition: Node) -> Node:
        self.vectors[side].append(definition)
        return row_vector(side, len(self.vectors[side]) - 1)

    def scalar(self, side: str, definition: Node) -> Node:
        self.scalars[side].append(definition)
        return row_scalar(side, len(self.scalars[side]) - 1)

    def _without(self, side: str, term: Node) -> Node:
        """`term` at a feature that this side lacks. A vector with a reduction is a scaled row, and so 0."""
        zeros = (ZERO if v.depth else substitute(v, {ROW_A: ZERO}) for v in self.vectors[side])
        return substitute(term, {row_vector(side, place): zero for place, zero in enumerate(zeros)})

    def _cases(self, term: Node) -> tuple[dict[str, Node], Node | None]:
        """`term` where only one row stores the feature, for each side, and where neither does, if not 0."""
        alone = {
            side: substitute(self._without(other, term), {row_vector(side, i): v for i, v in enumerate(own)})
            for (side, own), other in zip(self.vectors.items(), "ba", strict=True)
        }
        return alone, _unless_zero(self._without("a", self._without("b", term)))

    def plain(self, term: Node) -> Node:
        """Each row's sum against an empty row, plus a correction for the shared features."""
        tiling, (alone, neither) = self._tiling, self._cases(term)
        own = {side: node("sum", _minus(alone[side], neither)) for side in "ab"}
        apart = size = add(*(self.scalar(side, own[side]) for side in "ab"))
        if neither is not None:
            size = self.scalar("a", node("sum", neither))
            apart = add(apart, size)
        if tiling.geometry == "difference":
            factor = mul(constant(-2.0), feature_param(tiling.weight)) if tiling.weight else constant(-2.0)
            term = mul(mul(factor, row_vector("a")), row_vector("b"))
        elif tiling.geometry is None:
            term = sub(term, _minus(add(self._without("b", term), self._without("a", term)), neither))
        whole = add(apart, self.accumulator(term))
        as_stored = not self._weighted and tiling.geometry != "product" and tiling.a.vectors == (ROW_A,)
        size = node("abs", whole) if tiling.geometry == "product" else size
        return self._guarded(whole, size, own if as_stored else {})

    def compensated(self, term: Node) -> Node:
        """The sum over the shared features, plus exact sums over the others, so that nothing cancels."""
        alone, neither = self._cases(term)
        whole = size = self.accumulator(term)
        for side, part in (*alone.items(), ("", neither)):
            if part is not None:
                pieces, lost = _in_pieces(part)
                sums = (self._unshared(side, p) if side else self._outside_both(p) for p in pieces)
                whole = add(whole, reduce(add, sums))
                size = add(size, self.scalar(side or "a", node("div", lost, constant(EPS))))
        return self._guarded(whole, size, {})

    def _unshared(self, side: str, piece: Node) -> Node:
        """Both sums are exact, so their difference is exactly what the other row does not share."""
        return sub(self.scalar(side, node("sum", piece)), self.accumulator(self.vector(side, piece)))

    def _outside_both(self, weight: Node) -> Node:
        """The sum of a term that reads no row, over the features that both rows lack."""
        own = _over_stored(weight, ROW_A)
        only_in_b = sub(self.scalar("b", own), self.accumulator(self.vector("a", weight)))
        return sub(self.scalar("a", sub(node("sum", weight), own)), only_in_b)

    def _guarded(self, whole: Node, size: Node, own_sums: dict[str, Node]) -> Node:
        """Returns `whole`, and flags the pairs in which rounding parts of that `size` may have spoilt it."""
        drifts = [self.scalar(side, _drift(own_sums.get(side))) for side in "ab"]
        # Two rows share no more features than the shorter has. Counts add up exactly, so that their many
        # duplicates need not be recomputed.
        fewest = node("minimum", *(node("abs", drift) for drift in drifts))
        inexact = node("or", *(node("lt", ZERO, drift) for drift in drifts))
        share, result = mul(where(inexact, fewest, ZERO), constant(EPS / self._tolerance)), node("abs", whole)
        finite = node("lt", add(size, result), constant(math.inf))
        self.flags.append(node("not", node("and", node("le", mul(size, share), result), finite)))
        return whole


def _in_pieces(term: Node) -> tuple[list[Node], Node]:
    """Pieces that add up to one row's `term`, and a bound on the sum of what they leave out.

    Within a row, the values of a piece are multiples of one power of two, so any sum of them is exact.
    """
    pieces, rest = [], term
    negligible = mul(node("abs", term), constant(CANCELLATION["float64"] / 8))
    for _ in range(PIECES):
        # Adding a number above the row's sum and taking it off again rounds to that number's last place.
        above = mul(node("sum", node("abs", rest)), constant(2.0))
        pieces.append(sub(add(rest, above), above))
        rest = sub(rest, pieces[-1])
        # Dropping the last bits of large terms lets the next piece start at the small ones.
        rest = where(node("le", node("abs", rest), negligible), ZERO, rest)
    return pieces, node("sum", node("abs", rest))


def _over_stored(term: Node, other_row: Node) -> Node:
    """The sum of `term` over the features that row a or `other_row` stores. Reading them has that effect."""
    return node("sum", where(node("eq", ROW_A, other_row), term, term))


def _minus(term: Node, other: Node | None) -> Node:
    return term if other is None else sub(term, other)


def _unless_zero(term: Node) -> Node | None:
    """`term`, which reads no row, or None if it is zero whatever the weights."""
    weights = {leaf.label: np.ones(1) for leaf in walk([term]) if leaf.op == "feature_param"}
    return term if Evaluator(np, np.float64, "cpu", weights)([term], {})[0].any() else None


def _drift(own_sum: Node | None) -> Node:
    """How far a running sum over a row's features may drift, in units of the last place.

    If `own_sum` is given, the drift is negated where the row holds whole numbers that add up exactly.
    """
    length = node("sum", node("real", node("ne", ROW_A, ZERO)))
    # Errors mostly average out, but those of equal terms add up.
    drift = add(node("sqrt", length), mul(length, constant(1 / 16)))
    drift = add(add(drift, drift), constant(4.0))
    if own_sum is None:
        return drift
    integers = node("eq", node("sum", sub(ROW_A, node("floor", ROW_A))), ZERO)
    return where(node("and", integers, node("lt", own_sum, constant(2.0**48))), node("neg", drift), drift)


def _with_absent_features(definition: Node) -> Node:
    """Adds to each sum the weight of the features that neither row has, where that counts."""
    completed = {}
    for each in walk([definition]):
        if each.op == "sum" and each.depth == 1 and len(each.sides) == 2:
            neither = _unless_zero(substitute(each.args[0], {ROW_A: ZERO, ROW_B: ZERO}))
            if neither is not None:
                rest = sub(node("sum", neither), _over_stored(neither, ROW_B))
                completed[each] = add(each, node("maximum", rest, ZERO))
    return substitute(definition, completed)
