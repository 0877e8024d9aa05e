"""Tiles of long rows that are read as they lie. Each pair has a register, whose lanes are its strands."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from xpdist._engines.cpu.jit.native import CACHE_LINE
from xpdist._engines.cpu.jit.values import I8, Index, Pointer, Value, Variable
from xpdist._engines.cpu.kernels.groups import merged
from xpdist._engines.cpu.kernels.printer import BLOCK, Fold, Printer
from xpdist._engines.cpu.kernels.rows import each_vector
from xpdist._engines.cpu.kernels.tile import Shape, add_block
from xpdist._graph.nodes import Node
from xpdist._graph.tiling import plane

# The vectors of each row that meet all columns before the next ones do, and so stay in the nearest cache.
STRETCH = BLOCK // 4


class Fetcher:
    """Asks for `count` elements from `start`, a share at each stretch of some tiles.

    The processor takes only so many requests at once, and would wait for the rest.
    """

    def __init__(self, start: Pointer, count: Value) -> None:
        self._start, self._size = start.cast(I8), count * start.kind.size

    def spread(self, registers: Shape, *extent: Value) -> None:
        """Over the tiles of this many rows, columns and features."""
        steps = registers.height, registers.vectors, STRETCH * registers.lanes
        rows, columns, stretches = (
            (size + (step - 1)) // step for size, step in zip(extent, steps, strict=True)
        )
        self._share = (self._size // (rows * columns * stretches) + CACHE_LINE) & -CACHE_LINE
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
        registers: Shape,
        d: Value,
        rows: Sequence[Pointer],
        columns: Columns,
        fetcher: Fetcher,
    ) -> None:
        builder, program, (height, abreast, lanes) = printer.builder, printer.program, registers
        self._printer, self._d, self._lanes, self._rows = printer, d, lanes, rows
        self._folds, size = [Fold.of(fold) for fold in program.tiling.totals], height * lanes * lanes
        stretch = STRETCH * lanes
        self._one = builder.opaque(1, program.real) if program.machine.has_fma else None
        self._strands = [builder.stack(program.real, size) for _ in self._folds]
        with builder.loop(0, d, BLOCK * lanes) as first:
            last = d.at_most(first + BLOCK * lanes)
            with (
                builder.loop(first, last, stretch) as start,
                builder.loop(0, columns.rows, abreast) as column,
            ):
                fetcher.fetch_share()
                places = [(column + turn).at_most(columns.rows - 1) for turn in range(abreast)]
                others = [columns.first + place * columns.step for place in places]
                self._add_up(others, column, start, last.at_most(start + stretch), start > first)
            with builder.when(d > BLOCK * lanes):
                for fold, strands in zip(self._folds, self._strands, strict=True):
                    add_block(fold, strands, size, lanes, first.equals(0), last.equals(d))

    def _add_up(
        self, others: Sequence[Pointer], column: Value, start: Value, stop: Value, goes_on: Value
    ) -> None:
        printer, builder, lanes = self._printer, self._printer.builder, self._lanes
        tiling, real = printer.program.tiling, printer.program.real
        pairs = list(itertools.product(range(len(self._rows)), range(len(others))))
        running = [
            [Variable(builder.constant(fold.start, real, lanes)) for fold in self._folds] for _ in pairs
        ]
        homes = [
            (total, strands + (column + (row * lanes + turn)) * lanes)
            for (row, turn), totals in zip(pairs, running, strict=True)
            for total, strands in zip(totals, self._strands, strict=True)
        ]
        with builder.when(goes_on):
            for total, home in homes:
                total.value = home.load(0, lanes)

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

        each_vector(start, stop, lanes, add)
        for total, home in homes:
            home[0] = total.value

    def totals(self, row: Value, vector: Index) -> list[Value]:
        lanes = self._lanes
        return [
            merged(fold, [strands.load((row * lanes + column) * lanes, lanes) for column in range(lanes)])
            for fold, strands in zip(self._folds, self._strands, strict=True)
        ]
