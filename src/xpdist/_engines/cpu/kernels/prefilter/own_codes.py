"""Eight-bit rows as their own codes. A few queries read them in place, and more transpose a block first.

A row's code is the row less the quantiser's centre. Its bytes are multiplied as signed ones, so a tile's
products lack a term that depends only on the query, which `query_shift` gives.
"""

from __future__ import annotations

from xpdist._engines.cpu.kernels.prefilter.products import (
    PREFETCHED_BYTES,
    RowCodes,
    TransposedCodes,
    query_offset,
)
from xpdist._engines.cpu.kernels.printer import SUM
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.tiles.loops import CorpusBlock
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.kernels.transpose import transposed
from xpdist._engines.stored_codes import PANEL_ROWS
from xpdist._ir.nodes import walk
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.values import I8, I32, Pointer, Value

# A tile of at most this many queries reads the rows in place.
IN_PLACE_HEIGHT = 2
# Transposing the last panel may write this many bytes beyond it.
OVERRUN = 4 * PANEL_ROWS * PANEL_ROWS


def has_own_codes(program: Program) -> bool:
    """Returns whether the rows have eight bits, and the measure at most scales each one as a whole."""
    if program.corpus_dtype is None or program.stored.bits != 8 or program.tiling.weight is not None:
        return False
    steps = walk(program.tiling.b.vectors, program.row_reductions)
    return all(step.op in ("row", "mul", "add") for step in steps if step.wide)


def sign_offset(program: Program) -> int:
    """Returns what is taken off the bytes of a row to make them signed."""
    return 128 * (program.corpus_dtype == "uint8")


def query_shift(program: Program, code: Pointer, centre: Pointer, d: Value) -> Value:
    """Returns the product of a query's code and its offset with a row's code less its signed bytes."""
    builder, lanes = d.builder, program.machine.vector_bytes // 4
    total = builder.variable(0, I32, lanes)
    for at, mask in builder.vectors(0, d, lanes):
        levels = code.cast(I8).load(at, lanes, mask).to(I32, signed=not query_offset(program.machine))
        total.value += levels * (sign_offset(program) - centre.load(at, lanes, mask).to(I32))
    return SUM.merge_lanes(total.value)


def of_block(
    program: Program, shape: TileShape, d: Value, block: CorpusBlock, last: Value, staging: Pointer
) -> RowCodes | TransposedCodes:
    """Returns the block's rows as tiles of that shape read them. Its rows up to number `last` may be read."""
    offset, words = sign_offset(program), (d + 3) >> 2
    if shape.height <= IN_PLACE_HEIGHT:
        return RowCodes(block.rows.cast(I8), block.step, block.count, d, offset)
    d.builder.call(
        _panels_kernel(program.machine, offset), block.rows, block.step, d, block.count, last, staging
    )
    return TransposedCodes(staging.cast(I32), words, words)


@cached
def _panels_kernel(machine: Machine, offset: int) -> Kernel:
    """Transposes `count` rows that are `step` apart into panels of codes, less the `sign_offset`.

    It reads no further than the end of row number `last`, which may come after those.
    """
    builder, size = Builder(machine, "own_panels"), machine.vector_bytes
    rows, (step, d, count, last), panels = builder.pointer(), builder.integers(4), builder.pointer(I32)
    lanes, words, spare = size // 4, (d + 3) >> 2, builder.stack(I8, size * size // 4)
    with builder.loop(0, count, lanes) as first:
        group, target = rows + first * step, panels + ((first & -PANEL_ROWS) * words + first % PANEL_ROWS)
        sources = [group + (count - 1 - first).at_most(row) * step for row in range(lanes)]
        for at, mask in builder.vectors(0, d, size):
            for line in range(0, lanes * size, CACHE_LINE):
                (group + (at * lanes + (PREFETCHED_BYTES + line))).prefetch()
            starts = [source + at for source in sources]
            if mask is not None:
                # A masked load of bytes is slow, so the end of a row is read with any row after it.
                is_near_end = (first + (lanes - 1)) * step + (at + size) > last * step + d
                with builder.when(is_near_end), builder.loop(0, lanes) as row, builder.loop(at, d) as place:
                    spare[row * size + place - at] = group[(count - 1 - first).at_most(row) * step + place]
                starts = [is_near_end.select_pointer(spare + row * size, s) for row, s in enumerate(starts)]
            square = [start.load(0, size) ^ -offset for start in starts]
            square = square if mask is None else [mask.select(codes, 0) for codes in square]
            for word, codes in enumerate(transposed([codes.view(I32) for codes in square])):
                target.store(((at >> 2) + word) * PANEL_ROWS, codes)
    return builder.finish()
