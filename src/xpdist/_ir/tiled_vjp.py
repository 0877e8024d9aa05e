"""A tiling in reverse: from each pair's seed to its coefficients, to sums over an operand, to the row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpdist._ir.derivatives import ONE, ZERO, add, gradients, is_masked, lowered, mul, sub, where
from xpdist._ir.nodes import ROW_A, Node, constant, node, substitute, walk
from xpdist._ir.tiling import Geometry, Side, Tiling, accumulator, row_scalar, row_vector

COTANGENT, VALUE = node("accumulator", label="seed"), node("accumulator", label="value")
"""For each pair, the gradient by its value, and that value as the forward pass gave it."""
OTHER = {"a": "b", "b": "a"}
NAN = constant(math.nan)


def feature_param(name: str) -> Node:
    return node("feature_param", label=name)


def coefficient(position: int) -> Node:
    return node("accumulator", label=("coefficient", position))


def accumulated(position: int) -> Node:
    return node("row_vector", label=("a", "pushed", position))


def summed(position: int) -> Node:
    return node("row_scalar", label=("a", "summed", position))


@dataclass(frozen=True)
class TiledVJP:
    """The gradient of a row in the form that tile kernels run."""

    coefficients: tuple[Node, ...]
    """For each pair, in terms of the derivative's `inputs` and scalars."""
    sums: tuple[Node, ...]
    """Likewise. Added up over the other operand, they are `summed`."""
    accumulations: tuple[Node, ...]
    """For each pair and feature, in terms of `coefficient` and vectors. Added up, they are `pushed`."""
    epilogue: tuple[Node, ...]
    """The gradient by each target, in terms of `summed`, `pushed` and the row, which here is `ROW_A`."""
    geometry: Geometry | None
    """Set if the one push is the one coefficient times the other plane, or times the gap from it."""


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
    """Gives each different graph the next of some leaves."""

    def __init__(self, leaf_at: Callable[[int], Node]) -> None:
        self._leaf_at, self.found = leaf_at, dict[Node, Node]()

    def __call__(self, graph: Node) -> Node:
        return ZERO if graph is ZERO else self.found.setdefault(graph, self._leaf_at(len(self.found)))


def _without_coefficients(accumulations: Sequence[Node]) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The largest parts of `accumulations` that are the same for all features of a pair, and what is left."""
    coefficients = _Leaves(coefficient)
    parts = (
        *accumulations,
        *(argument for each in walk(accumulations) if each.wide for argument in each.args),
    )
    leaves = {
        part: node("neg", coefficients(part.args[0])) if part.op == "neg" else coefficients(part)
        for part in parts
        if part.sides and not part.wide
    }
    return tuple(coefficients.found), lowered((substitute(push, leaves) for push in accumulations), is_masked)


def _is_flat_at_zero(term: Node) -> bool:
    return all(map(_is_flat_at_zero, term.args[1:])) if term.op == "where" else term.op in ("abs", "constant")


def tiled_vjp(tiling: Tiling, side: str, targets: Sequence[Node]) -> TiledVJP:
    """Its coefficients and sums are in terms of `COTANGENT` and the tiling's accumulators and scalars,
    and not lowered."""
    own: Side = getattr(tiling, side)
    in_row = [ROW_A if each.op == "row" else each for each in targets]
    columns = [each for each in targets if each.op == "feature_param" and side == "a"]

    def moving(parts: Sequence[Node], leaf: Callable[[str, int], Node]) -> dict[Node, Node]:
        changes = (set(gradients([(part, accumulated(0))], in_row)) for part in parts)
        return {leaf(side, place): parts[place] for place, found in enumerate(changes) if found != {ZERO}}

    vectors, scalars = moving(own.vectors, row_vector), moving(own.scalars, row_scalar)
    slopes = gradients(
        [(tiling.value, COTANGENT)], [*map(accumulator, range(len(tiling.accumulators))), *scalars]
    )
    # What belongs to the pair stands as a leaf in the terms, so that no rule takes it apart.
    stand_in = _Leaves(lambda place: node("accumulator", label=("stand-in", place)))
    push, add_up, folds, ties = _Leaves(accumulated), _Leaves(summed), [], []
    for place, (fold, slope) in enumerate(zip(tiling.accumulators, slopes, strict=False)):
        if fold.op == "max" and slope is not ZERO:
            # Each maximum is taken to be at one feature. The count of them shows if there were ties.
            counts = node("ne", slope, ZERO)
            if _is_flat_at_zero(fold.args[0]):
                counts = node("and", counts, node("ne", accumulator(place), ZERO))
            is_top = node("eq", fold.args[0], stand_in(where(counts, accumulator(place), NAN)))
            fold = node("sum", where(is_top, fold.args[0], ZERO))
            ties.append((where(is_top, ONE, ZERO), node("real", counts)))
        folds.append((fold, stand_in(slope)))

    terms, weight = folds, ONE
    if tiling.geometry == "difference":
        # The weight can wait until the sum is complete.
        gap = sub(row_vector(side), row_vector(OTHER[side]))
        terms, weight = (
            [(node("sum", mul(gap, gap)), folds[0][1])],
            feature_param(tiling.weight) if tiling.weight else ONE,
        )
    by_plane = list(map(push, gradients(terms, list(vectors))))
    only_planes = len(push.found)
    seeds = [
        *zip(
            vectors.values(), (each if weight is ONE else mul(each, weight) for each in by_plane), strict=True
        ),
        *zip(columns, map(push, gradients(folds, columns)), strict=True),
        *zip(scalars.values(), map(add_up, slopes[len(folds) :]), strict=True),
    ]
    epilogue = lowered(gradients(seeds, in_row))
    for found, due in ties:
        alarm = where(node("eq", node("sum", push(found)), add_up(due)), ZERO, NAN)
        epilogue = tuple(add(each, alarm) for each in epilogue)
    coefficients, accumulations = _without_coefficients(list(push.found))
    originals = {leaf: graph for graph, leaf in stand_in.found.items()}
    geometry = tiling.geometry if only_planes == len(accumulations) == len(coefficients) == 1 else None
    coefficients = tuple(substitute(each, originals) for each in coefficients)
    return TiledVJP(coefficients, tuple(add_up.found), accumulations, epilogue, geometry)
