"""Searching by computing every value of a few queries at a time, and then picking the best of them."""

from __future__ import annotations

from dataclasses import replace

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.native import Kernel, cached
from xpdist._engines.cpu.jit.records import Fields, record
from xpdist._engines.cpu.jit.values import BOOL, I8, I64, Pointer, Value, integers
from xpdist._engines.cpu.kernels.panels import EVERYTHING, Panels, pack_kernel
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.repairs import Repairs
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
    the panels, their staging and `Repairs`. A single band needs only one panel at a time.
    """
    builder, real = Builder(program.machine, "brief"), program.real
    call = Fields(BriefCall, builder.pointer())
    first_batch, last_batch, top, bottom, left, right, first_list = builder.integers(7)
    rows, workspace, planes, stats = map(builder.pointer, (real, I8, program.element, real))
    panels, staging, hazards = map(builder.pointer, (I8, I8, real))
    d, k, m, height = call["d"], call["k"], right - left, call["band_rows"]
    with builder.loop(first_batch, last_batch) as batch:
        x, y = (call.pointer(name, program.stored) + batch * call[f"{name}_batch_step"] for name in "xy")
        y += left * d
        repairs = Repairs(program, call.end(), d, Band(x + top * d, bottom - top, planes, stats), hazards)
        repairs.start(Block(y, d, m, panels))
        with builder.loop(top, bottom, height) as first:
            band = Band(x + first * d, (bottom - first).at_most(height), planes, stats)
            if shape is None:
                with builder.loop(0, band.count) as row:
                    pairs, target = (band.rows + row * d, 0, None, y, d, None), rows + row * row_pitch(m)
                    builder.call(score_kernel(program), call.end(), d, m, *pairs, target, 1)
            else:
                printer, layout = (
                    Printer(program.unguarded, call.end()),
                    Panels(program.unguarded, shape.width),
                )
                band.prepare(printer, d)
                with builder.loop(0, m, shape.width) as column:
                    own = panels + (bottom - top > height).select(column // shape.width, 0) * layout.size(d)
                    block = Block(y + column * d, d, (m - column).at_most(shape.width), own)
                    block = _with_panel(call, layout, block, left + column, first.equals(top), staging)
                    sweep = Sweep(printer, shape, layout, d, band, block)
                    _store_values(sweep, rows + column, row_pitch(m), repairs, first - top, column)
            place = (first_list + batch * call["n"] + first) * k
            lists = call.pointer("values", real) + place, call.pointer("indices", I64) + place
            select = selection_kernel(program.machine, real, filtered)
            builder.call(select, call.base, batch, first, band.count, left, m, k, rows, workspace, *lists)
    return builder.finish()


def _with_panel(
    call: Fields, layout: Panels, block: Block, column: Value, is_new: Value, staging: Pointer
) -> Block:
    """Takes the panel from those that are kept, or else packs it if it is new."""
    builder, kept, d = column.builder, call.pointer("kept"), call["d"]
    with builder.when(is_new & ~kept.exists()):
        builder.call(pack_kernel(layout), call.end(), d, block.count, block.rows, d, block.panels, staging)
    theirs = kept + (column // layout.width) * layout.size(d)
    return replace(
        block, panels=builder.at(kept.exists().select(theirs.address(), block.panels.address()), I8)
    )


def _store_values(
    sweep: Sweep, rows: Pointer, pitch: Value, repairs: Repairs, top: Value, left: Value
) -> None:
    """`repairs` knows the sweep's band from row `top`, and its block from column `left`."""
    shape, program = sweep.shape, sweep.printer.program
    with sweep.sites(EVERYTHING) as site, site.strips(program.strands) as strip:
        target = rows + strip.row * pitch
        for vector, value in enumerate(strip.values()):
            target[vector * shape.lanes] = value
        if program.tiling.doubt is not None:
            doubts = strip.doubts() & pitch.builder.first_bits(sweep.block.count)
            repairs.make(doubts.to(integers(shape.width)).view(BOOL), top + strip.row, left, target)
