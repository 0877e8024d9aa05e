"""The arguments of every matrix kernel, and the kernels that go pair by pair."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.matrix.call import MatrixCall, MatrixLayout, Part, _Operand
from xpdist._engines.cpu.kernels.pair_groups import group_score_kernel
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import score_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import Fields
from xpdist._llvm.values import I64, Pointer, Value


def _score(program: Program, grouped: bool) -> Kernel:
    """A few pairs are not worth the time that groups take to compile."""
    return group_score_kernel(program) if grouped else score_kernel(program)


@cached
def stacked_kernel(program: Program) -> Kernel:
    """For whole batches that have only a few pairs each, and rows that need no reading."""
    builder = Builder(program.machine, "stacked")
    part, score = Part(builder, program), group_score_kernel(program)
    with (
        part.each_stack() as (count, x, y, out),
        builder.loop(0, part.n) as row,
        builder.loop((row + part.diagonal).at_least(0), part.m) as column,
    ):
        pairs = x[0] + row * part.d, x[1], None, y[0] + column * part.d, y[1], None
        target = out + (part.row_start(row) + column)
        builder.call(score, part.parameters, part.d, count, *pairs, target, part.size)
        with builder.when(part.layout.equals(MatrixLayout.MIRRORED)), builder.loop(0, count) as batch:
            out[batch * part.size + column * part.m + row] = target[batch * part.size]
    return builder.finish()


@cached
def pairwise_kernel(program: Program, grouped: bool) -> Kernel:
    """For parts too small or too thin to be worth packing, and formulas with no tiling."""
    builder = Builder(program.machine, "pairwise")
    part, score = Part(builder, program), _score(program, grouped)
    d, height = part.d, part.bottom - part.top
    with part.each_batch() as (batch, x, out), part.each_block(batch) as (left, count, y):
        tall = part.layout.equals(MatrixLayout.FULL) & (height > count)
        with builder.when(tall), builder.loop(0, count) as column:
            pairs, target = (x, d, None, y + column * d, 0, None), out + (part.top * part.m + left + column)
            builder.call(score, part.parameters, d, height, *pairs, target, part.m)
        with builder.when(~tall), builder.loop(part.top, part.bottom) as row:
            first, right = left.at_least(row + part.diagonal), left + count
            along = x + (row - part.top) * d, 0, None, y + (first - left) * d, d, None
            builder.call(
                score, part.parameters, d, right - first, *along, out + (part.row_start(row) + first), 1
            )
            with (
                builder.when(part.layout.equals(MatrixLayout.MIRRORED)),
                builder.loop(first, right) as column,
            ):
                out[column * part.m + row] = out[row * part.m + column]
    return builder.finish()


@cached
def listed_kernel(program: Program, grouped: bool) -> Kernel:
    """Takes a range of pairs, how many to read at a time, and the operands' scratch. Counts repairs."""
    builder = Builder(program.machine, "listed")
    call, (start, stop, step) = Fields(MatrixCall, builder.pointer()), builder.integers(3)
    operands, d = {name: _Operand(call, name, program.stored) for name in "xy"}, call["d"]
    repairs, shift = builder.variable(0), program.stored.size.bit_length() - 1
    with builder.loop(start, stop, step) as first:
        count = (stop - first).at_most(step)

        def listed(name: str) -> tuple[Pointer, Value, Pointer]:
            rows, numbers = operands[name], call.pointer(f"{name}_numbers", I64)
            skipped = numbers.exists().select(first, 0)
            row_step = rows.field("reader").differs(0).select(d, rows.field("row_step") >> shift)
            return rows.rows(0, first - skipped, count), row_step, numbers + skipped

        out, score = call.pointer("out", program.real) + first, _score(program, grouped)
        repairs.value += builder.call(score, call.end(), d, count, *listed("x"), *listed("y"), out, 1)
    return builder.finish(repairs.value, optimised=False)
