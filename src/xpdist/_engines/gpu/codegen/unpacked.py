"""The generated functions that fill the slots of the kernel that reads rows as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import lru_cache

from xpdist._engines.gpu.codegen.forward import Slots, accumulate, combine
from xpdist._engines.gpu.codegen.printer import Function, tolerant
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, ROW_B, Node, constant, passes, walk

ROWS = {ROW_A: "a", ROW_B: "b"}


@lru_cache(maxsize=512)
def unpacked_functions(graph: Graph, vector: int, unroll: int, blocked: bool) -> Slots:
    """Functions of a row and a column of pointers, whose features are read `vector` at a time.

    If sums are `blocked`, they are kept apart for each `block` features.
    """

    def printed(roots: Sequence[Node], unroll: int, rough: frozenset[Node] = frozenset()) -> Function:
        function = Function(graph, "a, b, d, block, parameters", rough)
        function.column = f"tl.full((1, 1), tl.load({{}} + at + step), {function.dtype})"
        function.line("pairs = tl.broadcast(a, b)[0]")
        for group in passes(roots):
            _fold(function, group, vector, unroll, blocked)
        spread = (f"tl.broadcast_to({name}, pairs.shape)" for name in function.values(roots))
        function.line(f"return {', '.join(spread)}")
        return function

    doubts, totals = (
        graph.recompute is not None,
        [n for n in walk([graph.fast_path]) if n.op in FEATURE_REDUCTIONS],
    )
    terms = frozenset(each for each in tolerant(totals) if len(each.sides) == 2)
    return Slots(
        graph,
        quick=printed([graph.fast_path, graph.recompute or constant(False)], unroll, terms),
        hazard=printed([graph.overflow_guard or constant(True)], 1) if doubts else None,
        exact=printed([graph.definition], 1) if doubts else None,
        has_doubt=doubts,
        vector=vector,
    )


def _fold(function: Function, group: Sequence[Node], vector: int, unroll: int, blocked: bool) -> None:
    """Prints one pass. Both sides add in the same order, so that equal rows get equal statistics."""
    terms = [fold.args[0] for fold in group]
    function.values([each for each in walk(terms, function.known) if not each.wide])
    totals = sums = [_start(function, fold) for fold in group]
    with function.block("for first in range(0, d, block):") if blocked else contextlib.nullcontext():
        if blocked:
            sums = [_start(function, fold) for fold in group]
        ends = "first, tl.minimum(first + block, d)" if blocked else "0, d"
        with function.block(f"for at in tl.range({ends}, {vector}, loop_unroll_factor={unroll}):"):
            read = [row for row in walk(terms, function.known) if row in ROWS]
            runs = {row: function.let(f"peek_features({ROWS[row]} + at, {vector})") for row in read}
            with function.block(f"for step in tl.static_range({vector}):"):
                function.known |= {row: function.let(f"{run}[step]") for row, run in runs.items()}
                for name, fold in zip(sums, group, strict=True):
                    function.line(f"{name} = {accumulate(function, fold, name, fold.args[0])}")
        if blocked:
            for total, name, fold in zip(totals, sums, group, strict=True):
                function.line(f"{total} = {combine(fold, total, name)}")
    function.known |= dict(zip(group, totals, strict=True))


def _start(function: Function, fold: Node) -> str:
    shape = "pairs.shape" if len(fold.sides) == 2 else f"{min(fold.sides)}.shape" if fold.sides else "(1, 1)"
    first = 'float("-inf")' if fold.op == "max" else "0"
    return function.let(f"tl.full({shape}, {first}, {function.dtype})")
