"""The exact values of many pairs of short rows, with a pair in each lane."""

from __future__ import annotations

from collections.abc import Sequence

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import Kernel, cached
from xpdist._engines.cpu.jit.values import I64, Kind, Value, Variable
from xpdist._engines.cpu.kernels.panels import transposed
from xpdist._engines.cpu.kernels.printer import Fold, Printer
from xpdist._engines.cpu.kernels.program import SHORT_ROW, Program
from xpdist._engines.cpu.kernels.rows import RowProgram, score_kernel
from xpdist._graph.nodes import ROW_A, ROW_B, Node


class _Abreast(RowProgram):
    """Its rows are (features, lanes). Each lane adds its terms in the order of a single strand."""

    def _totals(self, folds: Sequence[Node], lanes: int, others: Sequence[RowProgram] = ()) -> list[Value]:
        builder, lanes = self.builder, self.program.lanes
        running = [
            Variable(builder.constant(Fold.of(fold).start, self.program.real, lanes)) for fold in folds
        ]
        with builder.loop(0, self.d) as feature:
            known = self.known | {leaf: rows.load(feature * lanes, lanes) for leaf, rows in self.rows.items()}
            known |= {leaf: column[feature] for leaf, column in self.printer.columns(folds).items()}
            after = self.printer.advance(folds, [total.value for total in running], known)
            for total, new in zip(running, after, strict=True):
                total.value = new
        return [total.value for total in running]


@cached
def _turning_kernel(machine: Machine, real: Kind) -> Kernel:
    """Transposes a vector's worth of rows, 128 bits of each at a time, as short ones have little more."""
    builder, group, lanes = Builder(machine, "turning"), 16 // real.size, machine.vector_bytes // real.size
    rows, (step, d), target = builder.pointer(real), builder.integers(2), builder.pointer(real)
    with builder.loop(0, d, group) as first:
        mask, row, parts = builder.first_lanes(d - first, group), rows + first, []
        for _ in range(lanes):
            parts.append(row.load(0, group, mask))
            row += step
        while len(parts) > group:
            pairs = [(p, p + group) for p in range(len(parts)) if not p & group]
            parts = [parts[low].shuffle(parts[high], range(2 * parts[0].lanes)) for low, high in pairs]
        for place, vector in enumerate(transposed(parts)):
            target.store((first + place) * lanes, vector)
    return builder.finish()


@cached
def abreast_kernel(program: Program) -> Kernel:
    """As `score_kernel`, to which it leaves long rows, lists of row numbers and pairs in doubt."""
    score, plan, lanes = score_kernel(program), program.plan, program.lanes
    # Narrower vectors have no masked loads.
    if program.strands > 1 or plan.packed or program.machine.vector_bytes < 32:
        return score
    builder = Builder(program.machine, "abreast")
    parameters, d, count = builder.pointer(), builder.integer(), builder.integer()
    operands = [(builder.pointer(program.real), builder.integer(), builder.pointer(I64)) for _ in "xy"]
    out, out_step = builder.pointer(program.real), builder.integer()
    printer, values = Printer(program, parameters), builder.stack(program.real, lanes)
    turned = {leaf: builder.stack(program.real, SHORT_ROW * lanes) for leaf in (ROW_A, ROW_B)}

    def singly(first: Value, some: Value) -> None:
        x, y = ((rows + first * step, step, numbers) for rows, step, numbers in operands)
        builder.call(score, parameters, d, some, *x, *y, out + first * out_step, out_step)

    whole = (operands[0][2].exists() | operands[1][2].exists()).select(0, count.at_least(0) & -lanes)
    with builder.loop(0, whole, lanes) as first:
        for (rows, step, _), target in zip(operands, turned.values(), strict=True):
            with builder.when(step.differs(0) | first.equals(0)):
                builder.call(
                    _turning_kernel(program.machine, program.real), rows + first * step, step, d, target
                )
        roots = [plan.quick] if plan.doubt is None else [plan.quick, plan.doubt]
        value, *doubt = (each.spread(lanes) for each in _Abreast(printer, turned, d).values(roots))
        with builder.when(out_step.equals(1)):
            out[first] = value
        with builder.when(out_step.differs(1)):
            values[0] = value
            with builder.loop(0, lanes) as lane:
                out[(first + lane) * out_step] = values[lane]
        if doubt:
            with builder.each_bit(doubt[0].word()) as lane:
                singly(first + lane, builder.constant(1))
    singly(whole, count - whole)
    return builder.finish()
