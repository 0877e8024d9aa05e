"""Rewriting rows for the tile kernels: panels for the SIMT kernel, and operands for tensor cores."""

from __future__ import annotations

from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.codegen.forward import prologue_functions, scales_with_rows
from xpdist._engines.gpu.compiling import TmaMatrix
from xpdist._engines.gpu.kernels import prologues
from xpdist._engines.gpu.kernels.arguments import PreparedRows
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.launcher import Launcher, raw_rows
from xpdist._engines.gpu.tile_shapes import (
    LARGEST_GROUP,
    TensorCoreShape,
    power_of_two,
    products_per_addition,
    round_up,
)
from xpdist._engines.problem import Problem
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiling import Side, Tiling

HEADER_SCALARS: int = prologues.HEADER_SCALARS.value


def summed_apart(d: int, *, fallback: bool = False) -> int | None:
    """How many features the SIMT kernel sums apart, if it must. Very long rows balance size and number."""
    # A running float32 sum of 256 equal terms is good to 1e-5. A cosine or an inner product may lose 6e-8 to
    # each addition, and must stay within that when this kernel is the fallback of tensor cores.
    least = 64 if fallback else 256
    return None if d <= least else max(least, power_of_two(round(d**0.5)))


def panel_bytes(problem: Problem) -> int:
    """The most that `panels` take for a row of either side."""
    return (
        max(len(side.vectors) * problem.d + len(side.scalars) + 1 for side in _sides(problem))
        * problem.item_bytes
    )


def tensor_core_bytes(problem: Problem, feature_bytes: int) -> int:
    """The same for a `float_operand` with that many bytes a feature, or for an `int8_operand`."""
    assert problem.graph is not None
    values = round_up(8 * problem.d, 128) if problem.graph.packed else round_up(problem.d, 64) * feature_bytes
    return values + (HEADER_SCALARS + max(len(side.scalars) for side in _sides(problem))) * problem.item_bytes


def _sides(problem: Problem) -> tuple[Side, Side]:
    assert problem.graph is not None
    assert problem.graph.tiling is not None
    return problem.graph.tiling.a, problem.graph.tiling.b


def search_depth(launcher: Launcher) -> int:
    """The length of a row for tensor cores, which is a multiple of 128 bytes."""
    return round_up(launcher.features, 128 if launcher.graph.packed else 64)


def matrix_depth(launcher: Launcher) -> int:
    """The same for a matrix, whose kernels take float64 and short rows in smaller steps."""
    if launcher.graph.packed or (launcher.job.dtype == "float32" and launcher.d > 256):
        return search_depth(launcher)
    return round_up(launcher.d, 32 if launcher.job.dtype == "float32" else 16)


def _allocate(
    launcher: Launcher, shape: tuple[int, int, int], tile: int, dtype: str, scalars: int
) -> tuple[PreparedRows, int]:
    """Room for prepared rows (batches, rows, values), and the rows of a batch once they are padded."""
    batches, size, width = shape
    total = batches * (padded := round_up(size, max(tile, LARGEST_GROUP)))
    arrays = (
        launcher.empty((total, width), dtype),
        launcher.empty((max(scalars, 1), total), launcher.job.dtype),
    )
    return PreparedRows(*arrays, total, size, padded if batches > 1 else 0), padded


def panels(
    launcher: Launcher, side: Side, rows: Array, tile: int, summary: Array | None = None
) -> PreparedRows:
    """Rows in tiles of that many, feature by feature. A `summary` of flags may show that none is needed."""
    d, settings = launcher.d, launcher.row_settings
    shape = (*rows.shape[:2], max(len(side.vectors), 1) * d)
    made, padded = _allocate(launcher, shape, tile, launcher.job.dtype, len(side.scalars))
    together, total = 256 if INTERPRETED else 32 if d > 16 else 128, made.scalar_stride
    launcher.launch(
        prologues.make_panels,
        ceil_div(total, together),
        *(raw_rows(rows), made.data, made.scalars, summary, total, padded, tile, d, launcher.parameters),
        PROLOGUE=prologue_functions(launcher.graph, side),
        VECTOR=settings["VECTOR"],
        WIDTH=min(settings["WIDTH"], 1024 if INTERPRETED else 64),
        ROWS=together,
    )
    return made


