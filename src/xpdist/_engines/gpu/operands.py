"""Preparing rows for the tile kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.codegen.forward import prologue_functions, scales_with_rows
from xpdist._engines.gpu.compiling import Tiles
from xpdist._engines.gpu.kernels import prologues
from xpdist._engines.gpu.kernels.arguments import PreparedRows
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.shapes import (
    LARGEST_GROUP,
    ProductShape,
    power_of_two,
    products_per_addition,
    round_up,
)
from xpdist._engines.gpu.work import Work, rows_of
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiling import Side, Tiling

HEADER_SCALARS: int = prologues.HEADER_SCALARS.value
# A running float32 sum of this many equal terms is still good to 1e-5.
FOLD_BLOCK = 256
# A cosine or an inner product may lose 6e-8 to each addition, and must stay within 1e-5 after any refold.
REFOLD_BLOCK = 64


def fold_block(d: int, least: int = FOLD_BLOCK) -> int | None:
    """How many features a direct fold sums apart, if it must. Very long rows balance size and number."""
    return None if d <= least else max(least, power_of_two(round(d**0.5)))


def panel_bytes(work: Work, tiling: Tiling) -> int:
    """The most that `panels` take for a row of either side."""
    return (
        max(len(s.vectors) * work.d + len(s.scalars) + 1 for s in (tiling.a, tiling.b)) * work.job.item_bytes
    )


def product_bytes(work: Work, tiling: Tiling, feature_bytes: int) -> int:
    """The same for `halves` with that many bytes a feature, or for `octets`."""
    stats = (HEADER_SCALARS + max(len(tiling.a.scalars), len(tiling.b.scalars))) * work.job.item_bytes
    return depth_of(work) * (1 if work.graph.packed else feature_bytes) + stats


def depth_of(work: Work) -> int:
    """The length of a row for tensor cores: a multiple of 128 bytes."""
    return round_up(work.features, 128 if work.graph.packed else 64)


def matrix_depth(work: Work) -> int:
    """The same for a matrix, whose kernels take float64 and short rows in smaller steps."""
    if work.graph.packed or (work.job.dtype == "float32" and work.d > 256):
        return depth_of(work)
    return round_up(work.d, 32 if work.job.dtype == "float32" else 16)


def _allocate(
    work: Work, rows: Array, tile: int, length: int, dtype: str, stats: int
) -> tuple[PreparedRows, int]:
    """An empty operand, and how many rows a batch has in it."""
    batches, size, _ = rows.shape
    padded, empty = round_up(size, max(tile, LARGEST_GROUP)), work.empty
    total = batches * padded
    values, stats_array = empty((total, length), dtype), empty((max(stats, 1), total), work.job.dtype)
    return PreparedRows(values, stats_array, total, size, padded if batches > 1 else 0), padded


def panels(work: Work, side: Side, rows: Array, tile: int, signs: Array | None = None) -> PreparedRows:
    """For the direct fold, in tiles of that many rows. `signs` may show that none is needed."""
    made, padded = _allocate(
        work, rows, tile, max(len(side.vectors), 1) * work.d, work.job.dtype, len(side.scalars)
    )
    together = 256 if INTERPRETED else 32 if work.d > 16 else 128
    work.launch(
        prologues.make_panels,
        ceil_div(made.scalar_stride, together),
        *(
            rows_of(rows),
            made.data,
            made.scalars,
            signs,
            made.scalar_stride,
            padded,
            tile,
            work.d,
            work.parameters,
        ),
        PROLOGUE=prologue_functions(work.graph, side),
        VECTOR=work.row_settings["VECTOR"],
        WIDTH=min(work.row_settings["WIDTH"], 1024 if INTERPRETED else 64),
        ROWS=together,
    )
    return made


class Frame(NamedTuple):
    """Where rows are put to be multiplied. Neither part applies to an inner product."""

    centre: Array | None = None
    """A point among each batch of corpus rows. Moving both sides by it changes no gap, and shrinks norms."""
    zoom: Array | None = None
    """For a length: a power of two that brings rows to where squares can be held, and its inverse."""


def frame_of(work: Work, tiling: Tiling, rows: Array) -> Frame:
    if tiling.geometry != "difference":
        return Frame()
    centre, features = work.empty((rows.shape[0], work.d), work.job.dtype), 256 if INTERPRETED else 8
    zoom = work.empty((2,), work.job.dtype) if scales_with_rows(tiling) else None
    slots = prologue_functions(work.graph, tiling.b)
    # Where the plane needs passes over whole rows, each program makes them again.
    parts = min(ceil_div(work.d, features), 1024 if tiling.b.vectors == (ROW_A,) else 32)
    work.launch(
        prologues.find_centre,
        rows.shape[0] * parts,
        *(rows_of(rows), centre, zoom, parts, work.d, work.parameters),
        PROLOGUE=slots,
        WIDTH=256,
        FEATURES=features,
        num_warps=8,
    )
    return Frame(centre, zoom)


def halves(
    work: Work,
    side: Side,
    rows: Array,
    tile: int,
    frame: Frame,
    measure: Any,
    additions: int | None = None,
) -> PreparedRows:
    """In float16. A matrix gives its `additions` to one sum, and gets two halves, or float64 as it is."""
    assert work.graph.tiling is not None
    centre, zoom = frame
    if centre is not None and centre.shape[0] > rows.shape[0]:
        # Each batch of the other side has its own centre, so the one batch here is prepared for each.
        source, rows = rows_of(rows), work.job.xp.broadcast_to(rows, (centre.shape[0], *rows.shape[1:]))
    else:
        source = rows_of(rows)
    depth, weight = depth_of(work) if additions is None else matrix_depth(work), work.graph.tiling.weight
    dtype = "float64" if additions is not None and work.job.dtype == "float64" else "float16"
    split = additions is not None and dtype == "float16"
    made, padded = _allocate(work, rows, tile, depth * (1 + split), dtype, HEADER_SCALARS + len(side.scalars))
    centre_stride = 0 if centre is None or centre.shape[0] == 1 else work.d
    weights = None if weight is None else work.job.formula.parameters[weight]
    work.launch(
        prologues.make_float_operand,
        ceil_div(made.scalar_stride, work.row_settings["ROWS"]),
        *(source, made.data, made.scalars, centre, centre_stride, zoom, weights, made.scalar_stride, padded),
        *(work.d, depth, additions or depth // products_per_addition(work.gpu), work.parameters),
        PROLOGUE=prologue_functions(work.graph, side),
        ERROR_BOUND=measure,
        SPLIT=split,
        **work.row_settings,
    )
    return made


def octets(work: Work, side: Side, rows: Array, tile: int) -> PreparedRows:
    """Packed rows with a byte for each bit."""
    depth, settings = depth_of(work), work.row_settings
    made, padded = _allocate(work, rows, tile, depth, "int8", HEADER_SCALARS + len(side.scalars))
    together, width = (256, 64) if INTERPRETED else (8, 32)
    work.launch(
        prologues.make_int8_operand,
        ceil_div(made.scalar_stride, together),
        *(rows_of(rows), made.data, made.scalars, made.scalar_stride, padded, work.d, depth, work.parameters),
        PROLOGUE=prologue_functions(work.graph, side),
        VECTOR=settings["VECTOR"],
        WIDTH=min(settings["WIDTH"], width),
        ROWS=together,
    )
    return made


def loadable(shape: ProductShape, x: PreparedRows, y: PreparedRows) -> tuple[PreparedRows, PreparedRows]:
    """The operands as a product kernel of that shape reads them."""
    if not shape.tma:
        return x, y
    left = Tiles(x.data, tuple(x.data.shape), (shape.rows, shape.depth))
    right = Tiles(y.data, tuple(y.data.shape), (shape.columns, shape.depth))
    return PreparedRows(left, *x[1:]), PreparedRows(right, *y[1:])
