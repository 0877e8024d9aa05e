"""Quantises rows to int8 codes, and keeps those in panels.

Each row has its own scale, and metadata that bounds its quantisation error, from which `bounds` proves that
a pair is too far. The letters in brackets are those of docs/prefilter.md.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.prefilter import own_codes
from xpdist._engines.cpu.kernels.prefilter.own_codes import has_own_codes
from xpdist._engines.cpu.kernels.prefilter.products import RowCodes, Tile, TransposedCodes, query_offset
from xpdist._engines.cpu.kernels.printer import SUM, Combiner
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.loops import CorpusBlock
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.transpose import NO_TRIANGLE, transpose_kernel
from xpdist._engines.stored_codes import BOUND_WORDS, PANEL_ROWS
from xpdist._ir.nodes import Node
from xpdist._ir.tiling import Side
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F32, I8, I32, I64, Integer, Pointer, Size, Value

# The error bounds are proved for rows of up to this many features.
LONGEST_ROW = 2**14
# A row with a larger entry might overflow in the test, and is never ruled out.
LARGEST_ENTRY = 2.0**50
# Every error bound includes this much, which is more than underflow can take away.
LEAST_ERROR = 2.0**-54
# Rows are encoded this many at a time, so that their row vectors stay in the first-level cache.
ENCODED_AT_ONCE = PANEL_ROWS


class CodeInfo(NamedTuple):
    """What is known of a row besides its code q."""

    scale: Value
    error: Value
    """An upper bound (E) on the distance from the row to ``scale * q``."""
    size: Value
    """For differences, at most ``|scale * q|**2 - error**2`` (P). For products, at least the norm (H)."""
    norm: Value | None
    """A lower bound (L) on the row's norm."""


class CodeMetadata(NamedTuple):
    """The metadata of some rows, as arrays of `pitch` 32-bit words: one array for each field.

    The fields are scale, error, size, the sum of the code, and the norm or else NaN. Arrays
    of the program's `row_reductions` follow, which spare exact scoring a pass over each row.
    """

    program: Program
    start: Pointer
    pitch: Integer

    def read(self, row: Integer, lanes: int) -> CodeInfo:
        scale, error, size = (self.start.load_volatile(self.pitch * field + row, lanes) for field in range(3))
        norm = self.start.load(self.pitch * 4 + row, lanes) if has_norms(self.program) else None
        return CodeInfo(scale, error, size, norm)

    @property
    def sums(self) -> Pointer:
        return self.start.cast(I32) + self.pitch * 3

    def reductions(self) -> Pointer:
        return (self.start + self.pitch * BOUND_WORDS).cast(self.program.real)

    def copy_reductions(self, row: Value, target: Pointer) -> None:
        """Copies a row's reductions to every other place of `target`, for `interleaved_score_kernel`."""
        for position in range(len(self.program.row_reductions)):
            target[2 * position] = self.reductions()[self.pitch * position + row]


def has_norms(program: Program) -> bool:
    """Norms give a second bound for a squared difference, which pays only for long rows."""
    return program.tiling.geometry == "difference" and program.partials == program.lanes


def metadata_words(program: Program) -> int:
    return BOUND_WORDS + len(program.row_reductions) * program.real.size // 4


def code_words(d: Size) -> Size:
    return (d + 3) >> 2


def kept_code_words(program: Program, d: Size) -> Size:
    return code_words(d) * (not has_own_codes(program))


def code_panel_size(program: Program, d: Size) -> Size:
    """Returns the bytes of a panel: (words, rows) words of four codes each, and then its metadata."""
    return (kept_code_words(program, d) + metadata_words(program)) * (4 * PANEL_ROWS)


def code_staging_size(program: Program, d: int) -> int:
    return ENCODED_AT_ONCE * (d * program.real.size + 4 * code_words(d))


def rounding(d: Value) -> Value:
    """Returns twice the relative error (g) of a float32 sum of d products followed by 32 operations."""
    return (d + 32).to(F32) * 2.0**-23


class QueryCode(NamedTuple):
    words: Pointer
    shift: Pointer
    """What is added to its products with rows that are their own codes."""


