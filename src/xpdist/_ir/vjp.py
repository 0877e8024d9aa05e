"""Splitting a graph's gradient into what backward kernels compute for the rows of each operand.

A row's gradient is a sum over the rows of the other operand. Tiles compute it with no care for NaN or
overflow. If anything goes wrong the result is not finite, and the row is then redone pair by pair.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from xpdist._ir.derivatives import ONE, ZERO, add, gradients, is_masked, lowered, sub, where
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import (
    FEATURE_REDUCTIONS,
    ROW_A,
    ROW_B,
    Node,
    constant,
    node,
    substitute,
    translate,
    walk,
)
from xpdist._ir.tiled_vjp import COTANGENT, NAN, VALUE, TiledVJP, summed, tiled_vjp
from xpdist._ir.tiling import Side, accumulator, row_scalar, split

ROWS = {"a": ROW_A, "b": ROW_B}
PLAIN = Side((ROW_A,), ())


@dataclass(frozen=True, eq=False)
class VJP:
    """What each row of one side adds to the gradients by its `targets`: itself, and columns."""

    side: str
    targets: tuple[Node, ...]
    fast_path: tuple[Node, ...]
    """The derivative of one pair's value by each target."""
    recompute: Node | None
    fallback: tuple[Node, ...]
    """What replaces `fast_path` where there is recompute."""
    tiled: TiledVJP | None


@dataclass(frozen=True, eq=False)
class Derivative:
    """The gradient of a graph's values. It has no vjp for a side on which that is 0."""

    graph: Graph
    vjps: tuple[VJP, ...]
    inputs: tuple[Node, ...] = (COTANGENT,)
    """What tiles read for each pair: `COTANGENT`, and then `VALUE` or some accumulators."""
    accumulators: tuple[Graph, ...] = ()
    """Plans whose values are those accumulators."""
    a: Side = PLAIN
    b: Side = PLAIN

    def width(self, records: int) -> int:
        """At most how many arrays of its own size a row needs, if it has that many partial sums."""
        accumulations = max((len(vjp.tiled.accumulations) for vjp in self.vjps if vjp.tiled), default=0)
        targets = max((len(vjp.targets) for vjp in self.vjps), default=0)
        return 1 + max(len(self.a.vectors), len(self.b.vectors)) + records * accumulations + 3 * targets


def _huge(graph: Graph, value: Node) -> Node:
    """Where a slope of about the reciprocal, times a small seed, may underflow. True of NaN."""
    return node("not", node("lt", node("abs", value), constant(float(np.finfo(graph.dtype).max) ** 0.5)))


def _pair_folds(root: Node) -> list[Node]:
    return [each for each in walk([root]) if each.op in FEATURE_REDUCTIONS and len(each.sides) == 2]


def _doubt(graph: Graph) -> Node | None:
    recompute = graph.recompute
    if recompute is not None:
        for fold in _pair_folds(graph.fast_path):
            recompute = node("or", recompute, _huge(graph, fold))
    return recompute


def exact(graph: Graph) -> Node:
    """The graph that is differentiated."""
    recompute = _doubt(graph)
    return graph.fast_path if recompute is None else where(recompute, graph.definition, graph.fast_path)


def _by_pair(root: Node, side: str, targets: Sequence[Node]) -> tuple[Node, ...]:
    """A column's part in what is computed from row b alone counts for that side, and the rest for a."""
    twins = {
        each: node("feature_param", label=("b", each.label)) for each in targets if each.op == "feature_param"
    }

    def parted(current: Node, *args: Node) -> Node:
        if current.sides == {"b"}:
            args = tuple(argument if argument.sides else substitute(argument, twins) for argument in args)
        return node(current.op, *args, label=current.label)

    leaves = [twins.get(each, each) if side == "b" else each for each in targets]
    found = gradients([(translate([root], {}, parted)[0], ONE)], leaves)
    originals = {twin: each for each, twin in twins.items()}
    return lowered((substitute(each, originals) for each in found), is_masked)


