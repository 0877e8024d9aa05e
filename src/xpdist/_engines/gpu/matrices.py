"""Matrices, square or condensed, in blocks that fit in the scratch. Nothing here waits for the GPU."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from xpdist._base.arrays import Array
from xpdist._base.spans import broadcast_window, ceil_div, length, spans
from xpdist._engines.gpu import methods, operands, shapes
from xpdist._engines.gpu.codegen.forward import needs_only_accumulator, pair_functions, tile_functions
from xpdist._engines.gpu.codegen.unpacked import unpacked_functions
from xpdist._engines.gpu.compiling import Tiles
from xpdist._engines.gpu.kernels import (
    epilogues,
    error_bounds,
    fallback,
    pairwise,
    simt,
    squareform,
    tensor_cores,
    unpacked,
)
from xpdist._engines.gpu.kernels.arguments import MatrixOutput, RecomputeFlags
from xpdist._engines.gpu.shapes import round_up
from xpdist._engines.gpu.work import Work, batches_of, rows_of
from xpdist._ir.tiling import Tiling

FLAG_GROUP: int = epilogues.FLAG_GROUP.value
# Blocks start at multiples of this, which every tile divides.
GRAIN = 512
# A launch stays within the limit of a grid, and short enough to be interrupted after.
MOST_PAIRS = 2**30
MOST_TILED_PAIRS = 2**36
STRAIGHT_BLOCK = 32


@dataclass(frozen=True)
class Block:
    """Some rows against some others, and where their values go."""

    x: Array
    y: Array
    target: MatrixOutput
    upper: bool
    """Whether only pairs from the diagonal upwards are wanted."""
    condensed: bool


def fill(work: Work, x: Array, y: Array, out: Array, *, symmetric: bool, condensed: bool) -> None:
    """Writes all values to `out`. If they are `symmetric` or `condensed`, `y` is `x`."""
    batches, n, m = batches_of(x, y), x.shape[1], y.shape[1]
    method = methods.for_matrix(work, batches, n, m)
    steps = None if method == "pairs" else _steps(work, method, batches, n, m)
    stride, upper = math.prod(out.shape[1:]), symmetric or condensed
    if steps is None:
        _one_by_one(work, Block(x, y, MatrixOutput(out, stride, m, 0, 0), symmetric, condensed))
        work.job.advance(batches * stride)
        return
    compute = {"straight": _straight, "fold": _by_fold, "products": _by_products}[method]
    for some in spans(batches, steps[0]):
        left, right, part = x, y, out
        if length(some) < batches:
            left, right, part = broadcast_window(x, some), broadcast_window(y, some), out[some]
        for rows in spans(n, steps[1]):
            top = _rows_in(left, rows)
            for columns in spans(m, steps[2], rows.start if upper else 0):
                others = top if x is y and rows == columns else _rows_in(right, columns)
                target = MatrixOutput(part, stride, m, rows.start, columns.start)
                compute(work, Block(top, others, target, upper, condensed))
            work.job.advance(length(some) * (stride * rows.stop // n - stride * rows.start // n))
    if symmetric:
        programs, settings = shapes.triangle_tiles(batches, n)
        work.launch(squareform.mirror, programs, out, n, **settings)


def _rows_in(array: Array, rows: slice) -> Array:
    return array if length(rows) == array.shape[1] else array[:, rows]


def _steps(work: Work, method: methods.Method, batches: int, n: int, m: int) -> tuple[int, int, int] | None:
    """The batches, rows and columns of a block, or None if not even the smallest fits."""
    tiling, room = work.graph.tiling, work.job.max_memory
    assert tiling is not None
    row_bytes = 0 if work.graph.packed else operands.panel_bytes(work, tiling)
    if method == "products":
        row_bytes += operands.product_bytes(work, tiling, work.job.item_bytes)

    def together(rows: int, columns: int) -> int:
        rows, columns = round_up(rows, GRAIN), round_up(columns, GRAIN)
        size, most = (
            (rows + columns + 1) * row_bytes + rows * columns // 8,
            MOST_TILED_PAIRS // (rows * columns),
        )
        return most if method == "straight" else min(room // size, most)

    side = max(n, m)
    while not together(min(n, side), min(m, side)):
        if side <= GRAIN:
            return None
        side = round_up(side // 2, GRAIN)
    return (together(n, m), n, m) if side == max(n, m) else (1, side, side)


def _one_by_one(work: Work, block: Block) -> None:
    x, y = rows_of(block.x), rows_of(block.y)
    for some in spans(batches_of(block.x, block.y) * x.size * y.size, MOST_PAIRS):
        arguments = x, y, block.target, some.start, some.stop
        work.launch_pairs(
            pairwise.pairwise_matrix,
            length(some),
            *arguments,
            SYMMETRIC=block.upper,
            CONDENSED=block.condensed,
        )


def _layout(work: Work, block: Block) -> dict[str, Any]:
    vector = 16 // work.job.item_bytes
    aligned = not block.condensed and block.target.width % vector == 0
    return {"UPPER": block.upper, "CONDENSED": block.condensed, "ALIGNED": vector if aligned else 1}


def _no_doubts(work: Work, block: Block) -> RecomputeFlags:
    words = round_up(block.y.shape[1], FLAG_GROUP) // 32
    bits = work.empty((batches_of(block.x, block.y), block.x.shape[1], words), "int32")
    return RecomputeFlags(bits, words, work.full((2,), 0, "int32"))


def _tile_count(block: Block, rows: int, columns: int) -> int:
    return (
        batches_of(block.x, block.y) * ceil_div(block.x.shape[1], rows) * ceil_div(block.y.shape[1], columns)
    )


def _straight(work: Work, block: Block) -> None:
    assert work.graph.tiling is not None
    shape = shapes.straight_shape(work.graph.tiling, work.job.item_bytes, block.x.shape[1], block.y.shape[1])
    sides, vector = (shape.held, shape.spread), work.row_settings["VECTOR"]
    # Sums over single rows are running sums too, and their errors add to that of the pair's.
    features = (
        None if work.d <= STRAIGHT_BLOCK else max(STRAIGHT_BLOCK, shapes.power_of_two(math.isqrt(work.d)))
    )
    work.launch(
        unpacked.unpacked_matrix,
        _tile_count(block, *(sides[::-1] if shape.tall else sides)),
        *(rows_of(block.x), rows_of(block.y), block.target, work.d, features, work.parameters),
        UNPACKED=unpacked_functions(work.graph, vector, max(shape.unroll // vector, 1), features is not None),
        SHAPE=shape,
        num_warps=1,
        **_layout(work, block),
    )


def _by_fold(work: Work, block: Block, estimated: RecomputeFlags | None = None) -> None:
    """The whole block, or only its tiles in which values that were `estimated` are very doubtful."""
    tiling = work.graph.tiling
    assert tiling is not None
    shape = shapes.fold_shape(tiling, work.job.item_bytes, work.d, FLAG_GROUP, False)
    signs = None if estimated is None else estimated.summary
    x = operands.panels(work, tiling.a, block.x, shape.queries, signs)
    y = operands.panels(work, tiling.b, block.y, shape.others, signs)
    doubts = estimated or (None if tiling.recompute is None else _no_doubts(work, block))
    tiles = _tile_count(block, shape.queries, shape.others)
    least = operands.FOLD_BLOCK if estimated is None else operands.REFOLD_BLOCK
    rest = work.d, operands.fold_block(work.d, least), work.parameters
    settings = _layout(work, block) | {"TILE": tile_functions(work.graph, tiling), "SHAPE": shape}
    settings |= {"num_warps": shape.warps, "maxnreg": None if doubts else shape.registers}
    if estimated is None:
        work.launch(simt.simt_matrix, tiles, x, y, block.target, doubts, *rest, **settings)
    else:
        programs = min(tiles, 32 * work.gpu.processors)
        work.launch(simt.recompute_tiles, programs, x, y, block.target, doubts, tiles, *rest, **settings)
    if doubts is not None:
        _repair(work, block, doubts)


def _estimate(tiling: Tiling) -> tuple[Any, int]:
    """The tiling's function of `bounds`, and its allowance of truncating additions (docs/gpu-engine.md)."""
    if tiling.geometry == "product":
        return error_bounds.product_margin, 16
    if needs_only_accumulator(tiling):
        return (
            (error_bounds.distance_margin, 96)
            if tiling.is_length
            else (error_bounds.squared_distance_margin, 48)
        )
    # Stats that are only flags cannot scale the value, so the rows were normalised beforehand.
    normalised = all(each.op == "real" for each in tiling.a.scalars)
    return error_bounds.unit_distance_margin if normalised else error_bounds.distance_ratio_margin, 8


