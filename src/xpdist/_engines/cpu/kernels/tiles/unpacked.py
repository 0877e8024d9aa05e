"""Tiles of long rows that are read as they lie. Each pair has a register, whose lanes are its partials."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from xpdist._engines.cpu.kernels.pair_groups import merged
from xpdist._engines.cpu.kernels.printer import BLOCK, Fold, Printer
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape, add_block
from xpdist._ir.nodes import Node
from xpdist._ir.tiling import plane
from xpdist._llvm.builder import each_vector
from xpdist._llvm.native import CACHE_LINE
from xpdist._llvm.values import I8, Integer, Pointer, Value, Variable

# Memory is asked for after every so many vectors. The processor takes only a few requests at a time.
FETCHING = 4


class Fetcher:
    """Asks for `count` elements from `start`, in equal shares while some tiles are computed."""

    def __init__(self, start: Pointer, count: Value) -> None:
        self._start, self._size = start.cast(I8), count * start.kind.size

    def spread(self, registers: TileShape, *extent: Value) -> None:
        """Over the tiles of this many rows, columns and features."""
        steps = registers.height, registers.vectors, FETCHING * registers.lanes
        rows, columns, turns = ((size + (step - 1)) // step for size, step in zip(extent, steps, strict=True))
        self._share = (self._size // (rows * columns * turns) + CACHE_LINE) & -CACHE_LINE
        self._done = rows.builder.variable(0)

    def fetch_share(self) -> None:
        done = self._done.value
        self._done.value = stop = self._size.at_most(done + self._share)
        with done.builder.loop(done, stop, CACHE_LINE) as place:
            (self._start + place).prefetch()


class Columns(NamedTuple):
    """The planes of at most a vector's worth of rows."""

    first: Pointer
    step: Value
    rows: Value


class StraightTile:
    """As `Tile` with a strand for each lane. It takes ``registers.vectors`` columns at a time."""

    def __init__(
        self,
        printer: Printer,
        registers: TileShape,
        d: Value,
        rows: Sequence[Pointer],
        columns: Columns,
        fetcher: Fetcher,
    ) -> None:
        builder, program, (height, abreast, lanes) = printer.builder, printer.program, registers
        self._printer, self._d, self._lanes, self._rows = printer, d, lanes, rows
        self._folds, size = [Fold.of(fold) for fold in program.tiling.totals], height * lanes * lanes
        self._fetcher = fetcher
        self._one = builder.opaque(1, program.real) if program.machine.has_fma else None
        self._strands = [builder.stack(program.real, size) for _ in self._folds]
        with builder.loop(0, d, BLOCK * lanes) as first:
            last = d.at_most(first + BLOCK * lanes)
            with builder.loop(0, columns.rows, abreast) as column:
                places = [(column + turn).at_most(columns.rows - 1) for turn in range(abreast)]
                self._add_up([columns.first + place * columns.step for place in places], column, first, last)
            with builder.when(d > BLOCK * lanes):
                for fold, partials in zip(self._folds, self._strands, strict=True):
                    add_block(fold, partials, size, lanes, first.equals(0), last.equals(d))

    def _add_up(self, others: Sequence[Pointer], column: Value, start: Value, stop: Value) -> None:
        printer, builder, lanes = self._printer, self._printer.builder, self._lanes
        tiling, real = printer.program.tiling, printer.program.real
        pairs = list(itertools.product(range(len(self._rows)), range(len(others))))
        running = [
            [Variable(builder.constant(fold.start, real, lanes)) for fold in self._folds] for _ in pairs
        ]

        def add(place: Value, mask: Value | None) -> None:
            def planes(side: str, row: Pointer, count: int) -> dict[Node, Value]:
                return {plane(side, p): row.load(self._d * p + place, lanes, mask) for p in range(count)}

            known = {leaf: at.load(place, lanes, mask) for leaf, at in printer.columns(tiling.totals).items()}
            theirs = [planes("b", other, len(tiling.b.planes)) for other in others]
            for (row, turn), totals in zip(pairs, running, strict=True):
                if not turn:
                    known |= planes("a", self._rows[row], len(tiling.a.planes))
                before = [total.value for total in totals]
                after = printer.advance(tiling.totals, before, known | theirs[turn], self._one)
                for total, old, new in zip(totals, before, after, strict=True):
                    total.value = new if mask is None else mask.select(new, old)

        with builder.loop(start, stop, FETCHING * lanes) as first:
            self._fetcher.fetch_share()
            each_vector(first, stop.at_most(first + FETCHING * lanes), lanes, add)
        for (row, turn), totals in zip(pairs, running, strict=True):
            for total, partials in zip(totals, self._strands, strict=True):
                partials[(column + (row * lanes + turn)) * lanes] = total.value

    def totals(self, row: Value, vector: Integer) -> list[Value]:
        lanes = self._lanes
        return [
            merged(fold, [partials.load((row * lanes + column) * lanes, lanes) for column in range(lanes)])
            for fold, partials in zip(self._folds, self._strands, strict=True)
        ]
