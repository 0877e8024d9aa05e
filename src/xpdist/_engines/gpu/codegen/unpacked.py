"""Printing the device functions of the unpacked kernel, which loop over the caller's rows themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import lru_cache

from xpdist._engines.gpu.codegen.forward import COMBINE, IDENTITY, accumulate
from xpdist._engines.gpu.codegen.printer import ROWS, DeviceFunctions, TritonPrinter, approximable
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import FEATURE_REDUCTIONS, Node, constant, passes, walk


@lru_cache(maxsize=512)
def unpacked_functions(graph: Graph, vector: int, unroll: int, chunked: bool) -> DeviceFunctions:
    """The functions read `vector` features at a time. If `chunked`, they sum each ``chunk`` of them apart."""

    def printed(roots: Sequence[Node], unroll: int, fast: frozenset[Node] = frozenset()) -> TritonPrinter:
        code = TritonPrinter(graph, "a, b, d, chunk, params", fast)
        code.load_feature_param = f"tl.full((1, 1), tl.load({{}} + at + step), {code.dtype})"
        code.line("pairs = tl.broadcast(a, b)[0]")
        for group in passes(roots):
            _print_pass(code, group, vector, unroll, chunked)
        return code.returning(", ".join(code.values(roots, "pairs.shape")))

    has_flags = graph.recompute is not None
    terms = approximable(each for each in walk([graph.fast_path]) if each.op in FEATURE_REDUCTIONS)
    fast_math = frozenset(each for each in terms if len(each.sides) == 2)
    return DeviceFunctions(
        graph,
        fast_path=printed([graph.fast_path, graph.recompute or constant(False)], unroll, fast_math),
        overflow_guard=printed([graph.overflow_guard or constant(True)], 1) if has_flags else None,
        definition=printed([graph.definition], 1) if has_flags else None,
        has_flags=has_flags,
        vector=vector,
    )


def _print_pass(code: TritonPrinter, group: Sequence[Node], vector: int, unroll: int, chunked: bool) -> None:
    """Both operands are summed in the same order, so that equal rows get equal per-row scalars."""
    terms = [each.args[0] for each in group]
    code.values([each for each in walk(terms, code.known) if not each.wide])
    acc = {each: _start(code, each) for each in group}
    with code.block("for first in range(0, d, chunk):") if chunked else contextlib.nullcontext():
        partial = {each: _start(code, each) for each in group} if chunked else acc
        ends = "first, tl.minimum(first + chunk, d)" if chunked else "0, d"
        with code.block(f"for at in tl.range({ends}, {vector}, loop_unroll_factor={unroll}):"):
            rows = [row for row in walk(terms, code.known) if row in ROWS]
            loaded = {row: code.let(f"ldg_vector({ROWS[row]} + at, {vector})") for row in rows}
            with code.block(f"for step in tl.static_range({vector}):"):
                code.known |= {row: code.let(f"{name}[step]") for row, name in loaded.items()}
                for each, name in partial.items():
                    code.line(f"{name} = {accumulate(code, each.op, name, each.args[0])}")
        if chunked:
            for each, name in acc.items():
                code.line(f"{name} = {COMBINE[each.op].format(name, partial[each])}")
    code.known |= acc


def _start(code: TritonPrinter, reduction: Node) -> str:
    sides = reduction.sides
    shape = "pairs.shape" if len(sides) == 2 else f"{min(sides)}.shape" if sides else "(1, 1)"
    return code.let(f"tl.full({shape}, {IDENTITY[reduction.op]}, {code.dtype})")