@dataclass(frozen=True)
class CodePanels:
    """Consecutive panels of a corpus."""

    program: Program
    start: Pointer
    d: Value
    own: TransposedCodes | RowCodes | None = None
    """The rows, if they are their own codes. The panels then hold only the metadata."""

    def at(self, column: Integer) -> CodePanels:
        """Returns the panels from the one that starts at this column."""
        size = code_panel_size(self.program, self.d) // PANEL_ROWS
        return replace(self, start=self.start.cast(I8) + size * column, own=self.own and self.own.at(column))

    def with_codes(self, shape: TileShape, block: CorpusBlock, last: Value, staging: Pointer) -> CodePanels:
        """Adds the block's rows if they are their own codes, as `own_codes.of_block` gives them."""
        if not has_own_codes(self.program):
            return self
        return replace(self, own=own_codes.of_block(self.program, shape, self.d, block, last, staging))

    @property
    def metadata(self) -> CodeMetadata:
        """That of the first panel."""
        fields = self.start.cast(F32) + kept_code_words(self.program, self.d) * PANEL_ROWS
        return CodeMetadata(self.program, fields, PANEL_ROWS)

    def read(self, column: int, lanes: int) -> CodeInfo:
        return self.at(column & -PANEL_ROWS).metadata.read(column % PANEL_ROWS, lanes)

    def copy_reductions(self, column: Value, target: Pointer) -> None:
        self.at(column & -PANEL_ROWS).metadata.copy_reductions(column % PANEL_ROWS, target)

    def products(self, shape: TileShape, queries: Sequence[QueryCode]) -> Tile:
        """Returns the exact dot products (D) of some queries' codes with a tile's."""
        program, words, corrections = self.program, code_words(self.d), []
        for column in range(0, shape.width, shape.lanes):
            sums = self.at(column & -PANEL_ROWS).metadata.sums
            corrections.append(sums.load(column % PANEL_ROWS, shape.lanes) * -query_offset(program.machine))
        codes = self.own or TransposedCodes(self.start.cast(I32), words, words + metadata_words(program))
        tile = codes.products(shape, [query.words for query in queries], corrections)
        if self.own is None:
            return tile
        shifts = [query.shift.load_volatile(0, 1) for query in queries]
        return [[products + shift for products in row] for row, shift in zip(tile, shifts, strict=True)]


@cached
def encode_kernel(program: Program, own: bool) -> Kernel:
    """Writes the codes, plus `offset`, and the metadata of `count` row vectors that are `step` apart.

    `quantiser` holds the addresses of the formula's parameters, of a centre (c) and of a factor for each
    feature, and then as a float64 the scale (lambda) that those factors include. Codes are `code_step` apart.
    For rows that are their `own` codes it writes only the metadata, and reads those rows from `codes`.
    """
    builder, machine = Builder(program.machine, "encode"), program.machine
    quantiser, (d, count, offset) = builder.pointer(I64), builder.integers(3)
    rows, step = builder.pointer(program.real), builder.integer()
    codes, code_step = builder.pointer(program.stored if own else I32), builder.integer()
    fields, pitch = builder.pointer(F32), builder.integer()
    centre, factors = builder.at(quantiser[1], program.real), builder.at(quantiser[2], program.real)
    lanes, largest = machine.vector_bytes // 4, Combiner(is_sum=False, nonnegative=True)

    def centred(number: Value, at: Value, mask: Value | None) -> Value:
        value = rows.load(number * step + at, lanes, mask)
        if program.tiling.geometry == "difference":
            value = (value - centre.load(at, lanes, mask)) * factors.load(at, lanes, mask)
        return value.to(F32)

    def own_level(number: Value, at: Value, mask: Value | None) -> Value:
        return (codes.load(number * code_step + at, lanes, mask) - centre.load(at, lanes, mask)).to(F32)

    def prefetch(number: Value, at: Value) -> None:
        """Each of the two passes over a row prefetches half of a later row, so that memory never idles."""
        (rows + ((number + ENCODED_AT_ONCE) * step + (at >> 1))).prefetch()

    # Each stage has its own loop over the rows, so that the processor can overlap their long latencies.
    # Until the last stage, the fields after the scale hold intermediate results.
    with builder.loop(0, count) as number:
        peak, most = builder.variable(LEAST_ERROR, F32, lanes), builder.variable(1, F32, lanes)
        for at, mask in builder.vectors(0, d, lanes):
            prefetch(number, at)
            peak.value = largest.add(peak.value, centred(number, at, mask))
            if own:
                most.value = largest.add(most.value, own_level(number, at, mask))
        top = largest.merge_lanes(peak.value)
        levels = (
            largest.merge_lanes(most.value)
            if own
            else offset.equals(64).select(builder.constant(63, F32), 127)
        )
        fields[number] = (top < LARGEST_ENTRY).select(top / levels, math.nan)
        fields[pitch + number] = levels / top
    with builder.loop(0, count) as number:
        scale, inverse, code = fields[number], fields[pitch + number], codes + number * code_step
        sums = [builder.variable(0, F32, lanes) for _ in range(3 + has_norms(program))]
        lost, squares, plain, *norm = sums
        if not own:
            code[code_words(d) - 1] = (offset * 0x01010101).to(I32)
        for at, mask in builder.vectors(0, d, lanes):
            value = centred(number, at, mask)
            prefetch(number, at + d)
            if own:
                level = own_level(number, at, mask)
            else:
                # Adding the large shift rounds to an integer, and leaves that in the lowest byte.
                shifted = value.fma(inverse, shift := 1.5 * 2**23 + offset.to(F32))
                level = shifted - shift
                code.cast(I8).store(at, shifted.bits().to(I8), mask)
            rest = level.fma(-scale, value)
            lost.value, squares.value = rest.fma(rest, lost.value), level.fma(level, squares.value)
            plain.value += level
            if norm:
                norm[0].value = value.fma(value, norm[0].value)
        for field, running in enumerate(sums, 1):
            fields[pitch * field + number] = SUM.merge_lanes(running.value)
    with builder.loop(0, count, lanes) as first:
        _finish_metadata(program, fields + first, pitch, rounding(d), lanes)
    return builder.finish()


