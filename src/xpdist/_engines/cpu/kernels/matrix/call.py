"""The arguments that the matrix kernels share, and the addressing of full, mirrored and condensed output."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.transpose import NO_TRIANGLE, transpose_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.records import Record, RecordView, record
from xpdist._llvm.values import Integer, LaneType, Pointer, Value, Variable


@record
class MatrixCall(Record):
    """The first argument of every matrix kernel. The formula's parameters follow it in memory."""

    x: int
    y: int
    out: int
    x_numbers: int
    y_numbers: int
    """For listed pairs, the addresses of their row numbers. Null pairs row i with row i."""
    x_reader: int
    """The address of the `reading_kernel`, or null for rows that are read in place."""
    x_batch_step: int
    x_row_step: int
    x_feature_step: int
    """Steps are in bytes."""
    y_reader: int
    y_batch_step: int
    y_row_step: int
    y_feature_step: int
    d: int
    layout: int
    n: int
    m: int


class MatrixLayout(IntEnum):
    FULL = 0
    MIRRORED = 1
    """The diagonal and what is above it are computed, and copied below."""
    CONDENSED = 2


class MatrixOperand:
    """Either x or y. Creating one declares the next argument, the scratch for its converted rows."""

    def __init__(self, call: RecordView, name: str, stored: LaneType) -> None:
        self._call, self._name, self._scratch = call, name, call.base.builder.pointer(stored)

    def field(self, name: str) -> Value:
        return self._call[f"{self._name}_{name}"]

    def place(self, batch: Integer, row: Value) -> Value:
        """Returns the address of a row in the caller's array."""
        return self._call[self._name] + self.field("batch_step") * batch + self.field("row_step") * row

    def rows(self, batch: Integer, first: Value, count: Value) -> Pointer:
        """Returns `count` contiguous rows, after converting them if they need it."""
        builder, reader, given = first.builder, self.field("reader"), self.place(batch, first)
        with builder.when(reader.differs(0)):
            steps = self.field("row_step"), self.field("feature_step")
            builder.call_address(reader, given, *steps, count, self._call["d"], self._scratch)
        return builder.at(reader.differs(0).select(self._scratch.address(), given), self._scratch.kind)


class MatrixTask:
    """Declares the leading arguments of a matrix kernel, which describe one thread's rectangle of the result.

    They are a `MatrixCall`, ranges of batches, rows and columns, the columns in a block, and the operands'
    scratch. The ranges may extend beyond the matrix, or lie outside it.
    """

    def __init__(self, builder: Builder, program: Program, result: LaneType | None = None) -> None:
        self.builder, self.program, self.result = builder, program, result or program.real
        self._call = call = RecordView(MatrixCall, builder.pointer())
        self._batches = builder.integers(2)
        self.top, self.bottom, self.left, self.right, self._block_columns = builder.integers(5)
        self._x, self._y = (MatrixOperand(call, name, program.stored) for name in "xy")
        self.layout, self.n, self.m, self.d = (call[name] for name in ("layout", "n", "m", "d"))
        self.bottom, self.right = self.bottom.at_most(self.n), self.right.at_most(self.m)
        with builder.when((self.top >= self.bottom) | (self.left >= self.right)):
            builder.early_return(builder.constant(0))
        self.parameters = call.end()
        self.is_mirrored = self.layout.equals(MatrixLayout.MIRRORED)
        self._condensed = self.layout.equals(MatrixLayout.CONDENSED)
        self.is_full = self.layout.equals(MatrixLayout.FULL)
        self.diagonal = self.is_full.select(NO_TRIANGLE, self._condensed.select(1, 0))
        """Row i is computed from column ``i + diagonal``."""
        self.size = self._condensed.select(self.n * (self.n - 1) >> 1, self.n * self.m)

    @contextmanager
    def each_batch(self) -> Iterator[tuple[Value, Pointer, Pointer]]:
        """Loops over the batches, and yields each one's number, the task's rows of x, and the output."""
        with self.builder.loop(*self._batches) as batch:
            x = self._x.rows(batch, self.top, self.bottom - self.top)
            yield batch, x, self._call.pointer("out", self.result) + batch * self.size

    @contextmanager
    def each_stack(self) -> Iterator[tuple[Value, list[tuple[Pointer, Value]], Pointer]]:
        """Loops over groups of batches, and yields their count, x and y with their steps, and the output."""
        builder, stored, zero = self.builder, self.program.stored, self.builder.constant(0)
        with builder.loop(self._batches[0], self._batches[1], self._block_columns) as batch:
            operands = [
                (builder.at(rows.place(batch, zero), stored), rows.field("batch_step") // stored.size)
                for rows in (self._x, self._y)
            ]
            count = (self._batches[1] - batch).at_most(self._block_columns)
            yield count, operands, self._call.pointer("out", self.result) + batch * self.size

    @contextmanager
    def each_block(self, batch: Value) -> Iterator[tuple[Value, Value, Pointer]]:
        """Loops over blocks of columns, and yields each one's first column, its width and its rows of y."""
        with self.builder.loop(self.left, self.right, self._block_columns) as left:
            count = (self.right - left).at_most(self._block_columns)
            yield left, count, self._y.rows(batch, left, count)

    def following(self, batch: Value, left: Value) -> tuple[Value, Value]:
        """Returns the range of addresses from which the next block of columns will be read."""
        first, second = (self.right.at_most(left + self._block_columns * blocks) for blocks in (1, 2))
        return self._y.place(batch, first), self._y.place(batch, second)

    def row_start(self, row: Value) -> Value:
        """Returns the offset in the output at which column 0 of the row is, or would be."""
        return row * self.m - self._condensed.select((row + 1) * (row + 2) >> 1, 0)

    @contextmanager
    def each_line(self, out: Pointer, first: Value, count: Value) -> Iterator[tuple[Value, Pointer]]:
        """Loops over `count` output rows from `first`, and yields a counter and each one's address."""
        shrinking = self._condensed.select(1, 0)
        start, length = Variable(self.row_start(first)), Variable(self.m - shrinking * (first + 2))
        with self.builder.loop(0, count) as row:
            yield row, out + start.value
            start.value, length.value = start.value + length.value, length.value - shrinking

    def mirror(self, out: Pointer, left: Value, count: Value) -> None:
        """Copies a finished block below the diagonal, if the layout is mirrored."""
        with self.builder.when(self.is_mirrored):
            source, target = out + (self.top * self.m + left), out + (left * self.m + self.top)
            extent = self.bottom - self.top, count, self.top - left
            transpose = transpose_kernel(self.program.machine, self.result)
            self.builder.call(transpose, source, self.m, target, self.m, *extent)
