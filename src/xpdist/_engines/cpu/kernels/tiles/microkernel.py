"""The innermost loop: a few queries against one panel, with every accumulator in a register.

For each feature it loads the panel's vectors, broadcasts each query's element, and applies an `InnerStep`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xpdist._engines.cpu.kernels.printer import SUM, SUM_CHUNK, Combiner, Printer
from xpdist._ir.tiling import row_vector
from xpdist._llvm.builder import Builder
from xpdist._llvm.values import F64, I8, I32, Integer, Pointer, Value, Variable

# A matrix adds up so many chunks in the working dtype. Widening each would take a tenth of its time.
CHUNKS_IN_PLACE = 8


class TileShape(NamedTuple):
    """A tile covers `height` queries by `vectors` SIMD vectors of corpus rows."""

    height: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class InnerStep(ABC):
    """What a tile adds to its accumulators for each feature. The defaults describe one integer sum."""

    kind = I32
    combiners: Sequence[Combiner] = (SUM,)
    operands = 1, 1
    """How many row vectors a query and a corpus row have."""

    def initial(self, builder: Builder, vector: int, lanes: int) -> list[Value]:
        return [builder.constant(combiner.identity, self.kind, lanes) for combiner in self.combiners]

    def start_feature(self, feature: Value) -> None:  # noqa: B027
        """Emits whatever all pairs of the tile share for this feature."""

    @abstractmethod
    def add(self, running: Sequence[Variable], a: Sequence[Value], b: Sequence[Value]) -> None: ...

    def results(self, running: Sequence[Variable]) -> list[Value]:
        return [each.value for each in running]


class FormulaStep(InnerStep):
    """Adds the terms of a formula on floats. `prefetch` is an address and the bytes it moves each feature."""

    def __init__(self, printer: Printer, prefetch: tuple[Pointer, Value] | None) -> None:
        self._printer, self._prefetch, tiling = printer, prefetch, printer.program.tiling
        self._reductions, self.one = tiling.accumulators, printer.opaque_one()
        self.kind, self.combiners = printer.program.real, list(map(Combiner.of, tiling.accumulators))
        self.operands = len(tiling.a.vectors), len(tiling.b.vectors)

    def start_feature(self, feature: Value) -> None:
        if self._prefetch is not None:
            (self._prefetch[0] + feature * self._prefetch[1]).prefetch()
        sources = self._printer.feature_parameters(self._reductions)
        self._parameters = {leaf: source[feature] for leaf, source in sources.items()}

    def add(self, running: Sequence[Variable], a: Sequence[Value], b: Sequence[Value]) -> None:
        known = {row_vector("a", i): value for i, value in enumerate(a)}
        known |= {row_vector("b", i): value for i, value in enumerate(b)}
        self._printer.accumulate(self._reductions, running, self._parameters | known, one=self.one)


class PopcountStep(InnerStep):
    """Counts the bits that two packed rows have in common."""

    def add(self, running: Sequence[Variable], a: Sequence[Value], b: Sequence[Value]) -> None:
        running[0].value += (a[0] & b[0]).apply("ctpop")


class ByteCountStep(InnerStep):
    """Counts common bits in each byte, and adds up the bytes only once. A row must have under 16 words."""

    def add(self, running: Sequence[Variable], a: Sequence[Value], b: Sequence[Value]) -> None:
        # A table lookup counts four bits. Splitting the operands first shares that work across the tile.
        for query, row in ((a[0], b[0]), (a[0] >> 4, b[0] >> 4)):
            running[0].value += (query.view(I8) & (row.view(I8) & 15)).apply("ctpop").view(I32)

    def results(self, running: Sequence[Variable]) -> list[Value]:
        halves = running[0].value + (running[0].value >> 16)
        return [(halves & 255) + ((halves >> 8) & 255)]


class CarrySaveStep(InnerStep):
    """Counts common bits with half as many popcounts, by a carry-save adder, as in Harley-Seal counting.

    The two halves of a row act as two row vectors, and only the carries are counted in the loop.
    """

    operands = 2, 2

    def initial(self, builder: Builder, vector: int, lanes: int) -> list[Value]:
        return [builder.constant(0, I32, lanes)] * 2

    def add(self, running: Sequence[Variable], a: Sequence[Value], b: Sequence[Value]) -> None:
        ones, first, second = running[0].value, a[0] & b[0], a[1] & b[1]
        between = ones ^ first
        running[0].value = between ^ second
        running[1].value += ((ones & first) | (between & second)).apply("ctpop")

    def results(self, running: Sequence[Variable]) -> list[Value]:
        ones, twos = (each.value for each in running)
        return [ones.apply("ctpop") + (twos + twos)]


class Microkernel(NamedTuple):
    """The operands of one tile. Each row vector of a query or of the panel has `length` elements."""

    step: InnerStep
    shape: TileShape
    queries: Sequence[Pointer]
    panel: Pointer
    length: Value

    def run(self, features: Sequence[Integer], vectors: int) -> list[list[list[Value]]]:
        """Reduces over ``range(*features)``, and returns the results as [query][vector][reduction]."""
        builder, step, length = self.panel.builder, self.step, self.length
        lanes, width = self.shape.lanes, self.shape.width
        initial = [step.initial(builder, vector, lanes) for vector in range(vectors)]
        tile = [[list(map(Variable, values)) for values in initial] for _ in self.queries]
        panel = [self.panel + length * (i * width) for i in range(step.operands[1])]
        queries = [[query + length * i for i in range(step.operands[0])] for query in self.queries]
        with builder.loop(*features) as feature:
            step.start_feature(feature)
            lines = [start + feature * width for start in panel]
            loaded = [[line.load(vector * lanes, lanes) for line in lines] for vector in range(vectors)]
            for query, row in zip(queries, tile, strict=True):
                a = [start[feature].splat(lanes) for start in query]
                for b, running in zip(loaded, row, strict=True):
                    step.add(running, a, b)
        return [list(map(step.results, row)) for row in tile]


class TileSums:
    """The partial accumulators of a tile, spilled to the stack so that the epilogue can be a rolled loop."""

    def __init__(self, builder: Builder, step: InnerStep, size: int, lanes: int) -> None:
        self._combiners, self._size, self._lanes = step.combiners, size, lanes
        self._buffers = [builder.stack(step.kind, size) for _ in step.combiners]

    @contextmanager
    def _each_chunk(self, length: Value, chunks: int) -> Iterator[tuple[Value, Value]]:
        """Loops over ranges of features, whose sums the body leaves in the buffers, and adds those up."""
        builder, lanes = length.builder, self._lanes
        with builder.loop(0, length, SUM_CHUNK * chunks) as first:
            stop = length.at_most(first + SUM_CHUNK * chunks)
            yield first, stop
            with builder.when(length > SUM_CHUNK * chunks):
                is_first, is_last = first.equals(0), stop.equals(length)
                for combiner, buffer in zip(self._combiners, self._buffers, strict=True):
                    overall = builder.stack(F64, self._size)
                    with builder.loop(0, self._size, lanes) as at:
                        before = is_first.select(combiner.identity, overall.load(at, lanes))
                        overall[at] = after = combiner.merge(before, buffer.load(at, lanes).to(F64))
                        with builder.when(is_last):
                            buffer[at] = after.to(buffer.kind)


class PackedTile(TileSums):
    """Runs a microkernel over all features, once for each partial accumulator.

    With the program's `partials`, the sums are bit for bit those of a single pair. Given a `span` of the
    panel's vectors, as at the edge of a matrix, it leaves the other vectors undefined. The
    sums of such a tile need not match a single pair's, so it goes to float64 less often.
    """

    def __init__(self, kernel: Microkernel, partials: int, span: tuple[Value, Value] | None) -> None:
        builder, self._area = kernel.panel.builder, kernel.shape.height * kernel.shape.width
        super().__init__(builder, kernel.step, partials * self._area, kernel.shape.lanes)
        self._kernel, self._partials, self._span = kernel, partials, span
        assert span is None or partials == 1
        if not kernel.step.kind.real:
            self._add_up(0, (0, kernel.length))
        elif span is None:
            with (
                self._each_chunk(kernel.length, partials) as (first, stop),
                builder.loop(0, partials) as partial,
            ):
                self._add_up(partial, (first + partial, stop, partials))
        else:
            with (
                self._each_chunk(kernel.length, CHUNKS_IN_PLACE) as chunk,
                builder.loop(*chunk, SUM_CHUNK) as first,
            ):
                self._add_up(0, (first, chunk[1].at_most(first + SUM_CHUNK)), first > chunk[0])

    def _add_up(self, partial: Integer, features: Sequence[Integer], continues: Value | None = None) -> None:
        """Leaves the sums over some features in the buffers, or if it `continues`, adds them to those."""
        count = self._kernel.shape.vectors
        if self._span is None:
            self._spill(partial, features, (0, count), continues)
            return
        # A span of any length is covered by microkernels whose widths are powers of two.
        first, last = self._span
        while count:
            taken = (last - first) & count
            with first.builder.when(taken.differs(0)):
                self._spill(partial, features, (first, count), continues)
            first, count = first + taken, count // 2

    def _spill(
        self,
        partial: Integer,
        features: Sequence[Integer],
        vectors: tuple[Integer, int],
        continues: Value | None,
    ) -> None:
        kernel, lanes, skipped = self._kernel, self._lanes, vectors[0] * self._lanes
        targets = [buffer + (partial * self._area + skipped) for buffer in self._buffers]
        sums = [
            (target + (row * kernel.shape.width + vector * lanes), combiner, Variable(result))
            for row, line in enumerate(
                kernel._replace(panel=kernel.panel + skipped).run(features, vectors[1])
            )
            for vector, results in enumerate(line)
            for target, combiner, result in zip(targets, self._combiners, results, strict=True)
        ]
        if continues is not None:
            with continues.builder.when(continues):
                for place, combiner, result in sums:
                    result.value = combiner.merge(place.load(0, lanes), result.value)
        for place, _, result in sums:
            place.store(0, result.value)

    def sums(self, row: Value, vector: Integer) -> list[Value]:
        """Returns each feature reduction for one query and one vector of corpus rows."""
        offsets, width = range(0, self._size, self._area), self._kernel.shape.width
        starts = [buffer + (row * width + vector * self._lanes) for buffer in self._buffers]
        return [
            combiner.merge_vectors([start.load(offset, self._lanes) for offset in offsets])
            for combiner, start in zip(self._combiners, starts, strict=True)
        ]


class UnrolledTile(NamedTuple):
    """A tile of any height for rows so short that setting up a microkernel would take longer than running it.

    Each pair's sums are computed when the epilogue asks for them, and the processor overlaps the rows.
    """

    step: InnerStep
    shape: TileShape
    queries: Pointer
    panel: Pointer
    features: int

    def sums(self, row: Value, vector: Integer) -> list[Value]:
        builder, step, d, lanes = row.builder, self.step, self.features, self.shape.lanes
        query, panel = self.queries + row * (d * step.operands[0]), self.panel + vector * lanes
        running = list(map(Variable, step.initial(builder, 0, lanes)))
        for feature in range(d):
            step.start_feature(builder.constant(feature))
            a = [query[i * d + feature].splat(lanes) for i in range(step.operands[0])]
            b = [panel.load((i * d + feature) * self.shape.width, lanes) for i in range(step.operands[1])]
            step.add(running, a, b)
        return step.results(running)
