"""The gradient of a row, one pair at a time: for listed pairs, and for whatever tiles cannot do."""

from __future__ import annotations

from collections.abc import Sequence

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator, listed
from xpdist._ir.nodes import FOLDS, Node, walk
from xpdist._ir.pulling import ROWS, Pull
from xpdist._ir.pushing import OTHER
from xpdist._llvm.builder import Builder, each_vector
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F64, I64, Pointer, Value


def _add_pair(
    pair: RowEvaluator, known: dict[Node, Value], roots: Sequence[Node], seed: Value, sums: Pointer
) -> None:
    # What a branch computes is not defined after it, so each starts from what was known before.
    pair.known, lanes = dict(known), pair.program.partials
    pair.prepare(roots)

    def add(place: Value, mask: Value | None) -> None:
        for position, slope in enumerate(pair.printer(roots, pair.leaves(roots, place, lanes, mask))):
            at = pair.d * position + place
            sums.store(at, sums.load(at, lanes, mask) + (slope * seed).to(F64), mask)

    each_vector(0, pair.d, lanes, add)


@cached
def row_gradient_kernel(program: Program, pull: Pull) -> Kernel:
    """Writes the gradients of `row`, `out_step` apart, from its pairs ``order[first:last]``.

    Pair p has the row ``partners[p]`` of `others`, and the seed ``seeds[p * seed_step]``. A null list stands
    for the numbers themselves. `sums` has room for the result in float64.
    """
    builder, real, lanes = Builder(program.machine, "row_gradient"), program.real, program.partials
    parameters, d, row, others = (
        builder.pointer(),
        builder.integer(),
        builder.pointer(real),
        builder.pointer(real),
    )
    order, partners, (first, last) = builder.pointer(I64), builder.pointer(I64), builder.integers(2)
    seeds, seed_step, sums = builder.pointer(real), builder.integer(), builder.pointer(F64)
    out, out_step = builder.pointer(real), builder.integer()
    printer, zero = Printer(program, parameters), builder.constant(0, F64, lanes)
    each_vector(0, d * len(pull.targets), lanes, lambda place, mask: sums.store(place, zero, mask))
    with builder.when(first < last):
        alone = RowEvaluator(printer, {ROWS[pull.side]: row}, d)
        alone.prepare([each for each in walk(pull.quick) if each.op in FOLDS and each.sides <= {pull.side}])
        with builder.loop(first, last) as turn:
            number = listed(order, turn)
            seed = seeds[number * seed_step]
            with builder.when(seed.differs(0)):
                rows = {ROWS[pull.side]: row, ROWS[OTHER[pull.side]]: others + listed(partners, number) * d}
                pair = RowEvaluator(printer, rows, d)
                pair.known = dict(alone.known)
                if pull.doubt is None:
                    _add_pair(pair, pair.known, pull.quick, seed, sums)
                else:
                    (doubt,), known = pair.values([pull.doubt]), pair.known
                    with builder.when(doubt, rarely=True):
                        _add_pair(pair, known, pull.careful, seed, sums)
                    with builder.when(~doubt):
                        _add_pair(pair, known, pull.quick, seed, sums)

    def write(place: Value, mask: Value | None) -> None:
        for position in range(len(pull.targets)):
            out.store(
                out_step * position + place, sums.load(d * position + place, lanes, mask).to(real), mask
            )

    each_vector(0, d, lanes, write)
    return builder.finish()


@cached
def listed_gradient_kernel(program: Program, pull: Pull) -> Kernel:
    """The same for a range of rows, by a `Listing`. Null lists pair row i with row i.

    Takes the call, the range, and scratch for the sums. The call is integers, and then the parameters. They
    are d, the rows, the other rows, the three lists, the seeds and their step, and out and its step.
    """
    builder, real = Builder(program.machine, "listed_gradient"), program.real
    call, span, sums = builder.pointer(I64), builder.integers(2), builder.pointer(F64)
    d, seed_step, out_step, parameters = call[0], call[7], call[9], call + 10
    rows, others, seeds, out = (builder.at(call[field], real) for field in (1, 2, 6, 8))
    starts, order, partners = (builder.at(call[field], I64) for field in (3, 4, 5))
    with builder.loop(*span) as row:
        pairs = order, partners, listed(starts, row), listed(starts, row + 1), seeds, seed_step
        kernel = row_gradient_kernel(program, pull)
        builder.call(kernel, parameters, d, rows + row * d, others, *pairs, sums, out + row * d, out_step)
    return builder.finish()
