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
from xpdist._ir.nodes import FOLDS, ROW_A, ROW_B, Node, constant, node, substitute, translate, walk
from xpdist._ir.pushing import NAN, SEED, VALUE, TiledPull, summed, tiled_pull
from xpdist._ir.tiling import Side, split, stat, total

ROWS = {"a": ROW_A, "b": ROW_B}
PLAIN = Side((ROW_A,), ())


@dataclass(frozen=True, eq=False)
class Pull:
    """What each row of one side adds to the gradients by its `targets`: itself, and columns."""

    side: str
    targets: tuple[Node, ...]
    quick: tuple[Node, ...]
    """The derivative of one pair's value by each target."""
    doubt: Node | None
    careful: tuple[Node, ...]
    """What replaces `quick` where there is doubt."""
    tiled: TiledPull | None


@dataclass(frozen=True, eq=False)
class Derivative:
    """The gradient of a graph's values. It has no pull for a side on which that is 0."""

    graph: Graph
    pulls: tuple[Pull, ...]
    inputs: tuple[Node, ...] = (SEED,)
    """What tiles read for each pair: `SEED`, and then `VALUE` or some totals."""
    totals: tuple[Graph, ...] = ()
    """Plans whose values are those totals."""
    a: Side = PLAIN
    b: Side = PLAIN

    def width(self, records: int) -> int:
        """At most how many arrays of its own size a row needs, if it has that many partial sums."""
        pushes = max((len(pull.tiled.pushes) for pull in self.pulls if pull.tiled), default=0)
        targets = max((len(pull.targets) for pull in self.pulls), default=0)
        return 1 + max(len(self.a.planes), len(self.b.planes)) + records * pushes + 3 * targets


def _huge(graph: Graph, value: Node) -> Node:
    """Where a slope of about the reciprocal, times a small seed, may underflow. True of NaN."""
    return node("not", node("lt", node("abs", value), constant(float(np.finfo(graph.dtype).max) ** 0.5)))


def _pair_folds(root: Node) -> list[Node]:
    return [each for each in walk([root]) if each.op in FOLDS and len(each.sides) == 2]


def _doubt(graph: Graph) -> Node | None:
    doubt = graph.doubt
    if doubt is not None:
        for fold in _pair_folds(graph.quick):
            doubt = node("or", doubt, _huge(graph, fold))
    return doubt


def exact(graph: Graph) -> Node:
    """The graph that is differentiated."""
    doubt = _doubt(graph)
    return graph.quick if doubt is None else where(doubt, graph.definition, graph.quick)


def _by_pair(root: Node, side: str, targets: Sequence[Node]) -> tuple[Node, ...]:
    """A column's part in what is computed from row b alone counts for that side, and the rest for a."""
    twins = {each: node("column", label=("b", each.label)) for each in targets if each.op == "column"}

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
    fold = _pair_folds(graph.quick)[position]
    plain = replace(graph, definition=fold, quick=fold, doubt=None, monotone=False, reach=None)
    if not doubting or graph.doubt is None:
        return replace(plain, tiling=split(fold, None))
    # Equal rows, of which every square matrix has a diagonal, look like underflow and are not.
    equal = node("eq", node("max", node("abs", sub(ROW_A, ROW_B))), ZERO)
    tiling = replace(graph.tiling, value=total(position))
    return replace(plain, definition=where(equal, fold, NAN), doubt=graph.doubt, tiling=tiling)


def _for_pairs(graph: Graph, tiled: TiledPull, inputs: Sequence[Node], known: dict[Node, Node]) -> TiledPull:
    """`tiled` as it is computed from `inputs`, with NaN for a row that has a pair in doubt."""
    coefficients, sums = (
        lowered((substitute(each, known) for each in part), is_masked)
        for part in (tiled.coefficients, tiled.sums)
    )
    if graph.doubt is None or len(inputs) == 1:
        return replace(tiled, coefficients=coefficients, sums=sums)
    alarm = where(_huge(graph, inputs[1]), NAN, ZERO)
    finish = tuple(add(each, summed(len(sums))) for each in tiled.finish)
    return replace(tiled, coefficients=coefficients, sums=(*sums, alarm), finish=finish)


@lru_cache(maxsize=1024)
def derivative_of(graph: Graph, targets: tuple[Node, ...]) -> Derivative:
    """The gradient by `targets`, which are among `ROW_A`, `ROW_B` and the graph's columns."""
    pulls, doubt, tiling = [], _doubt(graph), graph.tiling
    for side, row in ROWS.items():
        mine = [each for each in targets if each is row or each.op == "column"]
        both = zip(
            mine, _by_pair(graph.quick, side, mine), _by_pair(graph.definition, side, mine), strict=True
        )
        if moving := [each for each in both if each[1] is not ZERO or each[2] is not ZERO]:
            moved, quick, careful = zip(*moving, strict=True)
            pulls.append(Pull(side, moved, quick, doubt, careful, None))
    if tiling is None:
        return Derivative(graph, tuple(pulls))
    tiles = [tiled_pull(tiling, pull.side, pull.targets) for pull in pulls]
    roots = [root for tiled in tiles for root in (*tiled.coefficients, *tiled.sums)]
    totals, known = [total(place) for place in range(len(tiling.totals))], {tiling.value: VALUE}
    if any(each in totals for each in walk(roots, known)):
        known = {}
    used = set(walk(substitute(root, known) for root in roots))
    inputs = (SEED, *(each for each in (VALUE, *totals) if each in used))
    graphs = [_total_plan(graph, each.label, each is inputs[1]) for each in inputs if each in totals]
    sides = []
    for name in "ab":
        whole: Side = getattr(tiling, name)
        kept = [place for place in range(len(whole.stats)) if stat(name, place) in used]
        known |= {stat(name, old): stat(name, new) for new, old in enumerate(kept)}
        sides.append(Side(whole.planes, tuple(whole.stats[place] for place in kept)))
    pulls = [
        replace(pull, tiled=_for_pairs(graph, tiled, inputs, known))
        for pull, tiled in zip(pulls, tiles, strict=True)
    ]
    return Derivative(graph, tuple(pulls), inputs, tuple(graphs), *sides)
