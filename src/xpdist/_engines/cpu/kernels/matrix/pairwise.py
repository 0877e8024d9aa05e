"""Fills a matrix or a list of pairs without tiles, by calling a scoring kernel on runs of pairs."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.matrix.call import MatrixCall, MatrixOperand, MatrixTask
from xpdist._engines.cpu.kernels.pair_groups import group_score_kernel
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import score_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import I64, Pointer, Value


def _score(program: Program, grouped: bool) -> Kernel:
    """The grouped kernel is faster, but a few pairs do not repay its longer compilation."""
    return group_score_kernel(program) if grouped else score_kernel(program)


@cached
def stacked_kernel(program: Program) -> Kernel:
    """Fills many tiny matrices, with one batch in each vector lane. The rows must need no conversion."""
    builder = Builder(program.machine, "stacked")
    task, score = MatrixTask(builder, program), group_score_kernel(program)
    with (
        task.each_stack() as (count, ((x, x_step), (y, y_step)), out),
        builder.loop(0, task.n) as row,
        builder.loop((row + task.diagonal).at_least(0), task.m) as column,
    ):
        pairs = x + row * task.d, x_step, None, y + column * task.d, y_step, None
        target = out + (task.row_start(row) + column)
        builder.call(score, task.parameters, task.d, count, *pairs, target, task.size)
        with builder.when(task.is_mirrored), builder.loop(0, count) as batch:
            out[batch * task.size + column * task.m + row] = target[batch * task.size]
    return builder.finish()


@cached
def pairwise_kernel(program: Program, grouped: bool) -> Kernel:
    """Fills a matrix line by line, if it is too small or thin to pack or its formula has no tiling."""
    builder = Builder(program.machine, "pairwise")
    task, score = MatrixTask(builder, program), _score(program, grouped)
    d, height = task.d, task.bottom - task.top
    with task.each_batch() as (batch, x, out), task.each_block(batch) as (left, count, y):
        tall = task.is_full & (height > count)
        with builder.when(tall), builder.loop(0, count) as column:
            down, target = (x, d, None, y + column * d, 0, None), out + (task.top * task.m + left + column)
            builder.call(score, task.parameters, d, height, *down, target, task.m)
        with builder.when(~tall), builder.loop(task.top, task.bottom) as row:
            first, right = left.at_least(row + task.diagonal), left + count
            along = x + (row - task.top) * d, 0, None, y + (first - left) * d, d, None
            target = out + (task.row_start(row) + first)
            builder.call(score, task.parameters, d, right - first, *along, target, 1)
            with builder.when(task.is_mirrored), builder.loop(first, right) as column:
                out[column * task.m + row] = out[row * task.m + column]
    return builder.finish()


@cached
def listed_kernel(program: Program, grouped: bool) -> Kernel:
    """Scores a range of listed pairs, converting `step` at a time, and counts those that fell back."""
    builder = Builder(program.machine, "listed")
    call, (start, stop, step) = RecordView(MatrixCall, builder.pointer()), builder.integers(3)
    kinds = {"x": program.for_queries.stored, "y": program.stored}
    operands = {name: MatrixOperand(call, name, kind) for name, kind in kinds.items()}
    fallbacks, d = builder.variable(0), call["d"]
    with builder.loop(start, stop, step) as first:
        count = (stop - first).at_most(step)

        def listed(name: str) -> tuple[Pointer, Value, Pointer]:
            rows, numbers = operands[name], call.pointer(f"{name}_numbers", I64)
            skipped = numbers.exists().select(first, 0)
            shift = kinds[name].size.bit_length() - 1
            row_step = rows.field("reader").differs(0).select(d, rows.field("row_step") >> shift)
            return rows.rows(0, first - skipped, count), row_step, numbers + skipped

        out, score = call.pointer("out", program.real) + first, _score(program, grouped)
        fallbacks.value += builder.call(score, call.end(), d, count, *listed("x"), *listed("y"), out, 1)
    return builder.finish(fallbacks.value, optimised=False)
