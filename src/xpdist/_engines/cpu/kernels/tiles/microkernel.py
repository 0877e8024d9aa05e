"""The innermost loop: a few rows against one panel, with every running total in a register."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xpdist._engines.cpu.kernels.printer import BLOCK, Fold
from xpdist._llvm.values import F64, Integer, LaneType, Pointer, Value, Variable

Step = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], Sequence[Value]]
"""``(totals, planes of a row, planes of a vector of the panel) -> totals``, for one feature."""


class TileShape(NamedTuple):
    """A tile is `height` rows by `vectors` vectors of a panel."""

    height: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Terms(ABC):
    """What a tile adds up."""

    kind: LaneType
    """Of planes and of totals."""
    folds: Sequence[Fold]
    planes: tuple[int, int]
    """How many a row and a panel have."""

    def starts(self, panel: Pointer, vector: int, lanes: int) -> list[Value]:
        """The totals before the first feature."""
        return [panel.builder.constant(fold.start, self.kind, lanes) for fold in self.folds]

    def finished(self, running: list[Value]) -> list[Value]:
        """The totals, from what `starts` gave and the steps have carried along."""
        return running

    @abstractmethod
    def step_at(self, feature: Value) -> Step: ...


def registers_after(
    terms: Terms,
    shape: TileShape,
    rows: Sequence[Pointer],
    panel: Pointer,
    length: Value,
    features: Sequence[Integer],
    vectors: int | None = None,
) -> list[list[Sequence[Value]]]:
    """The totals [row][vector][fold] over ``range(*features)``, of planes that are `length` long.

    They are for all of the panel's vectors, or for this many.
    """
    builder, lanes, used = panel.builder, shape.lanes, range(vectors or shape.vectors)
    starts = [terms.starts(panel, vector, lanes) for vector in used]
    tile = [[list(map(Variable, totals)) for totals in starts] for _ in rows]
    panel_planes = [panel + length * (plane * shape.width) for plane in range(terms.planes[1])]
    row_planes = [[row + length * plane for plane in range(terms.planes[0])] for row in rows]
    with builder.loop(*features) as feature:
        step, lines = terms.step_at(feature), [plane + feature * shape.width for plane in panel_planes]
        loaded = [[line.load(vector * lanes, lanes) for line in lines] for vector in used]
        for planes, row_totals in zip(row_planes, tile, strict=True):
            a = [plane[feature].splat(lanes) for plane in planes]
            for b, totals in zip(loaded, row_totals, strict=True):
                for total, new in zip(totals, step([total.value for total in totals], a, b), strict=True):
                    total.value = new
    return [
        [terms.finished([total.value for total in totals]) for totals in row_totals] for row_totals in tile
    ]


def add_block(fold: Fold, totals: Pointer, size: int, lanes: int, is_first: Value, is_last: Value) -> None:
    """Adds a block's totals to those so far in float64, which after the last block replace them."""
    builder = totals.builder
    overall = builder.stack(F64, size)
    with builder.loop(0, size, lanes) as place:
        before = is_first.select(fold.start, overall.load(place, lanes))
        overall[place] = after = fold.merge(before, totals.load(place, lanes).to(F64))
        with builder.when(is_last):
            totals[place] = after.to(totals.kind)


class Tile:
    """Emits the loops over all features, and leaves the totals in memory for a rolled loop to finish.

    With the `partials` of a program, the totals are bit for bit those of its `RowEvaluator`. With a `span` of
    vectors, which at the edge of a matrix may be a small part of the panel, the others are left undefined.
    """

    def __init__(
        self,
        terms: Terms,
        shape: TileShape,
        rows: Sequence[Pointer],
        panel: Pointer,
        length: Value,
        partials: int = 1,
        span: tuple[Value, Value] | None = None,
    ) -> None:
        builder = panel.builder
        self._folds, self._shape, self._strands = terms.folds, shape, partials
        self._terms, self._rows, self._panel, self._length, self._span = terms, rows, panel, length, span
        self._strand_size = shape.height * shape.width
        self._totals = [builder.stack(terms.kind, partials * self._strand_size) for _ in terms.folds]
        if not terms.kind.real:
            self._add_up(0, (0, length))
            return
        with builder.loop(0, length, BLOCK * partials) as first:
            stop = length.at_most(first + BLOCK * partials)
            with builder.loop(0, partials) as strand:
                self._add_up(strand, (first + strand, stop, partials))
            with builder.when(length > BLOCK * partials):
                size, ends = partials * self._strand_size, (first.equals(0), stop.equals(length))
                for fold, totals in zip(self._folds, self._totals, strict=True):
                    add_block(fold, totals, size, shape.lanes, *ends)

    def _add_up(self, strand: Integer, features: Sequence[Integer]) -> None:
        builder, count = self._panel.builder, self._shape.vectors
        if self._span is None:
            self._spill(strand, features, 0, count)
            return
        first, last = self._span
        while count:
            taken = (last - first) & count
            with builder.when(taken.differs(0)):
                self._spill(strand, features, first, count)
            first, count = first + taken, count // 2

    def _spill(self, strand: Integer, features: Sequence[Integer], first: Integer, count: int) -> None:
        shape, skipped = self._shape, first * self._shape.lanes
        targets = [totals + (strand * self._strand_size + skipped) for totals in self._totals]
        tile = registers_after(
            self._terms, shape, self._rows, self._panel + skipped, self._length, features, count
        )
        for row, row_totals in enumerate(tile):
            for vector, totals in enumerate(row_totals):
                for target, total in zip(targets, totals, strict=True):
                    target.store(row * shape.width + vector * shape.lanes, total)

    def totals(self, row: Value, vector: Integer) -> list[Value]:
        shape = self._shape
        offsets = [strand * self._strand_size for strand in range(self._strands)]
        starts = [totals + (row * shape.width + vector * shape.lanes) for totals in self._totals]
        return [
            fold.among([start.load(offset, shape.lanes) for offset in offsets])
            for fold, start in zip(self._folds, starts, strict=True)
        ]
