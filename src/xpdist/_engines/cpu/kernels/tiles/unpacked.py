"""A tile that reads long rows in place, for searches with too few queries to repay packing panels.

Each pair has a register of its own, whose lanes are its partial accumulators.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.tiles.microkernel import FormulaStep, TileShape, TileSums
from xpdist._ir.nodes import Node
from xpdist._ir.tiling import row_vector
from xpdist._llvm.native import CACHE_LINE
from xpdist._llvm.values import I8, Integer, Pointer, Value

# Prefetches are issued after every so many vectors, as the processor queues only a few at a time.
PREFETCH_INTERVAL = 4


class Prefetcher:
    """Prefetches `count` elements from `start` in equal shares, while some unpacked tiles are computed."""

    def __init__(self, start: Pointer, count: Value) -> None:
        self._start, self._size = start.cast(I8), count * start.kind.size

    def spread_over(self, registers: TileShape, *extent: Value) -> None:
        """Sizes the shares for the tiles that cover `extent`, which counts rows, columns and features."""
        steps = registers.height, registers.vectors, PREFETCH_INTERVAL * registers.lanes
        rows, columns, turns = ((size + (step - 1)) // step for size, step in zip(extent, steps, strict=True))
        self._share = (self._size // (rows * columns * turns) + CACHE_LINE) & -CACHE_LINE
        self._done = rows.builder.variable(0)

    def fetch_share(self) -> None:
        done = self._done.value
        self._done.value = stop = self._size.at_most(done + self._share)
        with done.builder.loop(done, stop, CACHE_LINE) as place:
            (self._start + place).prefetch()


class UnpackedTile(TileSums):
    """Gives the sums of a `PackedTile` that is one vector wide, for ``registers.vectors`` rows at a time.

    `corpus` is the address of the first row's vectors, the step between rows, and the number of rows.
    """

    def __init__(
        self,
        printer: Printer,
        registers: TileShape,
        d: Value,
        queries: Sequence[Pointer],
        corpus: tuple[Pointer, Value, Value],
        prefetcher: Prefetcher,
    ) -> None:
        builder, lanes, (rows, step, count) = printer.builder, registers.lanes, corpus
        self._printer, self._d, self._queries, self._prefetcher = printer, d, queries, prefetcher
        self._step = FormulaStep(printer, None)
        super().__init__(builder, self._step, registers.height * lanes * lanes, lanes)
        with self._each_chunk(d, lanes) as features, builder.loop(0, count, registers.vectors) as column:
            places = [(column + turn).at_most(count - 1) for turn in range(registers.vectors)]
            self._add_up([rows + place * step for place in places], column, *features)

    def _add_up(self, rows: Sequence[Pointer], column: Value, start: Value, stop: Value) -> None:
        printer, builder, lanes = self._printer, self._printer.builder, self._lanes
        tiling, stride = printer.program.tiling, PREFETCH_INTERVAL * lanes
        pairs = itertools.product(range(len(self._queries)), range(len(rows)))
        running = {pair: printer.accumulators(tiling.accumulators, lanes) for pair in pairs}

        def loaded(side: str, row: Pointer, at: Value, mask: Value | None) -> dict[Node, Value]:
            count = len(getattr(tiling, side).vectors)
            return {row_vector(side, i): row.load(self._d * i + at, lanes, mask) for i in range(count)}

        with builder.loop(start, stop, stride) as first:
            self._prefetcher.fetch_share()
            for at, mask in builder.vectors(first, stop.at_most(first + stride), lanes):
                sources = printer.feature_parameters(tiling.accumulators)
                known = {leaf: source.load(at, lanes, mask) for leaf, source in sources.items()}
                theirs = [loaded("b", row, at, mask) for row in rows]
                for (query, turn), own in running.items():
                    if not turn:
                        known |= loaded("a", self._queries[query], at, mask)
                    printer.accumulate(tiling.accumulators, own, known | theirs[turn], mask, self._step.one)
        for (query, turn), own in running.items():
            for partials, buffer in zip(own, self._buffers, strict=True):
                buffer[(column + (query * lanes + turn)) * lanes] = partials.value

    def sums(self, row: Value, vector: Integer) -> list[Value]:
        lanes = self._lanes
        return [
            combiner.merge_runs([buffer.load((row * lanes + lane) * lanes, lanes) for lane in range(lanes)])
            for combiner, buffer in zip(self._combiners, self._buffers, strict=True)
        ]
