"""Fills one task's rectangle of a matrix with tiles. All but small or thin matrices go this way."""

from __future__ import annotations

from functools import lru_cache, partial

from xpdist._engines.cpu.kernels.matrix.call import MatrixTask
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.fallback import LazyFallback
from xpdist._engines.cpu.kernels.tiles.loops import (
    CorpusBlock,
    QueryBand,
    TileGrid,
    TileSite,
    either,
    shape_for,
)
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._ir.nodes import Node
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.values import I8, I32, Integer, LaneType, Pointer, Value, Variable, integers


@lru_cache(maxsize=256)
def tile_shape(program: Program, columns: int = 2**31) -> TileShape:
    """Matrices use narrow panels, which waste little at an edge and fit in the cache even for long rows."""
    shape, tiling = shape_for(program, columns, 2), program.tiling
    # A plain product or squared difference needs only one register besides its operands and sums.
    is_lean = tiling.geometry and not tiling.weight and program.machine.has_fma and not program.graph.packed
    return shape._replace(height=max(shape.height, 6)) if is_lean else shape


@cached
def tiled_kernel(program: Program, result: LaneType) -> Kernel:
    """Takes a `MatrixTask`, then scratch for a `QueryBand`, for `pack_kernel` and for `LazyFallback`."""
    builder, unguarded, shape = Builder(program.machine, "tiled"), program.unguarded, tile_shape(program)
    task, real = MatrixTask(builder, program, result), program.real
    vectors, scalars, panels, staging, guards = builder.pointers(program.element, real, I8, I8, real)
    printer, d, layout = Printer(unguarded, task.parameters), task.d, PanelLayout(unguarded, shape.width)
    with task.each_batch() as (batch, x, out):
        band = QueryBand(x, task.bottom - task.top, vectors, scalars)
        band.run_prologue(printer, d)
        fallback = LazyFallback(Printer(program, task.parameters), d, band, guards)
        with task.each_block(batch) as (left, count, y):
            builder.call(pack_kernel(layout), task.parameters, d, count, y, d, panels, staging)
            block, diagonal = CorpusBlock(y, d, count, panels), task.top + task.diagonal - left
            fallback.start(block)
            following, stop = task.following(batch, left)
            fetched = Variable(following)
            with TileGrid(printer, shape, layout, d, band, block).sites(diagonal) as site:
                prefetch, corner = _next_prefetch(site, fetched, stop), out + (left + site.column)
                _fill_tile(task, site, corner, site.top + diagonal - site.column, fallback, prefetch)
            task.mirror(out, left, count)
    return builder.finish()


def _next_prefetch(site: TileSite, fetched: Variable, stop: Value) -> tuple[Pointer, Value]:
    """Chooses more of the next block, up to `stop`, or else the next queries, which a thin matrix awaits."""
    d, band, start, height = site.grid.d, site.grid.band, fetched.value, site.shape.height
    fetched.value = start + d * CACHE_LINE
    in_block, in_band = fetched.value <= stop, site.column.equals(0) & (site.top + 2 * height <= band.count)
    rows = band.rows + in_band.select(site.top + height, site.top) * d
    step = in_block.select(CACHE_LINE, in_band.select(height * band.rows.kind.size, 0))
    return start.builder.at(in_block.select(start, rows.address()), I8), step


def _fill_tile(
    task: MatrixTask,
    site: TileSite,
    corner: Pointer,
    start: Value,
    fallback: LazyFallback,
    prefetch: tuple[Pointer, Value],
) -> None:
    """Writes row r of the tile from column ``start + r``. `corner` is the tile's column in output row 0."""
    builder, shape, lanes, tiling = task.builder, site.shape, site.shape.lanes, site.program.tiling
    stop = (site.grid.block.count - site.column).at_most(shape.width)
    rows = partial(task.each_line, corner, task.top + site.top, site.height)
    # The result is rarely in the cache, and can be on its way while the tile is computed.
    with builder.when(stop > lanes), rows() as (_, line):
        for offset in range(0, shape.width + 1, CACHE_LINE // task.result.size):
            (line + offset).prefetch()
    span = start.at_least(0).at_most(stop) // lanes, (stop + (lanes - 1)) // lanes
    site.compute(1, span, prefetch)

    def epilogue(row: Value, vector: Integer, scalars: dict[Node, Value]) -> list[Value]:
        """Returns the values, followed by their recompute flags if the formula has any."""
        roots = [root for root in (tiling.value, tiling.recompute) if root is not None]
        value, *flags = site.printer(roots, scalars | site.reduced(row, vector))
        return [each.splat(lanes) for each in (value.to(task.result), *flags)]

    # A whole tile is stored without masks. An edge tile, or one with a flag, takes the second loop.
    done = Variable((start + shape.height <= 1) & stop.equals(shape.width))
    with builder.when(done.value):
        theirs = [site.corpus_scalars(vector) for vector in range(shape.vectors)]
        flagged = builder.variable(0, integers(lanes))
        with rows() as (row, line):
            own, flags = site.query_scalars(site.top + row), []
            for place, scalars in enumerate(theirs):
                line[place * lanes], *flag = epilogue(row, place, own | scalars)
                flags += flag
            if flags:
                flagged.value |= either(flags).view(integers(lanes))
        done.value = ~(flagged.value.differs(0) & fallback.is_possible())
    with builder.when(~done.value), builder.loop(*span) as vector:
        column, scalars = vector * lanes, site.corpus_scalars(vector)
        present, skipped = builder.first_lanes(stop - column, lanes), (start - column).at_least(-shape.height)
        with rows() as (row, line):
            values, *flags = epilogue(row, vector, site.query_scalars(site.top + row) | scalars)
            wanted = present & (builder.lane_numbers(lanes) >= (skipped + row).to(I32))
            line.store(column, values, wanted)
            if flags:
                fallback.recompute(flags[0] & wanted, site.top + row, site.column + column, line + column)
