"""Splitting a plan's gradient into what backward kernels compute for the rows of each operand.

A row's gradient is a sum over the rows of the other operand. Tiles compute it with no care for NaN or
overflow. If anything goes wrong the result is not finite, and the row is then redone pair by pair.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from xpdist._graph.derivatives import ONE, ZERO, add, gradients, is_masked, lowered, mul, sub, where
from xpdist._graph.nodes import FOLDS, ROW_A, ROW_B, Node, constant, node, substitute, translate, walk
from xpdist._graph.plan import Plan
from xpdist._graph.tiling import Geometry, Side, Tiling, plane, split, stat, total

SEED, VALUE = node("total", label="seed"), node("total", label="value")
"""For each pair, the gradient by its value, and that value as the forward pass gave it."""
ROWS = {"a": ROW_A, "b": ROW_B}
OTHER = {"a": "b", "b": "a"}
NAN = constant(math.nan)
PLAIN = Side((ROW_A,), ())


def column(name: str) -> Node:
    return node("column", label=name)


def coefficient(position: int) -> Node:
    return node("total", label=("coefficient", position))


def pushed(position: int) -> Node:
    return node("plane", label=("a", "pushed", position))


def summed(position: int) -> Node:
    return node("stat", label=("a", "summed", position))


@dataclass(frozen=True)
class TiledPull:
    """The gradient of a row in the form that tile kernels run."""

    coefficients: tuple[Node, ...]
    """For each pair, in terms of the derivative's `inputs` and stats."""
    sums: tuple[Node, ...]
    """Likewise. Added up over the other operand, they are `summed`."""
    pushes: tuple[Node, ...]
    """For each pair and feature, in terms of `coefficient` and planes. Added up, they are `pushed`."""
    finish: tuple[Node, ...]
    """The gradient by each target, in terms of `summed`, `pushed` and the row, which here is `ROW_A`."""
    geometry: Geometry | None
    """Set if the one push is the one coefficient times the other plane, or times the gap from it."""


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
    """The gradient of a plan's values. It has no pull for a side on which that is 0."""

    plan: Plan
    pulls: tuple[Pull, ...]
    inputs: tuple[Node, ...] = (SEED,)
    """What tiles read for each pair: `SEED`, and then `VALUE` or some totals."""
    totals: tuple[Plan, ...] = ()
    """Plans whose values are those totals."""
    a: Side = PLAIN
    b: Side = PLAIN

    def width(self, records: int) -> int:
        """At most how many arrays of its own size a row needs, if it has that many partial sums."""
        pushes = max((len(pull.tiled.pushes) for pull in self.pulls if pull.tiled), default=0)
        targets = max((len(pull.targets) for pull in self.pulls), default=0)
        return 1 + max(len(self.a.planes), len(self.b.planes)) + records * pushes + 3 * targets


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


def _huge(plan: Plan, value: Node) -> Node:
    """Where a slope of about the reciprocal, times a small seed, may underflow. True of NaN."""
    return node("not", node("lt", node("abs", value), constant(float(np.finfo(plan.dtype).max) ** 0.5)))


def _pair_folds(root: Node) -> list[Node]:
    return [each for each in walk([root]) if each.op in FOLDS and len(each.sides) == 2]


def _doubt(plan: Plan) -> Node | None:
    doubt = plan.doubt
    if doubt is not None:
        for fold in _pair_folds(plan.quick):
            doubt = node("or", doubt, _huge(plan, fold))
    return doubt


def exact(plan: Plan) -> Node:
    """The graph that is differentiated."""
    doubt = _doubt(plan)
    return plan.quick if doubt is None else where(doubt, plan.definition, plan.quick)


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


