"""Picks the rows that are scored first, which gives an empty list a tight threshold at once.

In a short block, most of the rows that are scored would otherwise only serve to fill the list.
"""

from __future__ import annotations

import math

from xpdist._engines.cpu.kernels.search.candidates import among_least
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._llvm.builder import Builder
from xpdist._llvm.values import F32, I32, I64, Value

# Seeds are picked among at most so many rows, and outnumber the places in a list by so many.
MOST_SEEDING_ROWS, SPARE_SEEDS = 1024, 2


class Seeds:
    """For each query of a tile and each of its lanes, the column that has the least estimate there."""

    def __init__(self, builder: Builder, shape: TileShape) -> None:
        self._builder, self._shape, size = builder, shape, shape.height * shape.width
        self._estimates, self._columns = builder.stack(F32, size), builder.stack(I32, size)
        self._chosen = builder.stack(I64, shape.height)
        for row in range(shape.height):
            self._chosen[row] = 0

    def start(self) -> None:
        with self._builder.loop(0, self._shape.height * self._shape.width, self._shape.lanes) as place:
            self._estimates[place] = self._builder.constant(math.inf, F32, self._shape.lanes)

    def offer(self, row: int, lane: int, estimates: Value, columns: Value) -> None:
        place = row * self._shape.width + lane
        least, best = (array.load(place, columns.lanes) for array in (self._estimates, self._columns))
        self._estimates[place] = (estimates < least).select(estimates, least)
        self._columns[place] = (estimates < least).select(columns, best)

    def columns(self, row: Value) -> Value:
        return self._columns.load(row * self._shape.width, self._shape.width)

    def choose(self, row: Value, k: Value) -> Value:
        """Returns a word with the lanes of a query's best columns, which are its seeds from then on."""
        estimates = self._estimates + row * self._shape.width
        vector = estimates.load(0, self._shape.width)
        self._chosen[row] = among_least(vector, estimates, (vector < math.inf).bitmask(), k + SPARE_SEEDS)
        return self._chosen[row]

    def in_tile(self, row: Value, column: Value) -> Value:
        """Returns a word with the lanes of the tile from this column that are the query's seeds."""
        word = self._builder.variable(0)
        with self._builder.when(self._chosen[row].differs(0)):
            here = (self.columns(row) & -self._shape.width).equals(column.to(I32))
            word.value = here.bitmask() & self._chosen[row]
        return word.value
