"""Evaluates elementwise graphs for each pair of a tile, in one pass. It makes an aggregate's cotangents."""

from __future__ import annotations

from xpdist._engines.backward import Elementwise
from xpdist._engines.cpu.kernels.printer import SUM, Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._ir.nodes import Node
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F64, I64, Variable

# A lane sums at most this many terms, and those sums are added in float64.
SUM_CHUNK = 64


@cached
def elementwise_kernel(program: Program, roots: Elementwise, leaves: tuple[tuple[Node, bool], ...]) -> Kernel:
    """Takes the call, and a range of the rows of all batches. A leaf's flag says if it varies along a row.

    The call is a list of integers followed by the formula's parameters. It holds n and m; for each leaf its
    address and its steps between batches and between rows; and the address of each result.
    """
    builder, real, lanes = Builder(program.machine, "elementwise"), program.real, program.lanes
    call, rows = builder.pointer(I64), builder.integers(2)
    count = 2 + 3 * len(leaves) + len(roots.stored) + len(roots.summed)
    printer, fields = Printer(program, call + count), iter([call[place] for place in range(count)])
    n, m, zero = next(fields), next(fields), builder.constant(0, real, lanes)
    inputs = [(builder.at(next(fields), real), next(fields), next(fields)) for _ in leaves]
    stored = [builder.at(next(fields), real) for _ in roots.stored]
    sums = [builder.at(next(fields), real) for _ in roots.summed]
    with builder.loop(*rows) as row:
        lines = [first + (row // n * batch_step + row % n * step) for first, batch_step, step in inputs]
        known = {leaf: line[0] for (leaf, _), line in zip(leaves, lines, strict=True)}
        totals = [builder.variable(0, F64) for _ in sums]
        with builder.loop(0, m, SUM_CHUNK * lanes) as start:
            running = [Variable(zero) for _ in sums]
            for place, mask in builder.vectors(0, (m - start).at_most(SUM_CHUNK * lanes), lanes):
                loaded = {
                    leaf: line.load(start + place, lanes, mask)
                    for (leaf, varies), line in zip(leaves, lines, strict=True)
                    if varies
                }
                found = [v.splat(lanes) for v in printer((*roots.stored, *roots.summed), known | loaded)]
                for out, value in zip(stored, found, strict=False):
                    out.store(row * m + start + place, value, mask)
                for each, value in zip(running, found[len(stored) :], strict=True):
                    each.value += value if mask is None else mask.select(value, zero)
            for total, each in zip(totals, running, strict=True):
                total.value += SUM.merge_lanes(each.value).to(F64)
        for out, total in zip(sums, totals, strict=True):
            out[row] = total.value.to(real)
    return builder.finish()
