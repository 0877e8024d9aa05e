"""Recomputing the pairs of a matrix whose values are in doubt."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator, score_kernel
from xpdist._engines.cpu.kernels.tiles.loops import Band, Block
from xpdist._ir.nodes import ROW_A, ROW_B, substitute
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import I64, Pointer, Value

_UNKNOWN = -1


@cached
def _hazard_kernel(program: Program) -> Kernel:
    """Writes 1 or 0 for each of `count` rows, and returns whether there was a 1."""
    assert program.graph.hazard is not None
    builder, alone = Builder(program.machine, "hazard"), substitute(program.graph.hazard, {ROW_B: ROW_A})
    printer, (d, count) = Printer(program, builder.pointer()), builder.integers(2)
    rows, flags, found = builder.pointer(program.stored), builder.pointer(program.real), builder.variable(0)
    with builder.loop(0, count) as number:
        (hazard,) = RowEvaluator(printer, {ROW_A: rows + number * d}, d).values([alone])
        flags[number] = hazard.to(program.real)
        found.value |= hazard.to(I64)
    return builder.finish(found.value)


class Repairs:
    """Equal rows are in doubt too, and only the rows' hazards tell them from pairs that need repair.

    Finding hazards costs more than a thin matrix's pairs do, so it waits for a band's or block's first doubt.
    `flags` has room for the rows of both, with the block's rounded up to whole vectors.
    """

    def __init__(self, program: Program, parameters: Pointer, d: Value, band: Band, flags: Pointer) -> None:
        self._program, self._parameters, self._d, self._band, self._flags = (
            program,
            parameters,
            d,
            band,
            flags,
        )
        self._in_band = d.builder.variable(_UNKNOWN)

    def start(self, block: Block) -> None:
        self._block, self._in_block = block, self._d.builder.variable(_UNKNOWN)

    def are_possible(self) -> Value:
        return (self._in_band.value | self._in_block.value).differs(0)

    def make(self, doubts: Value, row: Value, column: Value, values: Pointer) -> None:
        """For the vector at `values`, which starts at `column` of the block."""
        builder, d, lanes = doubts.builder, self._d, doubts.lanes
        with builder.when(doubts.any(), rarely=True), builder.when(self.are_possible()):
            word = doubts.bitmask()
            if self._program.graph.hazard is not None:
                word &= self._hazards(row, column, lanes)
            with builder.each_bit(word) as lane:
                pair = self._band.rows + row * d, 0, None, self._block.rows + (column + lane) * d, 0, None
                exact = builder.stack(self._program.real, 1)
                builder.call(score_kernel(self._program), self._parameters, d, 1, *pair, exact, 0)
                values[lane] = exact[0].to(values.kind)

    def _hazards(self, row: Value, column: Value, lanes: int) -> Value:
        builder, columns = row.builder, self._flags + self._band.count
        for found, side, flags in (
            (self._in_band, self._band, self._flags),
            (self._in_block, self._block, columns),
        ):
            with builder.when(found.value.equals(_UNKNOWN)):
                arguments = self._parameters, self._d, side.count, side.rows, flags
                found.value = builder.call(_hazard_kernel(self._program), *arguments)
        return (columns.load(column, lanes).differs(0) | self._flags[row].differs(0)).bitmask()
