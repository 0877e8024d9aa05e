"""Searching by computing every value of a few queries at a time, and then picking the best of them."""

from __future__ import annotations

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.native import Kernel, cached
from xpdist._engines.cpu.jit.records import Fields, record
from xpdist._engines.cpu.jit.values import I64, Pointer, Value
from xpdist._engines.cpu.kernels.panels import EVERYTHING, Panels, pack_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.rows import score_kernel
from xpdist._engines.cpu.kernels.selection import row_pitch, selection_kernel
from xpdist._engines.cpu.kernels.state import Filters
from xpdist._engines.cpu.kernels.sweep import Band, Block, Sweep
from xpdist._engines.cpu.kernels.tile import Shape


@record
class BriefCall(Filters):
    """The program's parameters follow it."""

    x: int
    y: int
    values: int
    indices: int
    kept: int
    """The panels of the whole corpus, or null."""
    settings: int
    """Those of `encode_kernel`, if the panels hold codes."""

    x_batch_step: int
    y_batch_step: int
    n: int
    d: int
    k: int
    band_rows: int


@cached
def brief_kernel(program: Program, shape: Shape | None, filtered: bool) -> Kernel:
    """Takes a `BriefCall`, ranges of batches, queries and columns, the number of its first list, and scratch.

    That is for a band's values, for `selection_kernel`, and with a `shape` for the band's planes and stats,
    the panels and their staging. One band needs only one panel at a time. Without it, pairs go one by one.
    """
    builder, real = Builder(program.machine, "brief"), program.real
    call = Fields(BriefCall, builder.pointer())
    first_batch, last_batch, top, bottom, left, right, first_list = builder.integers(7)
    rows, workspace = builder.pointer(real), builder.pointer()
    planes, stats = builder.pointer(program.element), builder.pointer(real)
    panels, staging = builder.pointer(), builder.pointer()
    printer, d, k, m, height = (
        Printer(program, call.end()),
        call["d"],
        call["k"],
        right - left,
        call["band_rows"],
    )
    with builder.loop(first_batch, last_batch) as batch, builder.loop(top, bottom, height) as first:
        x, y = (call.pointer(name, program.stored) + batch * call[f"{name}_batch_step"] for name in "xy")
        band, y = Band(x + first * d, (bottom - first).at_most(height), planes, stats), y + left * d
        if shape is None:
            with builder.loop(0, band.count) as row:
                pairs = band.rows + row * d, 0, None, y, d, None
                target = rows + row * row_pitch(m)
                builder.call(score_kernel(program), printer.parameters, d, m, *pairs, target, 1)
        else:
            layout, kept = Panels(program, shape.width), call.pointer("kept")
            band.prepare(printer, d)
            with builder.loop(0, m, shape.width) as column:
                some, count = y + column * d, (m - column).at_most(shape.width)
                own = panels + (bottom - top > height).select(column // shape.width, 0) * layout.size(d)
                with builder.when(first.equals(top) & ~kept.exists()):
                    builder.call(pack_kernel(layout), printer.parameters, d, count, some, d, own, staging)
                theirs = kept + ((left + column) // shape.width) * layout.size(d)
                panel = builder.at(kept.exists().select(theirs.address(), own.address()), own.kind)
                sweep = Sweep(printer, shape, layout, d, band, Block(some, d, count, panel))
                _store_values(sweep, rows + column, row_pitch(m))
        place = (first_list + batch * call["n"] + first) * k
        lists = call.pointer("values", real) + place, call.pointer("indices", I64) + place
        select = selection_kernel(program.machine, real, filtered)
        builder.call(select, call.base, batch, first, band.count, left, m, k, rows, workspace, *lists)
    return builder.finish()


def _store_values(sweep: Sweep, rows: Pointer, pitch: Value) -> None:
    with sweep.sites(EVERYTHING) as site, site.strips(sweep.printer.program.strands) as strip:
        target = rows + strip.row * pitch
        for vector, value in enumerate(strip.values()):
            target[vector * sweep.shape.lanes] = value
        strip.repair(strip.doubts() & pitch.builder.first_bits(sweep.block.count), target)
