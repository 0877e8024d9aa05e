"""Rewriting rows for the tile kernels: panels for the SIMT kernel, and operands for tensor cores."""

from __future__ import annotations

from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.codegen.forward import prologue_functions
from xpdist._engines.gpu.compiling import TmaMatrix
from xpdist._engines.gpu.generations import PRODUCTS_AN_ADDITION
from xpdist._engines.gpu.kernels import prologues
from xpdist._engines.gpu.kernels.arguments import PreparedRows
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.launcher import Launcher, raw_rows
from xpdist._engines.gpu.tile_shapes import TensorCoreShape, power_of_two, round_up
from xpdist._engines.gpu.tuning import LARGEST_GROUP
from xpdist._engines.problem import Problem
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiling import Side

HEADER_SCALARS: int = prologues.HEADER_SCALARS.value


def summed_apart(d: int, *, fallback: bool = False) -> int | None:
    """How many features the SIMT kernel sums apart, if it must. Very long rows balance size and number."""
    # A running float32 sum of 256 equal terms is good to 1e-5. A cosine or an inner product may lose 6e-8 to
    # each addition, and must stay within that when this kernel is the fallback of tensor cores.
    least = 64 if fallback else 256
    return None if d <= least else max(least, power_of_two(round(d**0.5)))


def row_bytes(problem: Problem, feature_bytes: int | None = None) -> int:
    """The most that a row of either side takes in `panels`, or with `feature_bytes` for tensor cores."""
    graph, d = problem.graph, problem.d
    assert graph is not None
    assert graph.tiling is not None
    sides = graph.tiling.a, graph.tiling.b
    if feature_bytes is None:
        return max(len(side.vectors) * d + len(side.scalars) + 1 for side in sides) * problem.item_bytes
    values = round_up(8 * d, 128) if graph.packed else round_up(d, 64) * feature_bytes
    return values + (HEADER_SCALARS + max(len(side.scalars) for side in sides)) * problem.item_bytes


def padded_length(launcher: Launcher, *, matrix: bool) -> int:
    """A row's length for tensor cores: a multiple of 128 bytes, or of less for some matrices."""
    if launcher.graph.packed:
        return round_up(8 * launcher.d * launcher.element_bytes, 128)
    if matrix and launcher.job.dtype == "float64":
        return round_up(launcher.d, 16)
    return round_up(launcher.d, 32 if matrix and launcher.d <= 256 else 64)


def _allocate(
    launcher: Launcher, shape: tuple[int, int, int], tile: int, dtype: str, scalars: int
) -> tuple[PreparedRows, int]:
    """Room for prepared rows (batches, rows, values), and the rows of a batch once they are padded."""
    batches, size, width = shape
    total = batches * (padded := round_up(size, max(tile, LARGEST_GROUP)))
    data = launcher.empty((total, width), dtype)
    per_row = launcher.empty((max(scalars, 1), total), launcher.job.dtype)
    return PreparedRows(data, per_row, total, size, padded if batches > 1 else 0), padded


def panels(launcher: Launcher, side: Side, rows: Array, tile: int, summary: Array = None) -> PreparedRows:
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


class Centring(NamedTuple):
    """How rows are moved and scaled before they are rounded. Neither applies to an inner product."""

    centre: Array | None = None
    """A point among each batch of corpus rows. Subtracting it changes no difference, and shrinks norms."""
    scale: Array | None = None
    """For a length: a power of two that brings rows to where their squares can be held, and its inverse."""


def quantiser_for(launcher: Launcher, rows: Array) -> Centring:
    if (tiling := launcher.tiling).geometry != "difference":
        return Centring()
    d, dtype, features = launcher.d, launcher.job.dtype, 256 if INTERPRETED else 8
    centre = launcher.empty((rows.shape[0], d), dtype)
    # Only the unweighted Euclidean distance allows a global scale.
    scale = launcher.empty((2,), dtype) if tiling.is_length and tiling.weight is None else None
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
    return Centring(centre, scale)


def tensor_core_operand(
    launcher: Launcher, side: Side, rows: Array, tile: int, quantiser: Centring, bound: Any, additions: int
) -> PreparedRows:
    """Packed rows with a byte for each bit, and other rows in float16 with their error `bound`.

    A matrix gives the `additions` to one sum. It gets each value as two float16 halves, or in float64.
    """
    job, d, settings, (centre, scale) = launcher.job, launcher.d, launcher.row_settings, quantiser
    depth, prologue = padded_length(launcher, matrix=additions > 0), prologue_functions(launcher.graph, side)
    dtype = "int8" if launcher.graph.packed else "float64" if additions and job.item_bytes == 8 else "float16"
    # Each batch of the corpus has its own centre, so a single batch of queries is prepared for each.
    centres, split = 1 if centre is None else centre.shape[0], additions > 0 and dtype == "float16"
    shape = max(rows.shape[0], centres), rows.shape[1], depth * (1 + split)
    made, padded = _allocate(launcher, shape, tile, dtype, HEADER_SCALARS + len(side.scalars))
    arrays, sizes = (raw_rows(rows), made.data, made.scalars), (made.scalar_stride, padded, d, depth)
    if launcher.graph.packed:
        together, width = (256, 64) if INTERPRETED else (8, 32)
        settings = {"VECTOR": settings["VECTOR"], "WIDTH": min(settings["WIDTH"], width), "ROWS": together}
        kernel = prologues.make_int8_operand
        arguments: tuple[Any, ...] = (*arrays, *sizes)
    else:
        weights = None if launcher.tiling.weight is None else job.formula.parameters[launcher.tiling.weight]
        settings = settings | {"ERROR_BOUND": bound, "SPLIT": split}
        additions = additions or depth // PRODUCTS_AN_ADDITION[launcher.gpu.capability]
        kernel = prologues.make_float_operand
        arguments = (*arrays, centre, d if centres > 1 else 0, scale, weights, *sizes, additions)
    programs = ceil_div(made.scalar_stride, settings["ROWS"])
    launcher.launch(kernel, programs, *arguments, launcher.parameters, PROLOGUE=prologue, **settings)
    return made


def loadable(shape: TensorCoreShape, x: PreparedRows, y: PreparedRows) -> tuple[PreparedRows, PreparedRows]:
    """The operands as a tensor-core kernel of that shape reads them."""
    if not shape.tma:
        return x, y
    left = TmaMatrix(x.data, tuple(x.data.shape), (shape.rows, shape.depth))
    right = TmaMatrix(y.data, tuple(y.data.shape), (shape.columns, shape.depth))
    return x._replace(data=left), y._replace(data=right)
