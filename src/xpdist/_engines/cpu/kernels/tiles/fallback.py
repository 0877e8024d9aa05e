"""Recomputes the flagged pairs of a tile, for kernels that leave the overflow guards out of their prologue.

Equal rows are flagged too, as their distance looks like an underflow, and only the guards tell the two apart.
Evaluating the guards costs more than all pairs of a thin matrix, so that waits for the first flag.
"""

from __future__ import annotations

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator, score_one
from xpdist._engines.cpu.kernels.tiles.loops import CorpusBlock, QueryBand
from xpdist._ir.nodes import ROW_A, ROW_B, substitute
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, Pointer, Value

UNKNOWN = -1


@cached
def _guard_kernel(program: Program) -> Kernel:
    """Writes the overflow guard of `count` rows as 1 or 0, and returns whether any was 1."""
    assert program.graph.overflow_guard is not None
    builder = Builder(program.machine, "guard")
    of_one_row = substitute(program.graph.overflow_guard, {ROW_B: ROW_A})
    printer, (d, count) = Printer(program, builder.pointer()), builder.integers(2)
    (rows, guards), found = builder.pointers(program.stored, program.real), builder.variable(0)
    with builder.loop(0, count) as number:
        (guard,) = RowEvaluator(printer, {ROW_A: rows + number * d}, d).values([of_one_row])
        guards[number] = guard.to(program.real)
        found.value |= guard.to(I64)
    return builder.finish(found.value)


class LazyFallback:
    """`guards` is scratch for the band's rows and then a block's, rounded up to whole vectors."""

    def __init__(self, printer: Printer, d: Value, band: QueryBand, guards: Pointer) -> None:
        self._printer, self._d, self._band, self._guards = printer, d, band, guards
        self.in_band = d.builder.variable(UNKNOWN)
        """Whether any row of the band sets its guard, as 1 or 0, once `guards` holds theirs."""

    def start(self, block: CorpusBlock) -> None:
        self._block, self._in_block = block, self._d.builder.variable(UNKNOWN)

    def is_possible(self) -> Value:
        """Returns false once it is known that no row of the band or the block sets its guard."""
        return (self.in_band.value | self._in_block.value).differs(0)

    def recompute(self, flags: Value, row: Value, column: Value, values: Pointer) -> None:
        """Overwrites the flagged lanes of the vector at `values`, which starts at `column` of the block."""
        builder, d, program = flags.builder, self._d, self._printer.program
        with builder.when(flags.any(), rarely=True), builder.when(self.is_possible()):
            word = flags.bitmask()
            if program.graph.overflow_guard is not None:
                word &= self._guarded(row, column, flags.lanes)
            with builder.each_bit(word) as lane:
                a, b = self._band.rows + row * d, self._block.rows + (column + lane) * d
                score_one(self._printer, d, a, b, exact := builder.stack(program.real, 1))
                values[lane] = exact[0].to(values.kind)

    def _guarded(self, row: Value, column: Value, lanes: int) -> Value:
        builder, ours, theirs = row.builder, self._guards, self._guards + self._band.count
        program = self._printer.program
        for found, side, guards, reading in (
            (self.in_band, self._band, ours, program.for_queries),
            (self._in_block, self._block, theirs, program),
        ):
            with builder.when(found.value.equals(UNKNOWN)):
                arguments = self._printer.parameters, self._d, side.count, side.rows, guards
                found.value = builder.call(_guard_kernel(reading), *arguments)
        return (theirs.load(column, lanes).differs(0) | ours[row].differs(0)).bitmask()
