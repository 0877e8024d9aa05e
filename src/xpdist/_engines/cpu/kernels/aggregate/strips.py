"""Fills a strip with the values of its pairs, from tiles or pair by pair."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall, Strip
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


@cached
def tiled_strip_kernel(program: Program, shape: TileShape) -> Kernel:
    """The `program` takes a corpus row and then a query, so to the tiles a block of the corpus is their band.

    For each element of the block that it reads, the kernel prefetches `share` 256ths of one from `ahead`.
    """
    builder, real, unguarded = Builder(program.machine, "tiled_strip"), program.real, program.unguarded
    call, strip = RecordView(AggregateCall, builder.pointer()), Strip.declare(builder)
    (rows, queries, ahead), (count, share) = builder.pointers(*[program.stored] * 3), builder.integers(2)
    vectors, scalars, panel, guards, out = builder.pointers(program.element, real, I8, real, real)
    d, band = call["d"], QueryBand(rows, count, vectors, scalars)
    block = CorpusBlock(queries, d, strip.last_lane, panel)
    fallback = LazyFallback(Printer(program, call.end()), d, band, guards)
    fallback.start(block)
    grid = TileGrid(
        Printer(unguarded, call.end()), shape, PanelLayout(unguarded, shape.width), d, band, block
    )
    span = strip.first_lane // shape.lanes, (strip.last_lane + (shape.lanes - 1)) // shape.lanes
    step = (share * (shape.height * program.stored.size) + 255) >> 8
    with grid.sites(NO_TRIANGLE, (strip.first, strip.last)) as site:
        site.compute(1, span, ((ahead + (site.top * d * share >> 8)).cast(I8), step))
        with builder.loop(*span) as vector:
            _store_vector(site, vector, out + vector * shape.lanes, fallback)
    return builder.finish()


def _store_vector(site: TileSite, vector: Value, out: Pointer, fallback: LazyFallback) -> None:
    """Runs the epilogue of one vector of queries with each row of the tile."""
    builder, (lanes, width), tiling = (
        vector.builder,
        (site.shape.lanes, site.shape.width),
        site.program.tiling,
    )
    roots, theirs = [root for root in (tiling.value, tiling.recompute) if root], site.corpus_scalars(vector)

    def epilogue(row: Value) -> list[Value]:
        known = site.query_scalars(site.top + row) | theirs | site.reduced(row, vector)
        return [each.splat(lanes) for each in site.printer(roots, known)]

    flagged = builder.variable(0, integers(site.program.real.bits), lanes)
    with builder.loop(0, site.height) as row:
        out[(site.top + row) * width], *flags = epilogue(row)
        if flags:
            flagged.value = flags[0].select(-1, flagged.value)
    if tiling.recompute is not None:
        present = builder.first_lanes(site.grid.block.count - vector * lanes, lanes)
        with (
            builder.when(((flagged.value < 0) & present).any(), rarely=True),
            builder.loop(0, site.height) as row,
        ):
            target = out + (site.top + row) * width
            fallback.recompute(epilogue(row)[1] & present, site.top + row, vector * lanes, target)
