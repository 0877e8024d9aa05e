"""Splitting the gradient of a graph into vector-Jacobian products (VJPs) for the rows of each operand.

A row's gradient is a sum over the rows of the other operand. Tiles compute it without guarding against NaN or
overflow. If either occurs, the result is not finite, and the row is then recomputed pair by pair.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce

import numpy as np

from xpdist._ir.derivatives import ONE, ZERO, add, gradients, is_masked, lowered, sub, where
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, ROW_B, Node, constant, node, pair_reductions, substitute, translate, walk
from xpdist._ir.tiled_vjp import COTANGENT, NAN, VALUE, TiledVJP, summed, tiled_vjp
from xpdist._ir.tiling import Side, accumulator, row_scalar, split

ROWS = {"a": ROW_A, "b": ROW_B}
PLAIN = Side((ROW_A,), ())


@dataclass(frozen=True, eq=False)
class VJP:
    """What a row of one side adds to the gradients by its `targets`: the row and per-feature parameters."""

    side: str
    targets: tuple[Node, ...]
    fast_path: tuple[Node, ...]
    """The derivative of one pair's value by each target."""
    recompute: Node | None
    fallback: tuple[Node, ...]
    """It replaces `fast_path` where `recompute` is true."""
    tiled: TiledVJP | None


@dataclass(frozen=True, eq=False)
class Derivative:
    """The gradient of a graph's values. It has no VJP for a side on which that is 0."""

    graph: Graph
    vjps: tuple[VJP, ...]
    inputs: tuple[Node, ...] = (COTANGENT,)
    """What tiles read for each pair: `COTANGENT`, and then `VALUE` or some accumulators."""
    accumulators: tuple[Graph, ...] = ()
    """The graphs whose matrices hold those accumulators."""
    a: Side = PLAIN
    b: Side = PLAIN

    def width(self, records: int) -> int:
        """At most how many arrays of its own size a row needs, if it has that many partial sums."""
        accumulations = max((len(vjp.tiled.accumulations) for vjp in self.vjps if vjp.tiled), default=0)
        targets = max((len(vjp.targets) for vjp in self.vjps), default=0)
        return 1 + max(len(self.a.vectors), len(self.b.vectors)) + records * accumulations + 3 * targets


def _huge(graph: Graph, value: Node) -> Node:
    """Whether `value` is NaN, or so large that its reciprocal times a small cotangent may underflow."""
    return node("not", node("lt", node("abs", value), constant(float(np.finfo(graph.dtype).max) ** 0.5)))


def _recompute_flag(graph: Graph) -> Node | None:
    huge = (_huge(graph, reduction) for reduction in pair_reductions(graph.fast_path))
    return graph.recompute and reduce(partial(node, "or"), huge, graph.recompute)


def exact(graph: Graph) -> Node:
    """The single expression of a pair's value that is differentiated."""
    recompute = _recompute_flag(graph)
    return graph.fast_path if recompute is None else where(recompute, graph.definition, graph.fast_path)


def _by_pair(root: Node, side: str, targets: Sequence[Node]) -> tuple[Node, ...]:
    """One pair's gradients. A parameter's share in row b's prologue counts for side b, and the rest for a."""
    twins = {each: node(each.op, label=("b", each.label)) for each in targets if each.op == "feature_param"}

    def parted(current: Node, *args: Node) -> Node:
        if current.sides == {"b"}:
            args = tuple(argument if argument.sides else substitute(argument, twins) for argument in args)
        return node(current.op, *args, label=current.label)

    leaves = [twins.get(each, each) if side == "b" else each for each in targets]
    found = gradients([(translate([root], {}, parted)[0], ONE)], leaves)
    originals = {twin: each for each, twin in twins.items()}
    return lowered((substitute(each, originals) for each in found), is_masked)


def _accumulator_graph(graph: Graph, position: int, flagging: bool) -> Graph:
    """The graph of one accumulator. If it is `flagging`, its values are NaN where they cannot be trusted."""
    assert graph.tiling is not None
    root = pair_reductions(graph.fast_path)[position]
    plain = replace(graph, fast_path=root, monotone=False, surrogate_bound=None)
    if not flagging or graph.recompute is None:
        return replace(plain, definition=root, recompute=None, tiling=split(root, None))
    # Equal rows, of which every square matrix has a diagonal, look like underflow and are not.
    equal = node("eq", node("max", node("abs", sub(ROW_A, ROW_B))), ZERO)
    tiling = replace(graph.tiling, value=accumulator(position))
    return replace(plain, definition=where(equal, root, NAN), tiling=tiling)


def _from_inputs(graph: Graph, tiled: TiledVJP, inputs: Sequence[Node], known: dict[Node, Node]) -> TiledVJP:
    """`tiled` as it is computed from `inputs`. It gives NaN for a row with a pair that must be recomputed."""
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
    """The gradient by `targets`, which are among `ROW_A`, `ROW_B` and the graph's per-feature parameters."""
    vjps, recompute, tiling = [], _recompute_flag(graph), graph.tiling
    for side, row in ROWS.items():
        own = [each for each in targets if each is row or each.op == "feature_param"]
        slopes = [_by_pair(root, side, own) for root in (graph.fast_path, graph.definition)]
        if moving := [each for each in zip(own, *slopes, strict=True) if each[1:] != (ZERO, ZERO)]:
            moved, fast_path, fallback = zip(*moving, strict=True)
            vjps.append(VJP(side, moved, fast_path, recompute, fallback, None))
    if tiling is None:
        return Derivative(graph, tuple(vjps))
    tiles = {vjp: tiled_vjp(tiling, vjp.side, vjp.targets) for vjp in vjps}
    roots = [root for tiled in tiles.values() for root in (*tiled.coefficients, *tiled.sums)]
    leaves, known = [*map(accumulator, range(len(tiling.accumulators)))], {tiling.value: VALUE}
    # The forward pass's values are read only if that saves computing every accumulator again.
    if any(each in leaves for each in walk(roots, known)):
        known = {}
    used = set(walk(substitute(root, known) for root in roots))
    inputs = (COTANGENT, *(each for each in (VALUE, *leaves) if each in used))
    graphs = [_accumulator_graph(graph, each.label, each is inputs[1]) for each in inputs if each in leaves]
    sides = []
    for name, prologue in (("a", tiling.a), ("b", tiling.b)):
        kept = [place for place in range(len(prologue.scalars)) if row_scalar(name, place) in used]
        known |= {row_scalar(name, old): row_scalar(name, new) for new, old in enumerate(kept)}
        sides.append(Side(prologue.vectors, tuple(prologue.scalars[place] for place in kept)))
    vjps = [replace(vjp, tiled=_from_inputs(graph, tiled, inputs, known)) for vjp, tiled in tiles.items()]
    return Derivative(graph, tuple(vjps), inputs, tuple(graphs), *sides)
