"""Searches by storing all values of a band of queries, and then selecting the results from them.

For a short corpus or few queries this beats streaming, which pays for every early candidate.
"""

from __future__ import annotations

from xpdist._engines.cpu.kernels.pair_groups import prologue_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.filters import FilterFields
from xpdist._engines.cpu.kernels.search.selection import row_pitch, selection_kernel
from xpdist._engines.cpu.kernels.single_pair import INTERLEAVED, interleaved_score_kernel, score_kernel
from xpdist._engines.cpu.kernels.tiles.fallback import LazyFallback
from xpdist._engines.cpu.kernels.tiles.loops import CorpusBlock, QueryBand, TileGrid
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._engines.cpu.kernels.tiles.unpacked import Prefetcher
from xpdist._engines.cpu.kernels.transpose import NO_TRIANGLE
from xpdist._ir.tiling import Side
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.records import RecordView, record
from xpdist._llvm.values import BOOL, I8, I64, Pointer, Value, integers

L1_BYTES, L2_BYTES = 2**14, 2**19
"""How much data is assumed to stay in each level of the cache."""
# Without tiles, a band has at most this many queries, and they share this many bytes of rows at a time.
MAX_PAIRWISE_BAND, SHARED_BYTES = 8, 2**11
# At most this many bytes of rows are prefetched ahead of packing them.
MAX_PREFETCH_BYTES = 2**15


