"""Rows as 8-bit codes, each with a bound on what its code has lost. docs/prefilter.md has the proof."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.printer import Fold
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.loops import Band
from xpdist._engines.cpu.kernels.tiles.microkernel import Step, Terms, TileShape, registers_after
from xpdist._engines.cpu.kernels.transpose import EVERYTHING, transpose_kernel
from xpdist._ir.nodes import Node
from xpdist._ir.tiling import Side
from xpdist._llvm.builder import Builder, each_vector
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F32, I8, I16, I32, I64, Integer, Pointer, Size, Value, Variable

LONGEST_ROW = 2**14
# A row with a larger entry might overflow in the test, and is never ruled out.
LARGEST_ENTRY = 2.0**50
# Every error bound includes this much, which is more than underflow can take away.
LEAST_ERROR = 2.0**-54
# Rows are encoded this many at a time, so that their planes stay in the first-level cache.
ENCODED_AT_ONCE = 16


class Table(NamedTuple):
    """What is known of a row besides its code q. In memory the fourth field is for `ByteProducts`."""

    scale: Value
    error: Value
    """At least the distance from the row to ``scale * q``."""
    size: Value
    """For a gap, at most ``|scale * q|**2 - error**2``. For a product, at least the row's length."""
    length: Value | None = None
    """At most the row's."""

    @staticmethod
    def read(program: Program, table: Pointer, pitch: Integer, place: Integer, lanes: int) -> Table:
        scale, error, size = (table.load_volatile(pitch * field + place, lanes) for field in range(3))
        return Table(scale, error, size, table.load(pitch * 4 + place, lanes) if has_norms(program) else None)


def has_norms(program: Program) -> bool:
    """They give a second bound for a gap, which only long rows repay."""
    return program.tiling.geometry == "gap" and program.partials == program.lanes


def table_fields(program: Program) -> int:
    return 4 + has_norms(program)


def has_int8_dot(machine: Machine) -> bool:
    return "avx2" in machine.features


def _has_vnni(machine: Machine) -> bool:
    return ("avx512vnni" if machine.vector_bytes == 64 else "avxvnni") in machine.features


def query_offset(machine: Machine) -> int:
    """Added to a query's code to make it unsigned. Without VNNI, 8 bits would saturate the products."""
    return 128 if _has_vnni(machine) else 64


def code_shape(machine: Machine) -> TileShape:
    return TileShape(6, 4, 16) if machine.vector_bytes == 64 else TileShape(4, 2, 8)


def code_words(d: Size) -> Size:
    return (d + 3) >> 2


def metadata_words(program: Program) -> int:
    """A table is (`table_fields`, pitch) of four bytes each, followed by the (`row_reductions`, pitch)."""
    return table_fields(program) + len(program.row_reductions) * program.real.size // 4


def folds_in(program: Program, table: Pointer, pitch: Integer) -> Pointer:
    return (table + pitch * table_fields(program)).cast(program.real)


def code_panel_size(program: Program, d: Size) -> Size:
    """A panel is (words, width) of four codes each, followed by a table."""
    return (code_words(d) + metadata_words(program)) * (4 * code_shape(program.machine).width)


def code_staging_size(program: Program, d: int) -> int:
    return ENCODED_AT_ONCE * (d * program.real.size + 4 * code_words(d))


def rounding(d: Value) -> Value:
    """At least twice the relative error of a float32 sum of d products, and of 32 more operations."""
    return (d + 32).to(F32) * 2.0**-23