def _finish_metadata(program: Program, fields: Pointer, pitch: Value, slack: Value, lanes: int) -> None:
    scale, lost, squares, plain = (fields.load(pitch * field, lanes) for field in range(4))
    length = squares.sqrt() * scale
    error = lost.sqrt() * (1 + 2 * slack) + length * slack + LEAST_ERROR
    if program.tiling.geometry == "difference":
        size = length * length * (1 - 2 * slack) - error * error
    else:
        size = (length + error) * (1 + slack)
    fields[pitch], fields[pitch * 2] = error, size
    if has_norms(program):
        fields[pitch * 4] = fields.load(pitch * 4, lanes).sqrt() * (1 - slack)
    else:
        fields[pitch * 4] = scale.builder.constant(math.nan, F32, lanes)
    fields.cast(I32)[pitch * 3] = scale.is_nan().select(0, plain).to(I32)


@cached
def _encode_rows_kernel(program: Program, vectors: tuple[Node, ...], own: bool) -> Kernel:
    """Runs the prologue and `encode_kernel` on a few rows, whose metadata start at place `first`."""
    builder, side = Builder(program.machine, "encode_rows"), Side(vectors, program.row_reductions)
    quantiser, (d, count, offset) = builder.pointer(I64), builder.integers(3)
    rows, step, (staging, codes, fields) = builder.pointer(), builder.integer(), builder.pointers(I8, I8, F32)
    pitch, first = builder.integers(2)
    if program.needs_prologue(side):
        parameters, scalars = builder.at(quantiser[0], I8), CodeMetadata(program, fields, pitch).reductions()
        arguments = parameters, d, count, rows, step, None, staging, scalars + first, pitch
        builder.call(prologue_kernel(program, side), *arguments)
    source = (rows, step) if program.uses_rows(side) else (staging, d)
    target = *((rows, step) if own else (codes, code_words(d))), fields + first, pitch
    builder.call(encode_kernel(program, own), quantiser, d, count, offset, *source, *target)
    return builder.finish()


@dataclass(frozen=True)
class QueryCodes:
    """A band of queries, with scratch for their codes and metadata."""

    rows: Pointer
    count: Value
    d: Value
    codes: Pointer
    metadata: CodeMetadata

    def encode(self, quantiser: Pointer, staging: Pointer) -> None:
        builder, d, (program, fields, pitch) = quantiser.builder, self.d, self.metadata
        kernel = _encode_rows_kernel(program.for_queries, program.tiling.a.vectors, False)
        offset = query_offset(program.machine)
        with builder.loop(0, self.count, ENCODED_AT_ONCE) as first:
            rows = d, (self.count - first).at_most(ENCODED_AT_ONCE), offset, self.rows + first * d, d
            codes = self.codes + first * code_words(d)
            builder.call(kernel, quantiser, *rows, staging, codes, fields, pitch, first)
        if has_own_codes(program):
            centre = builder.at(quantiser.cast(I64)[1], program.real)
            with builder.loop(0, self.count) as query:
                code = self.code(query)
                code.shift[0] = own_codes.query_shift(program, code.words, centre, d)

    def code(self, query: Value) -> QueryCode:
        """No tile needs the sum of a query's code, so its shift takes that place."""
        return QueryCode(self.codes + query * code_words(self.d), self.metadata.sums + query)


@cached
def code_pack_kernel(program: Program) -> Kernel:
    """Packs corpus rows into panels of codes. It takes the quantiser, and the rest as `pack_kernel` does."""
    builder, width = Builder(program.machine, "code_pack"), PANEL_ROWS
    quantiser, (d, count) = builder.pointer(), builder.integers(2)
    rows, step, (panels, staging) = (
        builder.pointer(program.stored),
        builder.integer(),
        builder.pointers(I8, I8),
    )
    codes, words = staging + d * (ENCODED_AT_ONCE * program.real.size), kept_code_words(program, d)
    encode = _encode_rows_kernel(program, program.tiling.b.vectors, has_own_codes(program))
    transpose = transpose_kernel(program.machine, I32)
    with builder.loop(0, count, ENCODED_AT_ONCE) as first:
        panel = (panels + (first // width) * code_panel_size(program, d)).cast(I32)
        some, target = (count - first).at_most(width), (codes, panel + words * width, width, 0)
        builder.call(encode, quantiser, d, some, 0, rows + first * step, step, staging, *target)
        builder.call(transpose, codes, words, panel, width, some, words, NO_TRIANGLE)
    return builder.finish()