def _total_plan(graph: Graph, position: int, doubting: bool) -> Graph:
    """Its values are one total of `graph`. If it is `doubting`, they are NaN where that cannot be trusted."""
    assert graph.tiling is not None
    fold = _pair_folds(graph.fast_path)[position]
    plain = replace(
        graph, definition=fold, fast_path=fold, recompute=None, monotone=False, surrogate_bound=None
    )
    if not doubting or graph.recompute is None:
        return replace(plain, tiling=split(fold, None))
    # Equal rows, of which every square matrix has a diagonal, look like underflow and are not.
    equal = node("eq", node("max", node("abs", sub(ROW_A, ROW_B))), ZERO)
    tiling = replace(graph.tiling, value=accumulator(position))
    return replace(plain, definition=where(equal, fold, NAN), recompute=graph.recompute, tiling=tiling)


def _for_pairs(graph: Graph, tiled: TiledVJP, inputs: Sequence[Node], known: dict[Node, Node]) -> TiledVJP:
    """`tiled` as it is computed from `inputs`, with NaN for a row that has a pair in recompute."""
    coefficients, sums = (
        lowered((substitute(each, known) for each in part), is_masked)
        for part in (tiled.coefficients, tiled.sums)
    )
    if graph.recompute is None or len(inputs) == 1:
        return replace(tiled, coefficients=coefficients, sums=sums)
    alarm = where(_huge(graph, inputs[1]), NAN, ZERO)
    epilogue = tuple(add(each, summed(len(sums))) for each in tiled.epilogue)
    return replace(tiled, coefficients=coefficients, sums=(*sums, alarm), epilogue=epilogue)


@lru_cache(maxsize=1024)
def derivative_of(graph: Graph, targets: tuple[Node, ...]) -> Derivative:
    """The gradient by `targets`, which are among `ROW_A`, `ROW_B` and the graph's columns."""
    vjps, recompute, tiling = [], _doubt(graph), graph.tiling
    for side, row in ROWS.items():
        mine = [each for each in targets if each is row or each.op == "feature_param"]
        both = zip(
            mine, _by_pair(graph.fast_path, side, mine), _by_pair(graph.definition, side, mine), strict=True
        )
        if moving := [each for each in both if each[1] is not ZERO or each[2] is not ZERO]:
            moved, fast_path, fallback = zip(*moving, strict=True)
            vjps.append(VJP(side, moved, fast_path, recompute, fallback, None))
    if tiling is None:
        return Derivative(graph, tuple(vjps))
    tiles = [tiled_vjp(tiling, vjp.side, vjp.targets) for vjp in vjps]
    roots = [root for tiled in tiles for root in (*tiled.coefficients, *tiled.sums)]
    accumulators, known = (
        [accumulator(place) for place in range(len(tiling.accumulators))],
        {tiling.value: VALUE},
    )
    if any(each in accumulators for each in walk(roots, known)):
        known = {}
    used = set(walk(substitute(root, known) for root in roots))
    inputs = (COTANGENT, *(each for each in (VALUE, *accumulators) if each in used))
    graphs = [_total_plan(graph, each.label, each is inputs[1]) for each in inputs if each in accumulators]
    sides = []
    for name in "ab":
        whole: Side = getattr(tiling, name)
        kept = [place for place in range(len(whole.scalars)) if row_scalar(name, place) in used]
        known |= {row_scalar(name, old): row_scalar(name, new) for new, old in enumerate(kept)}
        sides.append(Side(whole.vectors, tuple(whole.scalars[place] for place in kept)))
    vjps = [
        replace(vjp, tiled=_for_pairs(graph, tiled, inputs, known))
        for vjp, tiled in zip(vjps, tiles, strict=True)
    ]
    return Derivative(graph, tuple(vjps), inputs, tuple(graphs), *sides)