def _without_coefficients(pushes: Sequence[Node]) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The largest parts of `pushes` that are the same for all features of a pair, and what is left."""
    found: dict[Node, Node] = {}
    wide = [each for each in walk(pushes) if each.wide]
    for part in (*pushes, *(argument for each in wide for argument in each.args)):
        if not part.wide and part.sides:
            found.setdefault(_unsigned(part), coefficient(len(found)))
    signed = {
        each: node("neg", found[_unsigned(each)])
        for each in walk(pushes)
        if not each.wide and each not in found and _unsigned(each) in found
    }
    return tuple(found), lowered((substitute(push, found | signed) for push in pushes), is_masked)


def _unsigned(value: Node) -> Node:
    return value.args[0] if value.op == "neg" else value


def _tiled(tiling: Tiling, side: str, targets: Sequence[Node]) -> TiledPull:
    own: Side = getattr(tiling, side)
    columns = [each for each in targets if each.op == "column"]
    in_row = [ROW_A if each.op == "row" else each for each in targets]

    def moving(parts: Sequence[Node]) -> list[int]:
        changes = (gradients([(part, pushed(0))], in_row) for part in parts)
        return [place for place, found in enumerate(changes) if set(found) != {ZERO}]

    planes, stats = moving(own.planes), moving(own.stats)
    totals = [total(place) for place in range(len(tiling.totals))]
    slopes = gradients([(tiling.value, SEED)], [*totals, *(stat(side, place) for place in stats)])
    # Each slope stands as a leaf while the terms are differentiated, so that no rule takes it apart.
    stand_ins = [node("total", label=("slope", place)) for place in range(len(totals))]
    folds, weight = tiling.totals, ONE
    if tiling.geometry == "gap":
        gap = sub(plane(side), plane(OTHER[side]))
        folds, weight = (node("sum", mul(gap, gap)),), column(tiling.weight) if tiling.weight else ONE
    live = [place for place in range(len(totals)) if slopes[place] is not ZERO]
    by_plane = gradients([(folds[t], stand_ins[t]) for t in live], [plane(side, place) for place in planes])
    by_column = gradients([(tiling.totals[t], stand_ins[t]) for t in live], columns if side == "a" else [])
    pushes = [each for each in dict.fromkeys((*by_plane, *by_column)) if each is not ZERO]
    sums = [each for each in dict.fromkeys(slopes[len(totals) :]) if each is not ZERO]

    seeds = [
        (
            own.planes[place],
            pushed(pushes.index(push)) if weight is ONE else mul(pushed(pushes.index(push)), weight),
        )
        for place, push in zip(planes, by_plane, strict=True)
        if push is not ZERO
    ]
    seeds += [
        (c, pushed(pushes.index(push)))
        for c, push in zip(columns, by_column, strict=False)
        if push is not ZERO
    ]
    seeds += [
        (own.stats[place], summed(sums.index(slope)))
        for place, slope in zip(stats, slopes[len(totals) :], strict=True)
        if slope is not ZERO
    ]
    coefficients, terms = _without_coefficients(pushes)
    known = dict(zip(stand_ins, slopes, strict=False))
    return TiledPull(
        tuple(substitute(each, known) for each in coefficients),
        tuple(sums),
        terms,
        lowered(gradients(seeds, in_row)),
        tiling.geometry if tuple(pushes) == by_plane and len(pushes) == len(coefficients) == 1 else None,
    )


def _total_plan(plan: Plan, position: int, doubting: bool) -> Plan:
    """Its values are one total of `plan`. If it is `doubting`, they are NaN where that cannot be trusted."""
    assert plan.tiling is not None
    fold = _pair_folds(plan.quick)[position]
    plain = replace(plan, definition=fold, quick=fold, doubt=None, monotone=False, reach=None)
    if not doubting or plan.doubt is None:
        return replace(plain, tiling=split(fold, None))
    # Equal rows, of which every square matrix has a diagonal, look like underflow and are not.
    equal = node("eq", node("max", node("abs", sub(ROW_A, ROW_B))), ZERO)
    tiling = replace(plan.tiling, value=total(position))
    return replace(plain, definition=where(equal, fold, NAN), doubt=plan.doubt, tiling=tiling)


def _for_pairs(plan: Plan, tiled: TiledPull, inputs: Sequence[Node], known: dict[Node, Node]) -> TiledPull:
    """`tiled` as it is computed from `inputs`, with NaN for a row that has a pair in doubt."""
    coefficients, sums = (
        lowered((substitute(each, known) for each in part), is_masked)
        for part in (tiled.coefficients, tiled.sums)
    )
    if plan.doubt is None or len(inputs) == 1:
        return replace(tiled, coefficients=coefficients, sums=sums)
    alarm = where(_huge(plan, inputs[1]), NAN, ZERO)
    finish = tuple(add(each, summed(len(sums))) for each in tiled.finish)
    return replace(tiled, coefficients=coefficients, sums=(*sums, alarm), finish=finish)


@lru_cache(maxsize=1024)
def derivative_of(plan: Plan, targets: tuple[Node, ...]) -> Derivative:
    """The gradient by `targets`, which are among `ROW_A`, `ROW_B` and the plan's columns."""
    pulls, doubt, tiling = [], _doubt(plan), plan.tiling
    for side, row in ROWS.items():
        mine = [each for each in targets if each is row or each.op == "column"]
        both = zip(mine, _by_pair(plan.quick, side, mine), _by_pair(plan.definition, side, mine), strict=True)
        if moving := [each for each in both if each[1] is not ZERO or each[2] is not ZERO]:
            moved, quick, careful = zip(*moving, strict=True)
            pulls.append(Pull(side, moved, quick, doubt, careful, None))
    # Sharing a maximum among its ties takes a second pass over the pair.
    if tiling is None or any(fold.op == "max" for fold in tiling.totals):
        return Derivative(plan, tuple(pulls))
    tiles = [_tiled(tiling, pull.side, pull.targets) for pull in pulls]
    roots = [root for tiled in tiles for root in (*tiled.coefficients, *tiled.sums)]
    totals, known = [total(place) for place in range(len(tiling.totals))], {tiling.value: VALUE}
    if any(each in totals for each in walk(roots, known)):
        known = {}
    used = set(walk(substitute(root, known) for root in roots))
    inputs = (SEED, *(each for each in (VALUE, *totals) if each in used))
    plans = [_total_plan(plan, each.label, each is inputs[1]) for each in inputs if each in totals]
    sides = []
    for name in "ab":
        whole: Side = getattr(tiling, name)
        kept = [place for place in range(len(whole.stats)) if stat(name, place) in used]
        known |= {stat(name, old): stat(name, new) for new, old in enumerate(kept)}
        sides.append(Side(whole.planes, tuple(whole.stats[place] for place in kept)))
    pulls = [
        replace(pull, tiled=_for_pairs(plan, tiled, inputs, known))
        for pull, tiled in zip(pulls, tiles, strict=True)
    ]
    return Derivative(plan, tuple(pulls), inputs, tuple(plans), *sides)
