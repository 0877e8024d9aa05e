"""Filling a part of a matrix by tiles."""

from __future__ import annotations

from functools import lru_cache, partial

from xpdist._engines.cpu.kernels.matrix.call import Part
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.fallback import Repairs
from xpdist._engines.cpu.kernels.tiles.loops import Ahead, Band, Block, Site, Sweep, either, shape_for
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout, pack_kernel
from xpdist._ir.nodes import Node
from xpdist._ir.tiling import total
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.values import I8, I32, Integer, LaneType, Pointer, Value, Variable, integers


@lru_cache(maxsize=256)
def tile_shape(program: Program) -> TileShape:
    """Narrow panels waste little at an edge, and those of long rows still fit in the cache."""
    return shape_for(program, 2 * program.lanes, 2)


@cached
def tiled_kernel(program: Program, result: LaneType) -> Kernel:
    """Also takes scratch for the band, for packing and for hazards."""
    builder, tiled, shape = Builder(program.machine, "tiled"), program.unguarded, tile_shape(program)
    part, planes, stats = (
        Part(builder, program, result),
        builder.pointer(program.element),
        builder.pointer(program.real),
    )
    panels, staging, hazards = builder.pointer(), builder.pointer(), builder.pointer(program.real)
    printer, d, layout = Printer(tiled, part.parameters), part.d, PanelLayout(tiled, shape.width)
    with part.each_batch() as (batch, x, out):
        band = Band(x, part.bottom - part.top, planes, stats)
        band.prepare(printer, d)
        repairs = Repairs(program, part.parameters, d, band, hazards)
        with part.each_block(batch) as (left, count, y):
            builder.call(pack_kernel(layout), part.parameters, d, count, y, d, panels, staging)
            block, diagonal = Block(y, d, count, panels), part.top + part.diagonal - left
            repairs.start(block)
            following, stop = part.following(batch, left)
            fetched = Variable(following)
            with Sweep(printer, shape, layout, d, band, block).sites(diagonal) as site:
                ahead = _worth_fetching(site, fetched, stop)
                corner = out + (left + site.column)
                _fill_tile(part, site, corner, site.top + diagonal - site.column, repairs, ahead)
            part.mirror(out, left, count)
    return builder.finish()


def _worth_fetching(site: Site, fetched: Variable, stop: Value) -> Ahead:
    """The next block up to `stop`, or else the band's next rows, for which a thin matrix would wait."""
    sweep, band, start, height = site.sweep, site.sweep.band, fetched.value, site.sweep.shape.height
    fetched.value = start + sweep.d * CACHE_LINE
    in_block, in_band = fetched.value <= stop, site.column.equals(0) & (site.top + 2 * height <= band.count)
    rows = band.rows + in_band.select(site.top + height, site.top) * sweep.d
    step = in_block.select(CACHE_LINE, in_band.select(height * band.rows.kind.size, 0))
    return Ahead(start.builder.at(in_block.select(start, rows.address()), I8), step)


def _fill_tile(part: Part, site: Site, corner: Pointer, start: Value, repairs: Repairs, ahead: Ahead) -> None:
    """Row r of the tile is written from column ``start + r``. `corner` is above it, in row 0 of out."""
    printer, shape, builder = site.sweep.printer, site.sweep.shape, part.builder
    program, lanes = printer.program, shape.lanes
    stop = (site.sweep.block.count - site.column).at_most(shape.width)
    rows = partial(part.each_line, corner, part.top + site.top, site.height)
    # The result is rarely in the cache, and can be on its way while the tile is computed.
    with builder.when(stop > lanes), rows() as (_, line):
        for offset in range(0, shape.width + 1, CACHE_LINE // part.result.size):
            (line + offset).prefetch()
    span = start.at_least(0).at_most(stop) // lanes, (stop + (lanes - 1)) // lanes
    tile, doubt = site.tile(span=span, ahead=ahead), program.tiling.doubt

    def finished(row: Value, vector: Integer, stats: dict[Node, Value]) -> list[Value]:
        """The values, and where they are in doubt if they ever are."""
        totals = {total(t): value.to(program.real) for t, value in enumerate(tile.totals(row, vector))}
        value, *masks = printer([program.tiling.value, *([] if doubt is None else [doubt])], stats | totals)
        return [each.splat(lanes) for each in (value.to(part.result), *masks)]

    done = Variable((start + shape.height <= 1) & stop.equals(shape.width))
    with builder.when(done.value):
        others = [site.column_stats(vector) for vector in range(shape.vectors)]
        doubts = Variable(builder.constant(0, integers(lanes)))
        with rows() as (row, line):
            own, masks = site.row_stats(site.top + row), []
            for place, stats in enumerate(others):
                line[place * lanes], *mask = finished(row, place, own | stats)
                masks += mask
            if masks:
                doubts.value |= either(masks).view(integers(lanes))
        done.value = ~(doubts.value.differs(0) & repairs.are_possible())
    with builder.when(~done.value), builder.loop(*span) as vector:
        column, stats = vector * lanes, site.column_stats(vector)
        present, skipped = builder.first_lanes(stop - column, lanes), (start - column).at_least(-shape.height)
        with rows() as (row, line):
            values, *masks = finished(row, vector, site.row_stats(site.top + row) | stats)
            wanted = present & (builder.lane_numbers(lanes) >= (skipped + row).to(I32))
            line.store(column, values, wanted)
            if masks:
                repairs.make(masks[0] & wanted, site.top + row, site.column + column, line + column)