class Quantiser(NamedTuple):
    """How rows are moved and scaled before they are rounded. Neither applies to an inner product."""

    centre: Array | None = None
    """A point among each batch of corpus rows. Subtracting it changes no difference, and shrinks norms."""
    scale: Array | None = None
    """For a length: a power of two that brings rows to where their squares can be held, and its inverse."""


def quantiser_for(launcher: Launcher, tiling: Tiling, rows: Array) -> Quantiser:
    if tiling.geometry != "difference":
        return Quantiser()
    d, dtype, features = launcher.d, launcher.job.dtype, 256 if INTERPRETED else 8
    centre = launcher.empty((rows.shape[0], d), dtype)
    scale = launcher.empty((2,), dtype) if scales_with_rows(tiling) else None
    # Where the per-row vector needs passes over whole rows, each program makes them again.
    parts = min(ceil_div(d, features), 1024 if tiling.b.vectors == (ROW_A,) else 32)
    launcher.launch(
        prologues.find_centre,
        rows.shape[0] * parts,
        *(raw_rows(rows), centre, scale, parts, d, launcher.parameters),
        PROLOGUE=prologue_functions(launcher.graph, tiling.b),
        WIDTH=256,
        FEATURES=features,
        num_warps=8,
    )
    return Quantiser(centre, scale)


def float_operand(
    launcher: Launcher,
    side: Side,
    rows: Array,
    tile: int,
    quantiser: Quantiser,
    bound: Any,
    additions: int = 0,
) -> PreparedRows:
    """Rows in float16. A matrix gives its `additions` to one sum, and gets two halves or else float64."""
    job, tiling, d = launcher.job, launcher.graph.tiling, launcher.d
    assert tiling is not None
    # Each batch of the corpus has its own centre, so a single batch of queries is prepared for each.
    centres = 1 if quantiser.centre is None else quantiser.centre.shape[0]
    depth = matrix_depth(launcher) if additions else search_depth(launcher)
    dtype = "float64" if additions and job.dtype == "float64" else "float16"
    split = additions > 0 and dtype == "float16"
    shape = max(rows.shape[0], centres), rows.shape[1], depth * (1 + split)
    made, padded = _allocate(launcher, shape, tile, dtype, HEADER_SCALARS + len(side.scalars))
    weights = None if tiling.weight is None else job.formula.parameters[tiling.weight]
    launcher.launch(
        prologues.make_float_operand,
        launcher.programs_for(made.scalar_stride),
        *(
            raw_rows(rows),
            made.data,
            made.scalars,
            quantiser.centre,
            d if centres > 1 else 0,
            quantiser.scale,
        ),
        *(weights, made.scalar_stride, padded, d, depth),
        *(additions or depth // products_per_addition(launcher.gpu), launcher.parameters),
        PROLOGUE=prologue_functions(launcher.graph, side),
        ERROR_BOUND=bound,
        SPLIT=split,
        **launcher.row_settings,
    )
    return made


def int8_operand(launcher: Launcher, side: Side, rows: Array, tile: int) -> PreparedRows:
    """Packed rows with a byte for each bit."""
    depth, settings = search_depth(launcher), launcher.row_settings
    made, padded = _allocate(
        launcher, (*rows.shape[:2], depth), tile, "int8", HEADER_SCALARS + len(side.scalars)
    )
    (together, width), total = (256, 64) if INTERPRETED else (8, 32), made.scalar_stride
    launcher.launch(
        prologues.make_int8_operand,
        ceil_div(total, together),
        *(raw_rows(rows), made.data, made.scalars, total, padded, launcher.d, depth, launcher.parameters),
        PROLOGUE=prologue_functions(launcher.graph, side),
        VECTOR=settings["VECTOR"],
        WIDTH=min(settings["WIDTH"], width),
        ROWS=together,
    )
    return made


def loadable(shape: TensorCoreShape, x: PreparedRows, y: PreparedRows) -> tuple[PreparedRows, PreparedRows]:
    """The operands as a tensor-core kernel of that shape reads them."""
    if not shape.tma:
        return x, y
    left = TmaMatrix(x.data, tuple(x.data.shape), (shape.rows, shape.depth))
    right = TmaMatrix(y.data, tuple(y.data.shape), (shape.columns, shape.depth))
    return x._replace(data=left), y._replace(data=right)
