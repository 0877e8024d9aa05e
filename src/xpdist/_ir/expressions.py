"""Sums over pairs that are closed under differentiation, from which torch gets derivatives of any order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

from xpdist._ir.derivatives import ONE, either_is_zero, gradients, lowered, scaled, tangents
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, ROW_B, Node, node
from xpdist._ir.tiled_vjp import COTANGENT, VALUE, feature_param
from xpdist._ir.vjp import exact


@dataclass(frozen=True, eq=False)
class Expression:
    """Each input and output belongs to the rows of x or of y, to the features, or to the pairs.

    An output is its root summed over whatever it does not belong to.
    """

    leaves: tuple[Node, ...]
    """There is a leaf for each input. The first two are the rows."""
    roots: tuple[Node, ...]
    shaped_as: tuple[int | None, ...]
    """For each output, the input whose shape it has, or None if it has a value for each pair."""

    @cached_property
    def printable(self) -> tuple[Node, ...]:
        return lowered(self.roots, either_is_zero)

    def has_output_on(self, side: str) -> bool:
        return any(place is not None and side_of(self.leaves[place]) == side for place in self.shaped_as)


def side_of(leaf: Node) -> str:
    """What an input belongs to: "a" or "b" for rows, "ab" for pairs, and "" for features."""
    return "".join(sorted(leaf.sides))


def _new_leaf(side: str, number: int) -> Node:
    if side in ("a", "b"):
        return node("row_vector", label=(side, "input", number))
    return node("accumulator" if side else "feature_param", label=("input", number))


@lru_cache(maxsize=512)
def values_of(graph: Graph) -> Expression:
    return Expression((ROW_A, ROW_B, *map(feature_param, graph.feature_params)), (exact(graph),), (None,))


@lru_cache(maxsize=1024)
def first_gradients(values: Expression, wanted: tuple[int, ...]) -> Expression:
    """The gradients by the `wanted` inputs. It also takes the cotangent, and for kernels the values."""
    # The cotangent is multiplied in last, where it cannot push a small intermediate slope into underflow.
    slopes = gradients([(values.roots[0], ONE)], [values.leaves[place] for place in wanted])
    roots = tuple(scaled(COTANGENT, each) for each in slopes)
    return Expression((*values.leaves, COTANGENT, VALUE), roots, wanted)


@lru_cache(maxsize=1024)
def reverse(expression: Expression, wanted: tuple[int, ...]) -> Expression:
    """The gradients by the `wanted` inputs. It also takes a cotangent for each output."""
    leaves = expression.leaves
    cotangents = [
        _new_leaf("ab" if place is None else side_of(leaves[place]), number)
        for number, place in enumerate(expression.shaped_as, len(leaves))
    ]
    roots = gradients(zip(expression.roots, cotangents, strict=True), [leaves[place] for place in wanted])
    shapes = tuple(None if side_of(leaves[place]) == "ab" else place for place in wanted)
    return Expression((*leaves, *cotangents), roots, shapes)


@lru_cache(maxsize=1024)
def forward(expression: Expression, moving: tuple[int, ...]) -> Expression:
    """The change of each output. It also takes the changes of the `moving` inputs."""
    leaves = expression.leaves
    changes = {leaves[i]: _new_leaf(side_of(leaves[i]), new) for new, i in enumerate(moving, len(leaves))}
    return Expression((*leaves, *changes.values()), tangents(expression.roots, changes), expression.shaped_as)
