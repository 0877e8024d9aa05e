"""Fills a strip with the values of its pairs, from tiles."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall, Strip, StripScratch
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.fallback import LazyFallback
from xpdist._engines.cpu.kernels.tiles.loops import CorpusBlock, QueryBand, TileGrid, TileSite
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.tiles.panels import PanelLayout
from xpdist._engines.cpu.kernels.transpose import NO_TRIANGLE
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import I8, Pointer, Value, integers


class StripTiles(NamedTuple):
    """The `program` takes a corpus row and then a query, so to the tiles a block of the corpus is a band."""

    program: Program
    shape: TileShape
    features: int
    """How many a row has, if they are so few that their loop is unrolled, and otherwise 0."""

    @property
    def layout(self) -> PanelLayout:
        return PanelLayout(self.program.unguarded, self.shape.width)


@cached
def tiled_strip_kernel(tiles: StripTiles) -> Kernel:
    """Takes an `AggregateCall`, a `Strip`, its block's `QueryBand`, its queries with their panel, and more.

    For each element of the block that it reads, it prefetches `share` 256ths of one from `ahead`. It takes
    and returns `LazyFallback.in_band`, so that the strips of a block evaluate its guards only once.
    """
    program, shape, stored = tiles.program, tiles.shape, tiles.program.stored
    builder, real = Builder(program.machine, "tiled_strip"), program.real
    call, strip = RecordView(AggregateCall, builder.pointer()), Strip.declare(builder)
    rows, count = builder.pointer(stored), builder.integer()
    band = QueryBand(rows, count, builder.pointer(program.element), builder.pointer(real))
    (queries, panel, ahead, scratch), (share, guarded) = (
        builder.pointers(stored, I8, stored, real),
        builder.integers(2),
    )
    d, out = (
        builder.constant(tiles.features) if tiles.features else call["d"],
        StripScratch(scratch, shape.width),
    )
    block = CorpusBlock(queries, d, strip.last_lane, panel)
    fallback = LazyFallback(Printer(program, call.end()), d, band, out.guards)
    fallback.start(block)
    fallback.in_band.value = guarded
    grid = TileGrid(Printer(program.unguarded, call.end()), shape, tiles.layout, d, band, block)
    span = strip.first_lane // shape.lanes, (strip.last_lane + (shape.lanes - 1)) // shape.lanes
    if tiles.features:
        _store_values(grid.unrolled_site(tiles.features, strip.first, strip.last), span, out.values, fallback)
    else:
        step = (share * (shape.height * stored.size) + 255) >> 8
        with grid.sites(NO_TRIANGLE, (strip.first, strip.last)) as site:
            site.compute(1, span, ((ahead + (site.top * d * share >> 8)).cast(I8), step))
            _store_values(site, span, out.values, fallback)
    return builder.finish(fallback.in_band.value)


def _store_values(site: TileSite, span: tuple[Value, Value], out: Pointer, fallback: LazyFallback) -> None:
    """Runs the tile's epilogue for a span of its vectors."""
    builder, shape, tiling = out.builder, site.shape, site.program.tiling
    roots, lanes = [root for root in (tiling.value, tiling.recompute) if root], shape.lanes
    with builder.loop(*span) as vector:
        theirs, corner = site.corpus_scalars(vector), out + (site.top * shape.width + vector * lanes)

        def epilogue(row: Value) -> list[Value]:
            known = site.query_scalars(site.top + row) | theirs | site.reduced(row, vector)
            return [each.splat(lanes) for each in site.printer(roots, known)]

        flagged = builder.variable(0, integers(site.program.real.bits), lanes)
        with builder.loop(0, site.height) as row:
            corner[row * shape.width], *flags = epilogue(row)
            if flags:
                flagged.value |= -flags[0].to(flagged.value.kind)
        if tiling.recompute is not None:
            present = builder.first_lanes(site.grid.block.count - vector * lanes, lanes)
            is_flagged = ((flagged.value < 0) & present).any() & fallback.is_possible()
            with builder.when(is_flagged, rarely=True), builder.loop(0, site.height) as row:
                wanted = epilogue(row)[1] & present
                fallback.recompute(wanted, site.top + row, vector * lanes, corner + row * shape.width)