def _by_products(work: Work, block: Block) -> None:
    tiling, packed = work.graph.tiling, work.graph.packed
    assert tiling is not None
    (measure, most_additions), depth = _estimate(tiling), operands.matrix_depth(work)
    if packed:
        shape = shapes.bit_matrix_shape(work.gpu)
    elif work.job.dtype == "float64":
        shape, additions = shapes.DOUBLE_SHAPE, depth
    else:
        # More warps share out a long finish, but lack the registers for one that also has doubts.
        long_finish = not needs_only_accumulator(tiling) and tiling.recompute is None
        shape, additions = shapes.matrix_shape(work.gpu, depth, most_additions, long_finish)
    tile, frame = max(shape.rows, shape.columns), operands.frame_of(work, tiling, block.y)

    def prepare(side: Any, rows: Array) -> Any:
        if packed:
            return operands.octets(work, side, rows, tile)
        return operands.halves(work, side, rows, tile, frame, measure, additions)

    y = prepare(tiling.b, block.y)
    x = y if block.x is block.y and tiling.a == tiling.b else prepare(tiling.a, block.x)
    doubts, layout = None if packed else _no_doubts(work, block), _layout(work, block)
    work.launch(
        tensor_cores.tensor_core_matrix,
        _tile_count(block, shape.rows, shape.columns),
        *operands.loadable(shape, x, y),
        *(block.target, _target_tiles(work, block, shape, layout["ALIGNED"]), doubts, frame.zoom),
        *(depth // shape.depth, work.parameters),
        TILE=tile_functions(work.graph, tiling, work.may_finish_roughly),
        SHAPE=shape,
        num_warps=shape.warps,
        num_stages=shape.stages,
        maxnreg=shape.registers,
        **layout,
    )
    if doubts is not None:
        _by_fold(work, block, doubts)


def _target_tiles(work: Work, block: Block, shape: shapes.ProductShape, aligned: int) -> Tiles | None:
    """The target for the copy engine, if the block is a whole matrix that it can write."""
    out, size = block.target.data, (block.x.shape[1], block.y.shape[1])
    if shape.tma and aligned == 4 and tuple(out.shape) == (1, *size) and work.gpu.address(out) % 16 == 0:
        return Tiles(out, size, (shape.rows, shape.columns))
    return None


def _repair(work: Work, block: Block, doubts: RecomputeFlags) -> None:
    (batches, n, words), settings = doubts.bits.shape, shapes.repair_settings(work.d, work.element_bytes)
    stretches = batches * ceil_div(n, settings["ROWS"]) * ceil_div(words, fallback.WORDS_PER_STEP.value)
    work.launch(
        fallback.recompute_pairs,
        min(stretches, 64 * work.gpu.processors),
        *(rows_of(block.x), rows_of(block.y), block.target, doubts, stretches, work.d, work.parameters),
        PAIR=pair_functions(work.graph),
        **settings,
        UPPER=block.upper,
        CONDENSED=block.condensed,
    )
