"""Searching by computing every value of a few queries at a time, and then picking the best of them."""

from __future__ import annotations

from dataclasses import replace

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.filters import FilterFields
from xpdist._engines.cpu.kernels.search.selection import hits_kernel, row_pitch, selection_kernel
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator, score_kernel
from xpdist._engines.cpu.kernels.tiles.fallback import Repairs
from xpdist._engines.cpu.kernels.tiles.loops import Band, Block, Sweep, either
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._engines.cpu.kernels.tiles.unpacked import Fetcher
from xpdist._engines.cpu.kernels.transpose import EVERYTHING
from xpdist._ir.nodes import ROW_A, ROW_B
from xpdist._ir.tiling import Side
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.records import Fields, record
from xpdist._llvm.values import BOOL, I8, I64, Pointer, Value, integers

# Bytes of rows that are scored at a time, and the most that are fetched ahead of packing them.
CHUNK_BYTES, MOST_AHEAD = 2**11, 2**15
L1_BYTES, L2_BYTES = 2**14, 2**19
"""What stays in the first level of the cache, and in the second."""
# Long rows whose sums share a loop, and the queries in a band that has no tiles.
ABREAST, MAX_PAIRWISE_BAND = 4, 8


@record
class MaterialiseCall(FilterFields):
    """The program's parameters follow it."""

    x: int
    y: int
    values: int
    indices: int
    kept: int
    """The panels of the whole corpus, or null."""
    settings: int
    """Those of `encode_kernel`, if the panels hold codes."""
    given_up: int
    """The address of an integer, by which a task whose screen gives up stops the others."""
    counts: int
    radius: int
    """In a search within one: where each query's number of hits goes, and its bits as a float64."""

    x_batch_step: int
    y_batch_step: int
    n: int
    d: int
    k: int
    band_rows: int


