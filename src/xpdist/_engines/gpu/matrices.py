"""The launches that compute one block of a matrix, for each of the four kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div, length, spans
from xpdist._engines.gpu import operands, tile_shapes
from xpdist._engines.gpu.codegen.forward import needs_only_accumulator, tile_functions
from xpdist._engines.gpu.codegen.unpacked import unpacked_functions
from xpdist._engines.gpu.compiling import TmaMatrix
from xpdist._engines.gpu.kernels import epilogues, error_bounds, fallback
from xpdist._engines.gpu.kernels.arguments import MatrixOutput, RecomputeFlags
from xpdist._engines.gpu.kernels.pairwise import pairwise_matrix
from xpdist._engines.gpu.kernels.simt import recompute_tiles, simt_matrix
from xpdist._engines.gpu.kernels.tensor_cores import tensor_core_matrix
from xpdist._engines.gpu.kernels.unpacked import unpacked_matrix
from xpdist._engines.gpu.launcher import Launcher, raw_rows
from xpdist._engines.gpu.tile_shapes import power_of_two, round_up
from xpdist._ir.tiling import Tiling

FLAG_GROUP: int = epilogues.FLAG_GROUP.value
# A launch of the pairwise kernel stays within the limit of a grid.
MOST_PAIRS = 2**30
# The unpacked kernel sums this many features apart, as the errors of its per-row sums add to the pair's.
UNPACKED_SUM = 32


class MatrixBlock(NamedTuple):
    """Some rows against some others, and where their values go."""

    x: Array
    y: Array
    output: MatrixOutput
    symmetric: bool
    condensed: bool

    @property
    def batches(self) -> int:
        return max(self.x.shape[0], self.y.shape[0])

    def tiles(self, rows: int, columns: int) -> int:
        return self.batches * ceil_div(self.x.shape[1], rows) * ceil_div(self.y.shape[1], columns)

    def layout(self, item_bytes: int) -> dict[str, Any]:
        """The constants that tell a tile kernel which values are wanted, and how to store them."""
        vector, upper = 16 // item_bytes, self.symmetric or self.condensed
        aligned = not self.condensed and self.output.width % vector == 0
        return {"UPPER": upper, "CONDENSED": self.condensed, "ALIGNED": vector if aligned else 1}


def pairwise(launcher: Launcher, block: MatrixBlock) -> None:
    for some in spans(block.tiles(1, 1), MOST_PAIRS):
        launcher.launch_pairwise(
            pairwise_matrix,
            launcher.programs_for(length(some)),
            *(raw_rows(block.x), raw_rows(block.y), block.output, some.start, some.stop),
            SYMMETRIC=block.symmetric,
            CONDENSED=block.condensed,
        )


def unpacked_chunk(d: int) -> int | None:
    """How many features the unpacked kernel sums apart, if it must."""
    return None if d <= UNPACKED_SUM else max(UNPACKED_SUM, power_of_two(math.isqrt(d)))


def unpacked(launcher: Launcher, block: MatrixBlock) -> None:
    graph, d, item_bytes = launcher.graph, launcher.d, launcher.job.item_bytes
    shape = tile_shapes.unpacked_shape(launcher.tiling, item_bytes, block.x.shape[1], block.y.shape[1])
    sides, vector = (shape.held, shape.spread), launcher.row_settings["VECTOR"]
    features = unpacked_chunk(d)
    launcher.launch(
        unpacked_matrix,
        block.tiles(*(sides[::-1] if shape.tall else sides)),
        *(raw_rows(block.x), raw_rows(block.y), block.output, d, features, launcher.parameters),
        UNPACKED=unpacked_functions(graph, vector, max(shape.unroll // vector, 1), features is not None),
        SHAPE=shape,
        num_warps=1,
        **block.layout(item_bytes),
    )


def simt(launcher: Launcher, block: MatrixBlock, flagged: RecomputeFlags | None = None) -> None:
    """The whole block, or only those of its tiles in which tensor cores have `flagged` many pairs."""
    tiling, item_bytes = launcher.tiling, launcher.job.item_bytes
    shape = tile_shapes.simt_shape(launcher.gpu.capability, tiling, item_bytes, launcher.d, FLAG_GROUP, False)
    summary = None if flagged is None else flagged.summary
    x = operands.panels(launcher, tiling.a, block.x, shape.queries, summary)
    y = operands.panels(launcher, tiling.b, block.y, shape.others, summary)
    flags = flagged or (None if tiling.recompute is None else _empty_flags(launcher, block))
    tiles, arguments = block.tiles(shape.queries, shape.others), (x, y, block.output, flags)
    rest = launcher.d, operands.summed_apart(launcher.d, fallback=flagged is not None), launcher.parameters
    settings = block.layout(item_bytes) | {"TILE": tile_functions(launcher.graph, tiling), "SHAPE": shape}
    settings |= {"num_warps": shape.warps, "maxnreg": None if flags else shape.registers}
    if flagged is None:
        launcher.launch(simt_matrix, tiles, *arguments, *rest, **settings)
    else:
        programs = min(tiles, 32 * launcher.gpu.processors)
        launcher.launch(recompute_tiles, programs, *arguments, tiles, *rest, **settings)
    if flags is not None:
        _recompute_pairs(launcher, block, flags)


def tensor_cores(launcher: Launcher, block: MatrixBlock) -> None:
    gpu, tiling, packed = launcher.gpu, launcher.tiling, launcher.graph.packed
    (margin, most_additions), depth = _error_margin(tiling), operands.padded_length(launcher, matrix=True)
    if packed or launcher.job.dtype == "float64":
        shape, additions = tile_shapes.bit_matrix_shape(gpu) if packed else tile_shapes.FLOAT64_SHAPE, depth
    else:
        # More warps share out a long epilogue, but lack the registers for one that also sets flags.
        long_epilogue = not needs_only_accumulator(tiling) and tiling.recompute is None
        shape, additions = tile_shapes.matrix_shape(gpu, depth, most_additions, long_epilogue)
    tile, quantiser = max(shape.rows, shape.columns), operands.quantiser_for(launcher, block.y)
    x = y = operands.tensor_core_operand(launcher, tiling.b, block.y, tile, quantiser, margin, additions)
    if block.x is not block.y or tiling.a != tiling.b:
        x = operands.tensor_core_operand(launcher, tiling.a, block.x, tile, quantiser, margin, additions)
    flags, layout = None if packed else _empty_flags(launcher, block), block.layout(launcher.job.item_bytes)
    out, size = block.output.data, (block.x.shape[1], block.y.shape[1])
    # TMA can store a block that is a whole aligned float32 matrix.
    by_tma = shape.tma and layout["ALIGNED"] == 4 and out.shape == (1, *size) and gpu.address(out) % 16 == 0
    launcher.launch(
        tensor_core_matrix,
        block.tiles(shape.rows, shape.columns),
        *operands.loadable(shape, x, y),
        *(block.output, TmaMatrix(out, size, (shape.rows, shape.columns)) if by_tma else None),
        *(flags, quantiser.scale, depth // shape.depth, launcher.parameters),
        TILE=tile_functions(launcher.graph, tiling, launcher.may_finish_roughly),
        **shape.settings,
        **layout,
    )
    if flags is not None:
        simt(launcher, block, flags)


def _error_margin(tiling: Tiling) -> tuple[Any, int]:
    """The tiling's function of `error_bounds`, and its most truncating additions (docs/gpu-engine.md)."""
    if tiling.geometry == "product":
        return error_bounds.product_margin, 16
    if needs_only_accumulator(tiling) and tiling.is_length:
        return error_bounds.distance_margin, 96
    if needs_only_accumulator(tiling):
        return error_bounds.squared_distance_margin, 48
    # Per-row scalars that are only flags cannot scale the value, so the rows were normalised beforehand.
    normalised = all(each.op == "real" for each in tiling.a.scalars)
    return error_bounds.unit_distance_margin if normalised else error_bounds.distance_ratio_margin, 8


def _empty_flags(launcher: Launcher, block: MatrixBlock) -> RecomputeFlags:
    words = round_up(block.y.shape[1], FLAG_GROUP) // 32
    bits = launcher.empty((block.batches, block.x.shape[1], words), "int32")
    return RecomputeFlags(bits, words, launcher.clear(launcher.empty((2,), "int32")))


def _recompute_pairs(launcher: Launcher, block: MatrixBlock, flags: RecomputeFlags) -> None:
    settings = tile_shapes.fallback_settings(launcher.d, launcher.element_bytes)
    batches, n, words = flags.bits.shape
    steps = batches * ceil_div(n, settings["ROWS"]) * ceil_div(words, fallback.WORDS_PER_STEP.value)
    launcher.launch_pairwise(
        fallback.recompute_pairs,
        min(steps, 64 * launcher.gpu.processors),
        *(raw_rows(block.x), raw_rows(block.y), block.output, flags, steps),
        **settings,
        UPPER=block.symmetric or block.condensed,
        CONDENSED=block.condensed,
    )