@record
class MaterialiseCall(FilterFields):
    """The first argument of a materialising kernel. The formula's parameters follow it in memory."""

    x: int
    y: int
    values: int
    indices: int
    panels: int
    """The panels of the whole corpus, or null."""
    quantiser: int
    """What `encode_kernel` takes, if the panels hold int8 codes."""
    gave_up: int
    """The address of an integer by which a task whose prefilter gives up stops the others."""
    counts: int
    radii: int
    """A radius search has a radius for each query, and writes its number of hits to `counts`."""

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
    """Takes a `MaterialiseCall`, ranges of batches, queries and columns, its first result row, and scratch.

    The scratch is for a band's values and `selection_kernel`, and with `tiles` also for a `QueryBand`,
    `pack_kernel` and `LazyFallback`. A task of a single band needs room for only one panel.
    `within` a radius, each query's hits directly follow those of the query before.
    """
    builder, real = Builder(program.machine, "materialise"), program.real
    call = RecordView(MaterialiseCall, builder.pointer())
    first_batch, last_batch, top, bottom, left, right, first_list = builder.integers(7)
    rows, workspace, vectors, scalars = builder.pointers(real, I8, program.element, real)
    panels, staging, guards = builder.pointers(I8, I8, real)
    d, k, m, height = call["d"], call["k"], right - left, call["band_rows"]
    with builder.loop(first_batch, last_batch) as batch:
        x = call.pointer("x", program.for_queries.stored) + batch * call["x_batch_step"]
        y = call.pointer("y", program.stored) + (batch * call["y_batch_step"] + left * d)
        queries = QueryBand(x + top * d, bottom - top, vectors, scalars)
        fallback = LazyFallback(Printer(program, call.end()), d, queries, guards)
        fallback.start(CorpusBlock(y, d, m, panels))
        place = builder.variable((first_list + batch * call["n"] + top) * k)
        with builder.loop(top, bottom, height) as first:
            band = QueryBand(x + first * d, (bottom - first).at_most(height), vectors, scalars)
            if tiles is None:
                _score_pairs(program, call, band, y, m, rows)
            else:
                printer, (layout, shape) = Printer(program.unguarded, call.end()), tiles
                band.run_prologue(printer, d)
                with builder.loop(0, m, shape.width) as column:
                    own = panels + (bottom - top > height).select(column // shape.width, 0) * layout.size(d)
                    block = CorpusBlock(y + column * d, d, (m - column).at_most(shape.width), own)
                    block = _with_panel(call, layout, block, left + column, first.equals(top), staging)
                    ahead = _next_rows(band, bottom - first, block, column, m, first.equals(top))
                    grid = TileGrid(printer, shape, layout, d, band, block, ahead)
                    diagonal = call["diagonal"] + (first - left - column)
                    _store_values(grid, rows + column, row_pitch(m), fallback, first - top, column, diagonal)
            out = call.pointer("values", real) + place.value, call.pointer("indices", I64) + place.value
            given = call.base, batch, first, band.count, left, m, call["radii"] if within else k
            select = selection_kernel(program.machine, real, filtered, within)
            counts = call.pointer("counts", I64)
            place.value += builder.call(select, *given, rows, workspace, *out, counts + first)
    return builder.finish()


def _prefetch(rows: Pointer, count: Value) -> None:
    """A few queries consume rows faster than the hardware prefetcher supplies them."""
    with count.builder.loop(0, count, CACHE_LINE // rows.kind.size) as place:
        (rows + place).prefetch()


def _next_rows(
    band: QueryBand, n: Value, block: CorpusBlock, column: Value, m: Value, is_new: Value
) -> Prefetcher:
    """Prefetches the next panel's rows if they are cold, and else a share of the next of the n queries."""
    following, d = (m - column - block.count).at_most(block.count), block.step
    is_cold = (following > 0) & (is_new | (m * d > L2_BYTES // block.rows.kind.size))
    share = (n - band.count).at_most(band.count) * d // m
    rows, queries = block.rows + block.count * d, band.rows + (band.count * d + column * share)
    size = is_cold.select(following * d * rows.kind.size, share * block.count * queries.kind.size)
    return Prefetcher(is_cold.select_pointer(rows, queries).cast(I8), size)


def _score_pairs(
    program: Program, call: RecordView, band: QueryBand, y: Pointer, m: Value, rows: Pointer
) -> None:
    """Scores the whole band against a few corpus rows at a time, so those are read from memory once."""
    builder, d, reductions = m.builder, call["d"], program.row_reductions
    step = ((d + SHARED_BYTES // program.stored.size) // d).rounded_up(INTERLEAVED)
    share = (step * d) // band.count + 1
    known = builder.stack(program.real, MAX_PAIRWISE_BAND * len(reductions))
    # Interleaving pays if rows fill whole vectors, and a term is too cheap to hide an addition's latency.
    interleaves = program.partials == program.lanes and program.term_cost <= 12
    if interleaves and reductions:
        arguments = call.end(), d, band.count, band.rows, d, None, None, known, MAX_PAIRWISE_BAND
        builder.call(prologue_kernel(program.for_queries, Side((), reductions)), *arguments)
    score = interleaved_score_kernel(program, True) if interleaves else score_kernel(program)
    with builder.loop(0, m, step) as column:
        some, count = y + column * d, (m - column).at_most(step)
        with builder.loop(0, band.count) as row:
            _prefetch(some + (step * d + row * share), share)
            pairs = band.rows + row * d, 0, None, some, d, None, rows + (row * row_pitch(m) + column), 1
            given = (known + row, MAX_PAIRWISE_BAND) if interleaves else ()
            builder.call(score, call.end(), d, count, *pairs, *given)


def _with_panel(
    call: RecordView, layout: PanelLayout, block: CorpusBlock, column: Value, is_new: Value, staging: Pointer
) -> CorpusBlock:
    """Takes the block's one panel from those of the whole corpus, or else packs it if it is new."""
    builder, whole, d = column.builder, call.pointer("panels"), call["d"]
    with builder.when(is_new & ~whole.exists()):
        builder.call(pack_kernel(layout), call.end(), d, block.count, block.rows, d, block.panels, staging)
        if not layout.unpacked:
            count = block.count * d
            _prefetch(block.rows + count, count.at_most(MAX_PREFETCH_BYTES // block.rows.kind.size))
    panel = whole.exists().select_pointer(whole + (column // layout.width) * layout.size(d), block.panels)
    return CorpusBlock(block.rows, block.step, block.count, panel)


def _store_values(
    grid: TileGrid,
    rows: Pointer,
    pitch: Value,
    fallback: LazyFallback,
    top: Value,
    left: Value,
    diagonal: Value,
) -> None:
    """Stores the grid's values. For the `fallback`, the grid starts at row `top` and column `left`.

    A row is flagged against itself, but the pairs on the excluded `diagonal` are not worth recomputing.
    """
    with grid.sites(NO_TRIANGLE) as site, site.rows() as row:
        target = rows + row.row * pitch
        for vector, value in enumerate(row.values()):
            target[vector * grid.shape.lanes] = value
        if site.program.tiling.recompute is not None:
            flags = row.flags() & pitch.builder.first_bits(grid.block.count)
            with pitch.builder.when(flags.differs(0), rarely=True):
                own = row.row + diagonal
                flags &= pitch.builder.first_bits(own) | ~pitch.builder.first_bits(own + 1)
                fallback.recompute(
                    flags.to(integers(grid.shape.width)).view(BOOL), top + row.row, left, target
                )