@cached
def materialise_kernel(
    program: Program, tiles: tuple[PanelLayout, TileShape] | None, filtered: bool, within: bool
) -> Kernel:
    """Takes a `MaterialiseCall`, ranges, the number of its first list, and scratch.

    That is for a band's values, for `selection_kernel`, and with `tiles` for the band's planes and stats,
    the panels, their staging and `Repairs`. A single band needs only one panel at a time.
    `within` a radius, each list follows unpacked on the task's last.
    """
    builder, real = Builder(program.machine, "brief"), program.real
    call = Fields(MaterialiseCall, builder.pointer())
    first_batch, last_batch, top, bottom, left, right, first_list = builder.integers(7)
    rows, workspace, planes, stats = map(builder.pointer, (real, I8, program.element, real))
    panels, staging, hazards = map(builder.pointer, (I8, I8, real))
    d, k, m, height = call["d"], call["k"], right - left, call["band_rows"]
    with builder.loop(first_batch, last_batch) as batch:
        x, y = (call.pointer(name, program.stored) + batch * call[f"{name}_batch_step"] for name in "xy")
        y += left * d
        repairs = Repairs(program, call.end(), d, Band(x + top * d, bottom - top, planes, stats), hazards)
        repairs.start(Block(y, d, m, panels))
        place = builder.variable((first_list + batch * call["n"] + top) * k)
        with builder.loop(top, bottom, height) as first:
            band = Band(x + first * d, (bottom - first).at_most(height), planes, stats)
            if tiles is None:
                _score_pairs(program, call, band, y, m, rows)
            else:
                printer, (layout, shape) = Printer(program.unguarded, call.end()), tiles
                band.prepare(printer, d)
                with builder.loop(0, m, shape.width) as column:
                    own = panels + (bottom - top > height).select(column // shape.width, 0) * layout.size(d)
                    block = Block(y + column * d, d, (m - column).at_most(shape.width), own)
                    block = _with_panel(call, layout, block, left + column, first.equals(top), staging)
                    fetcher = _next_rows(d, band, bottom - first, block, column, m, first.equals(top))
                    sweep = Sweep(printer, shape, layout, d, band, block, fetcher)
                    _store_values(sweep, rows + column, row_pitch(m), repairs, first - top, column)
            lists = call.pointer("values", real) + place.value, call.pointer("indices", I64) + place.value
            given = call.base, batch, first, band.count, left, m
            if within:
                select, counts = (
                    hits_kernel(program.machine, real, filtered),
                    call.pointer("counts", I64) + first,
                )
                place.value += builder.call(select, *given, call["radius"], rows, workspace, *lists, counts)
            else:
                builder.call(
                    selection_kernel(program.machine, real, filtered), *given, k, rows, workspace, *lists
                )
                place.value += band.count * k
    return builder.finish()


def _prefetch(rows: Pointer, count: Value) -> None:
    """A few queries get through rows faster than the processor thinks to fetch them."""
    with count.builder.loop(0, count, CACHE_LINE // rows.kind.size) as place:
        (rows + place).prefetch()


def _next_rows(
    d: Value, band: Band, n: Value, block: Block, column: Value, m: Value, is_new: Value
) -> Fetcher:
    """The next panel's, or else a share of the next band's. There are n queries from this band on."""
    following, real = (m - column - block.count).at_most(block.count), block.rows.kind
    is_cold = (following > 0) & (is_new | (m * d > L2_BYTES // real.size))
    share = (n - band.count).at_most(band.count) * d // m
    columns, queries = block.rows + block.count * d, band.rows + (band.count * d + column * share)
    start = d.builder.at(is_cold.select(columns.address(), queries.address()), real)
    return Fetcher(start, is_cold.select(following * d, share * block.count))


def _score_pairs(program: Program, call: Fields, band: Band, y: Pointer, m: Value, rows: Pointer) -> None:
    """A few rows of y at a time, which are then read from memory only once."""
    builder, d, size = m.builder, call["d"], program.stored.size
    step = ((d + CHUNK_BYTES // size) // d).rounded_up(ABREAST)
    share = (step * d) // band.count + 1
    folds = builder.stack(program.real, MAX_PAIRWISE_BAND * len(program.row_reductions))
    if goes_abreast(program) and program.row_reductions:
        arguments = call.end(), d, band.count, band.rows, d, None, None, folds, MAX_PAIRWISE_BAND
        builder.call(prologue_kernel(program, Side((ROW_A,), program.row_reductions)), *arguments)
    with builder.loop(0, m, step) as column:
        some, count = y + column * d, (m - column).at_most(step)
        with builder.loop(0, band.count) as row:
            _prefetch(some + (step * d + row * share), share)
            query, target = band.rows + row * d, rows + (row * row_pitch(m) + column)
            if goes_abreast(program):
                builder.call(
                    _long_rows_kernel(program), call.end(), d, count, query, folds + row, some, target
                )
            else:
                builder.call(
                    score_kernel(program), call.end(), d, count, query, 0, None, some, d, None, target, 1
                )


def goes_abreast(program: Program) -> bool:
    """Whether rows fill whole vectors, and a term is too short to hide the wait for the last one."""
    return program.partials == program.lanes and program.term_cost <= 12


@cached
def _long_rows_kernel(program: Program) -> Kernel:
    """The exact values of one query, whose own folds are given, with `count` rows."""
    builder, graph = Builder(program.machine, "long_rows"), program.graph
    printer, (d, count) = Printer(program, builder.pointer()), builder.integers(2)
    query, folds, y, out = (builder.pointer(program.real) for _ in range(4))
    roots = [graph.quick] if graph.doubt is None else [graph.quick, graph.doubt]
    own = {fold: folds[MAX_PAIRWISE_BAND * place] for place, fold in enumerate(program.row_reductions)}
    with builder.loop(0, count, ABREAST) as first:
        places = [(first + place).at_most(count - 1) for place in range(ABREAST)]
        pairs = [RowEvaluator(printer, {ROW_A: query, ROW_B: y + place * d}, d) for place in places]
        for pair in pairs:
            pair.known |= own
        pairs[0].prepare(roots, pairs[1:])
        doubts = []
        for place, pair in zip(places, pairs, strict=True):
            out[place], *doubt = pair.values(roots)
            doubts += doubt
        if doubts:
            with builder.when(either(doubts), rarely=True):
                arguments = d, (count - first).at_most(ABREAST), query, 0, None, y + first * d, d, None
                builder.call(score_kernel(program), printer.parameters, *arguments, out + first, 1)
    return builder.finish()


def _with_panel(
    call: Fields, layout: PanelLayout, block: Block, column: Value, is_new: Value, staging: Pointer
) -> Block:
    """Takes the panel from those that are kept, or else packs it if it is new."""
    builder, kept, d = column.builder, call.pointer("kept"), call["d"]
    with builder.when(is_new & ~kept.exists()):
        builder.call(pack_kernel(layout), call.end(), d, block.count, block.rows, d, block.panels, staging)
        if not layout.unpacked:
            count = block.count * d
            _prefetch(block.rows + count, count.at_most(MOST_AHEAD // block.rows.kind.size))
    theirs = kept + (column // layout.width) * layout.size(d)
    return replace(
        block, panels=builder.at(kept.exists().select(theirs.address(), block.panels.address()), I8)
    )


def _store_values(
    sweep: Sweep, rows: Pointer, pitch: Value, repairs: Repairs, top: Value, left: Value
) -> None:
    """`repairs` knows the sweep's band from row `top`, and its block from column `left`."""
    shape, program = sweep.shape, sweep.printer.program
    with sweep.sites(EVERYTHING) as site, site.strips(program.partials) as strip:
        target = rows + strip.row * pitch
        for vector, value in enumerate(strip.values()):
            target[vector * shape.lanes] = value
        if program.tiling.doubt is not None:
            doubts = strip.doubts() & pitch.builder.first_bits(sweep.block.count)
            repairs.make(doubts.to(integers(shape.width)).view(BOOL), top + strip.row, left, target)
