"""Computes a row's gradient one pair at a time: for listed pairs, and as the fallback of `tiled`."""

from __future__ import annotations

from collections.abc import Sequence

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator, listed
from xpdist._ir.nodes import FEATURE_REDUCTIONS, Node, walk
from xpdist._ir.tiled_vjp import OTHER
from xpdist._ir.vjp import ROWS, VJP
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import Record, RecordView, record
from xpdist._llvm.values import F64, I64, Pointer, Value


@record
class ListedGradientCall(Record):
    """The first argument of `listed_gradient_kernel`. The formula's parameters follow it in memory."""

    d: int
    rows: int
    others: int
    starts: int
    order: int
    partners: int
    """These three are the arrays of a `Listing`. Null arrays pair row i with row i."""
    cotangents: int
    cotangent_step: int
    out: int
    out_step: int


def _add_pair(
    pair: RowEvaluator, known: dict[Node, Value], roots: Sequence[Node], weight: Value, sums: Pointer
) -> None:
    # What a branch computes is not defined after it, so each starts from what was known before.
    pair.known, lanes = dict(known), pair.program.partials
    pair.prepare(roots)
    for feature, mask in pair.builder.vectors(0, pair.d, lanes):
        for position, slope in enumerate(pair.printer(roots, pair.leaves(roots, feature, lanes, mask))):
            at = pair.d * position + feature
            sums.store(at, sums.load(at, lanes, mask) + (slope * weight).to(F64), mask)


@cached
def row_gradient_kernel(program: Program, vjp: VJP) -> Kernel:
    """Writes the gradients of `row`, `out_step` apart, from its pairs ``order[first:last]``.

    Pair p has the row ``partners[p]`` of `others`, and the cotangent ``cotangents[p * cotangent_step]``.
    A null list stands for the numbers themselves. `sums` is scratch for the result in float64.
    """
    builder, real, lanes = Builder(program.machine, "row_gradient"), program.real, program.partials
    parameters, d = builder.pointer(), builder.integer()
    row, others, order, partners = builder.pointers(real, real, I64, I64)
    first, last = builder.integers(2)
    cotangents, cotangent_step = builder.pointer(real), builder.integer()
    (sums, out), out_step = builder.pointers(F64, real), builder.integer()
    printer = Printer(program, parameters)
    for at, mask in builder.vectors(0, d * len(vjp.targets), lanes):
        sums.store(at, builder.constant(0, F64, lanes), mask)
    with builder.when(first < last):
        alone = RowEvaluator(printer, {ROWS[vjp.side]: row}, d)
        reductions = (each for each in walk(vjp.fast_path) if each.op in FEATURE_REDUCTIONS)
        alone.prepare([each for each in reductions if each.sides <= {vjp.side}])
        with builder.loop(first, last) as turn:
            number = listed(order, turn)
            weight = cotangents[number * cotangent_step]
            with builder.when(weight.differs(0)):
                rows = {ROWS[vjp.side]: row, ROWS[OTHER[vjp.side]]: others + listed(partners, number) * d}
                pair = RowEvaluator(printer, rows, d)
                pair.known = dict(alone.known)
                if vjp.recompute is None:
                    _add_pair(pair, pair.known, vjp.fast_path, weight, sums)
                else:
                    (flag,), known = pair.values([vjp.recompute]), pair.known
                    with builder.when(flag, rarely=True):
                        _add_pair(pair, known, vjp.fallback, weight, sums)
                    with builder.when(~flag):
                        _add_pair(pair, known, vjp.fast_path, weight, sums)
    for at, mask in builder.vectors(0, d, lanes):
        for position in range(len(vjp.targets)):
            out.store(out_step * position + at, sums.load(d * position + at, lanes, mask).to(real), mask)
    return builder.finish()


@cached
def listed_gradient_kernel(program: Program, vjp: VJP) -> Kernel:
    """Runs `row_gradient_kernel` on a range of rows. It takes the call, the range, and scratch for sums."""
    builder, real = Builder(program.machine, "listed_gradient"), program.real
    call = RecordView(ListedGradientCall, builder.pointer())
    span, sums = builder.integers(2), builder.pointer(F64)
    d, cotangent_step, out_step, parameters = call["d"], call["cotangent_step"], call["out_step"], call.end()
    rows, others, out = (call.pointer(name, real) for name in ("rows", "others", "out"))
    cotangents = call.pointer("cotangents", real)
    starts, order, partners = (call.pointer(name, I64) for name in ("starts", "order", "partners"))
    with builder.loop(*span) as row:
        pairs = order, partners, listed(starts, row), listed(starts, row + 1), cotangents, cotangent_step
        kernel = row_gradient_kernel(program, vjp)
        builder.call(kernel, parameters, d, rows + row * d, others, *pairs, sums, out + row * d, out_step)
    return builder.finish()