class ByteProducts(Terms):
    """The exact products of unsigned codes with signed ones, less what the queries' offset adds."""

    kind, folds, planes = I32, (Fold(),), (1, 1)

    def __init__(self, corrections: Pointer) -> None:
        self._corrections = corrections

    def starts(self, panel: Pointer, vector: int, lanes: int) -> list[Value]:
        return [self._corrections.load(vector * lanes, lanes)]

    def step_at(self, feature: Value) -> Step:
        builder, bits = feature.builder, 8 * feature.builder.machine.vector_bytes

        def step(totals: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
            codes, lanes = (a[0].view(I8), b[0].view(I8)), bits // 32
            if _has_vnni(builder.machine):
                return [builder.intrinsic(f"x86.avx512.vpdpbusd.{bits}", I32, lanes, totals[0], *codes)]
            family, suffix = ("avx512", ".512") if bits == 512 else ("avx2", "")
            names = ("pmaddubs.w", "pmaddw.d") if bits == 512 else ("pmadd.ub.sw", "pmadd.wd")
            pairs = builder.intrinsic(f"x86.{family}.{names[0]}{suffix}", I16, 2 * lanes, *codes)
            ones = builder.constant(1, I16, 2 * lanes)
            return [
                totals[0] + builder.intrinsic(f"x86.{family}.{names[1]}{suffix}", I32, lanes, pairs, ones)
            ]

        return step


def panel_at(program: Program, panels: Pointer, d: Value, column: Value) -> tuple[Pointer, Pointer]:
    """The codes and the table of the panel that starts at this column."""
    width = code_shape(program.machine).width
    codes = (panels + column * (code_panel_size(program, d) // width)).cast(I32)
    return codes, (codes + code_words(d) * width).cast(F32)


def code_products(
    shape: TileShape, rows: Sequence[Pointer], panel: Pointer, words: Value
) -> list[list[Value]]:
    """Of the codes of some rows with those of a panel, as [row][vector]."""
    terms = ByteProducts(panel + (words + 3) * shape.width)
    tile = registers_after(terms, shape, rows, panel, words, (0, words))
    return [[totals[0] for totals in row] for row in tile]


@cached
def encode_kernel(program: Program) -> Kernel:
    """The codes, plus `offset`, and the tables of `count` planes that are `step` apart.

    `settings` holds the addresses of the parameters, of the centre, and of a factor for each feature,
    and then as a float64 the zoom that those factors include.
    """
    builder, machine, tiling = Builder(program.machine, "encode"), program.machine, program.tiling
    settings, (d, count, offset) = builder.pointer(I64), builder.integers(3)
    planes, step = builder.pointer(program.real), builder.integer()
    codes, table, pitch = builder.pointer(I32), builder.pointer(F32), builder.integer()
    centre, factors = builder.at(settings[1], program.real), builder.at(settings[2], program.real)
    lanes, largest = machine.vector_bytes // 4, Fold(is_sum=False, nonnegative=True)
    levels = offset.equals(64).select(builder.constant(63, F32), 127)

    def placed(number: Value, place: Value, mask: Value | None) -> Value:
        value = planes.load(number * step + place, lanes, mask)
        if tiling.geometry == "gap":
            value = (value - centre.load(place, lanes, mask)) * factors.load(place, lanes, mask)
        return value.to(F32)

    def fetch(number: Value, place: Value) -> None:
        """Each of the two passes over a row asks for half of a later one, so that memory never idles."""
        (planes + ((number + ENCODED_AT_ONCE) * step + (place >> 1))).prefetch()

    # Each stage has its own loop over the rows, so that the processor can overlap their long waits.
    with builder.loop(0, count) as number:
        peak = Variable(builder.constant(LEAST_ERROR, F32, lanes))

        def widen(place: Value, mask: Value | None) -> None:
            fetch(number, place)
            peak.value = largest.step(peak.value, placed(number, place, mask))

        each_vector(0, d, lanes, widen)
        top = largest.across(peak.value)
        table[number] = (top < LARGEST_ENTRY).select(top / levels, math.nan)
        table[pitch + number] = levels / top
    with builder.loop(0, count) as number:
        scale, inverse, code = table[number], table[pitch + number], codes + number * code_words(d)
        sums = [Variable(builder.constant(0, F32, lanes)) for _ in range(table_fields(program) - 1)]
        lost, squares, plain = sums[:3]
        code[code_words(d) - 1] = (offset * 0x01010101).to(I32)

        def encode(place: Value, mask: Value | None) -> None:
            value, shift = placed(number, place, mask), 1.5 * 2**23 + offset.to(F32)
            fetch(number, place + d)
            shifted = value.fma(inverse, shift)
            level = shifted - shift
            code.cast(I8).store(place, shifted.bits().to(I8), mask)
            rest = level.fma(-scale, value)
            lost.value, squares.value = rest.fma(rest, lost.value), level.fma(level, squares.value)
            plain.value += level
            if has_norms(program):
                sums[3].value = value.fma(value, sums[3].value)

        each_vector(0, d, lanes, encode)
        for field, running in enumerate(sums, 1):
            table[pitch * field + number] = Fold().across(running.value)
    with builder.loop(0, count, lanes) as first:
        _finish_tables(program, table + first, pitch, rounding(d), lanes)
    return builder.finish()


def _finish_tables(program: Program, table: Pointer, pitch: Value, slack: Value, lanes: int) -> None:
    scale, lost, squares, plain = (table.load(pitch * field, lanes) for field in range(4))
    length = squares.sqrt() * scale
    error = lost.sqrt() * (1 + 2 * slack) + length * slack + LEAST_ERROR
    if program.tiling.geometry == "gap":
        size = length * length * (1 - 2 * slack) - error * error
    else:
        size = (length + error) * (1 + slack)
    table[pitch], table[pitch * 2] = error, size
    if has_norms(program):
        table[pitch * 4] = table.load(pitch * 4, lanes).sqrt() * (1 - slack)
    correction = scale.is_nan().select(0, plain * -query_offset(program.machine))
    table.cast(I32)[pitch * 3] = correction.to(I32)


@cached
def _group_kernel(program: Program, planes: tuple[Node, ...]) -> Kernel:
    """As `encode_kernel`, for a few rows, which take the places from `first` in the table."""
    builder, side = Builder(program.machine, "group"), Side(planes, program.row_reductions)
    settings, (d, count, offset) = builder.pointer(I64), builder.integers(3)
    rows, step, staging, codes = builder.pointer(), builder.integer(), builder.pointer(), builder.pointer()
    table, pitch, first = builder.pointer(F32), builder.integer(), builder.integer()
    if side.stats or not program.uses_rows(side):
        parameters, folds = builder.at(settings[0], I8), folds_in(program, table, pitch) + first
        builder.call(
            prologue_kernel(program, side), parameters, d, count, rows, step, None, staging, folds, pitch
        )
    source = (rows, step) if program.uses_rows(side) else (staging, d)
    builder.call(encode_kernel(program), settings, d, count, offset, *source, codes, table + first, pitch)
    return builder.finish()


def encode_queries(
    program: Program, settings: Pointer, d: Value, band: Band, staging: Pointer, pitch: Value
) -> None:
    """The band's planes become its codes, and its stats its table."""
    builder, offset = settings.builder, query_offset(program.machine)
    with builder.loop(0, band.count, ENCODED_AT_ONCE) as first:
        rows = d, (band.count - first).at_most(ENCODED_AT_ONCE), offset, band.rows + first * d, d
        target = band.planes + first * code_words(d), band.stats, pitch, first
        builder.call(_group_kernel(program, program.tiling.a.planes), settings, *rows, staging, *target)


@cached
def code_pack_kernel(program: Program) -> Kernel:
    """As `pack_kernel`, for codes."""
    builder, width = Builder(program.machine, "code_pack"), code_shape(program.machine).width
    settings, d, count = builder.pointer(), builder.integer(), builder.integer()
    rows, step = builder.pointer(program.real), builder.integer()
    panels, staging = builder.pointer(), builder.pointer()
    codes, words = staging + d * (ENCODED_AT_ONCE * program.real.size), code_words(d)
    encode, transpose = (
        _group_kernel(program, program.tiling.b.planes),
        transpose_kernel(program.machine, I32),
    )
    with builder.loop(0, count, ENCODED_AT_ONCE) as first:
        panel = (panels + (first // width) * code_panel_size(program, d)).cast(I32)
        some, lane = (count - first).at_most(ENCODED_AT_ONCE), first % width
        target = codes, panel + words * width, width, lane
        builder.call(encode, settings, d, some, 0, rows + first * step, step, staging, *target)
        builder.call(transpose, codes, words, panel + lane, width, some, words, EVERYTHING)
    return builder.finish()
