"""A tiling in reverse: from each pair's cotangent to coefficients, to sums over an operand, to the row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpdist._ir.derivatives import ONE, ZERO, add, gradients, is_masked, lowered, mul, sub, where
from xpdist._ir.nodes import ROW_A, Node, constant, node, substitute, walk
from xpdist._ir.tiling import Geometry, Side, Tiling, accumulator, row_scalar, row_vector

COTANGENT, VALUE = node("accumulator", label="cotangent"), node("accumulator", label="value")
"""For each pair, the gradient by its value, and that value as the forward pass gave it."""
OTHER = {"a": "b", "b": "a"}
NAN = constant(math.nan)


def feature_param(name: str) -> Node:
    return node("feature_param", label=name)


def coefficient(position: int) -> Node:
    return node("accumulator", label=("coefficient", position))


def accumulated(position: int) -> Node:
    return node("row_vector", label=("a", "accumulated", position))


def summed(position: int) -> Node:
    return node("row_scalar", label=("a", "summed", position))


@dataclass(frozen=True)
class TiledVJP:
    """The gradient of a row in the form that tile kernels run."""

    coefficients: tuple[Node, ...]
    """For each pair, a function of the derivative's `inputs` and of row scalars."""
    sums: tuple[Node, ...]
    """Functions of the same. Added up over the other operand, they give the leaves `summed`."""
    accumulations: tuple[Node, ...]
    """For each pair and feature, a function of coefficients and row vectors. They add up to `accumulated`."""
    epilogue: tuple[Node, ...]
    """The gradient by each target, from `summed`, `accumulated` and the row, which here is always `ROW_A`."""
    geometry: Geometry | None
    """It is set if all that is accumulated is a coefficient times the other row vector or the difference."""


def signed_branches(term: Node) -> list[tuple[Node, Node]] | None:
    """Conditions that exclude each other, each with its term, if adding those under a mask is cheaper."""
    if term.op != "where":
        return None
    condition, yes, no = term.args
    if no is ZERO:
        return [(condition, yes)]
    opposite = node("lt", *reversed(condition.args)) if condition.op == "lt" else None
    if no.op == "where" and no.args[0] is opposite and no.args[2] is ZERO:
        return [(condition, yes), (no.args[0], no.args[1])]
    return None


class _Leaves:
    """Gives each different expression the next of a numbered sequence of leaves."""

    def __init__(self, leaf_at: Callable[[int], Node]) -> None:
        self._leaf_at, self.found = leaf_at, dict[Node, Node]()

    def __call__(self, graph: Node) -> Node:
        return ZERO if graph is ZERO else self.found.setdefault(graph, self._leaf_at(len(self.found)))


def _without_coefficients(terms: Sequence[Node]) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The largest parts of `terms` that are the same for all features of a pair, and what is left."""
    coefficients = _Leaves(coefficient)
    leaves = {
        part: node("neg", coefficients(part.args[0])) if part.op == "neg" else coefficients(part)
        for part in (*terms, *(argument for each in walk(terms) if each.wide for argument in each.args))
        if part.sides and not part.wide
    }
    return tuple(coefficients.found), lowered((substitute(term, leaves) for term in terms), is_masked)


def _is_flat_at_zero(term: Node) -> bool:
    return all(map(_is_flat_at_zero, term.args[1:])) if term.op == "where" else term.op in ("abs", "constant")


def tiled_vjp(tiling: Tiling, side: str, targets: Sequence[Node]) -> TiledVJP:
    """The coefficients and sums of the result still read the tiling's own leaves, and are not `lowered`."""
    own: Side = getattr(tiling, side)
    in_row = [ROW_A if each.op == "row" else each for each in targets]
    params = [each for each in targets if each.op == "feature_param" and side == "a"]

    def moving(parts: Sequence[Node], leaf: Callable[[str, int], Node]) -> dict[Node, Node]:
        changes = (set(gradients([(part, accumulated(0))], in_row)) for part in parts)
        return {leaf(side, place): parts[place] for place, found in enumerate(changes) if found != {ZERO}}

    vectors, scalars = moving(own.vectors, row_vector), moving(own.scalars, row_scalar)
    count = len(tiling.accumulators)
    slopes = gradients([(tiling.value, COTANGENT)], [*map(accumulator, range(count)), *scalars])
    # A leaf stands in for what is the same throughout a pair, so that differentiation does not take it apart.
    stand_in = _Leaves(lambda place: node("accumulator", label=("stand-in", place)))
    accumulate, add_up, reductions, ties = _Leaves(accumulated), _Leaves(summed), [], []
    for place, (reduction, slope) in enumerate(zip(tiling.accumulators, slopes, strict=False)):
        if reduction.op == "max" and slope is not ZERO:
            # Each maximum is assumed to be at one feature. Counting those features shows if there were ties.
            term, counts = reduction.args[0], node("ne", slope, ZERO)
            if _is_flat_at_zero(term):
                counts = node("and", counts, node("ne", accumulator(place), ZERO))
            is_top = node("eq", term, stand_in(where(counts, accumulator(place), NAN)))
            reduction = node("sum", where(is_top, term, ZERO))
            ties.append((where(is_top, ONE, ZERO), node("real", counts)))
        reductions.append((reduction, stand_in(slope)))
    terms, difference = reductions, sub(row_vector(side), row_vector(OTHER[side]))
    if tiling.geometry == "difference":
        # Any weight is left out of the inner loop, and applied once the sum is complete.
        terms = [(node("sum", mul(difference, difference)), reductions[0][1])]
    by_vector = list(map(accumulate, gradients(terms, list(vectors))))
    if tiling.weight:
        by_vector = [mul(each, feature_param(tiling.weight)) for each in by_vector]
    for_vectors = len(accumulate.found)
    cotangents = [*by_vector, *map(accumulate, gradients(reductions, params)), *map(add_up, slopes[count:])]
    roots = [*vectors.values(), *params, *scalars.values()]
    epilogue = lowered(gradients(zip(roots, cotangents, strict=True), in_row))
    for found, expected in ties:
        alarm = where(node("eq", node("sum", accumulate(found)), add_up(expected)), ZERO, NAN)
        epilogue = tuple(add(each, alarm) for each in epilogue)
    coefficients, accumulations = _without_coefficients(list(accumulate.found))
    originals = {leaf: graph for graph, leaf in stand_in.found.items()}
    geometry = tiling.geometry if for_vectors == len(accumulations) == len(coefficients) == 1 else None
    coefficients = tuple(substitute(each, originals) for each in coefficients)
    return TiledVJP(coefficients, tuple(add_up.found), accumulations, epilogue, geometry)
