"""Gradients in two to four launches for both operands. Nothing here waits for the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.backward import Backward, Listing
from xpdist._engines.gpu.codegen.backward import tiled_vjp_functions, vjp_functions
from xpdist._engines.gpu.codegen.forward import prologue_functions
from xpdist._engines.gpu.generations import multiplies_floats
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.kernels.gradient_prologues import prepare_gradients, split_for_gradients
from xpdist._engines.gpu.kernels.gradient_rows import finish_gradients, listed_gradients
from xpdist._engines.gpu.kernels.gradient_tiles import accumulate_gradients
from xpdist._engines.gpu.launcher import Launcher
from xpdist._engines.gpu.tile_shapes import power_of_two, round_up
from xpdist._engines.gpu.tuning import FEWEST_FEATURES
from xpdist._engines.job import Job
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiled_vjp import TiledVJP
from xpdist._ir.tiling import Side
from xpdist._ir.vjp import VJP, Derivative

# A running float32 sum of this many equal terms is still good to 3e-5.
LONGEST_CHUNK = 2048


class GradientOperand(NamedTuple):
    """One operand as the backward kernels take it. Its rows stand in for any array that it does not need."""

    rows: Any
    vectors: Any
    scalars: Any
    split: Any
    """For tensor cores, else None: bfloat16 (rows, 2, features padded to a multiple of 8)."""
    size: int
    batch_stride: int
    total: int
    """Rows in all of its batches."""
    partials: Any
    """(chunks, batches, rows, accumulations * features + sums), each part padded to a multiple of 4."""
    chunk: int
    """How many rows of the other operand a program adds up."""
    out: Any


class Strided(NamedTuple):
    """A value for each pair. A column stride of 1 is None, so that it is known when compiling."""

    data: Any
    batch_stride: int
    row_stride: int
    column_stride: int | None


@dataclass(frozen=True)
class GradientShape:
    rows: int
    features: int
    warps: int
    band: int
    """Rows that a program takes at a time without tensor cores."""
    unroll: int
    programs_a_processor: int
    depth: int | None = None
    """Rows of the other operand in a step of tensor cores, if those are used."""
    aligned: int = 1
    stages: int = 2

    @property
    def runs(self) -> bool:
        """Whether a thread must be told to hold several features, over which a coefficient is shared."""
        return not INTERPRETED and self.features < 128 * self.warps


@lru_cache(maxsize=1024)
def _gradient_shape(derivative: Derivative, d: int, aligned: bool, capability: int) -> GradientShape:
    tiles = [vjp.tiled for vjp in derivative.vjps if vjp.tiled]
    features, single = min(max(power_of_two(d), 4), 128), derivative.graph.dtype == "float32"
    are_products = single and all(tiled.geometry for tiled in tiles)
    if are_products and d >= FEWEST_FEATURES["float32"] and multiplies_floats(capability):
        band = 64 if INTERPRETED else min(4096 // features, 64)
        return GradientShape(64, features, 4, band, 4, 4, 32, 4 if aligned else 1, 3)
    registers = (max(len(tiled.accumulations) for tiled in tiles) + 1) * (1 if single else 2)
    rows = 256 if INTERPRETED else min((1024 if registers <= 2 else 512) // features, 32)
    return GradientShape(rows, features, 1, rows, 4, 48)


@lru_cache(maxsize=1024)
def _row_settings(d: int, paired: bool = False) -> dict[str, Any]:
    width = min(power_of_two(d), 1024)
    pairs = 1 if paired else 256 if INTERPRETED else min(max(512 // width, 1), 32)
    return {"PAIRS": pairs, "WIDTH": width, "num_warps": 1 if width <= 256 else 4}


class GpuBackward(Backward):
    most_pairs, longest_side = 2**28, 8 * LONGEST_CHUNK
    records = 8

    def block(
        self, job: Job, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array]
    ) -> list[Array]:
        launcher, (batches, n, m), d = Launcher(self.engine.gpu, job, x, y), inputs[0].shape, x.shape[2]
        sizes = [(len(vjp.targets) * batches, n if vjp.side == "a" else m, d) for vjp in derivative.vjps]
        results, strides = [*map(x.new_empty, sizes)], [each.stride() for each in inputs]
        key = self, derivative, job.max_memory, x.shape, y.shape, x is y, batches, *strides
        launch = partial(_launch, launcher, derivative, x, y, inputs, results)
        launcher.captured(key, (x, y, *inputs, *results), launch)
        return results

    def listed(
        self, job: Job, vjp: VJP, own: Array, other: Array, seed: Array, listing: Listing | None
    ) -> Array:
        launcher, (count, d) = Launcher(self.engine.gpu, job, own, other), own.shape
        out = own.new_empty((len(vjp.targets), count, d))
        arguments = own, other, *(listing or (None, None, None)), seed, seed.stride(0), out, d
        constants = _row_settings(d, listing is None) | {"VJP": vjp_functions(launcher.graph, vjp)}
        launcher.launch(listed_gradients, count, *arguments, launcher.parameters, **constants)
        return out


def _launch(
    launcher: Launcher, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array], outs: list[Array]
) -> None:
    (batches, n, m), d = inputs[0].shape, launcher.d
    sources = tuple(map(_strided, inputs))
    aligned = not any(size % 4 for size in (n, m, d, *(stride for each in sources for stride in each[1:3])))
    shape = (
        _gradient_shape(derivative, d, aligned, launcher.gpu.capability) if derivative.vjps[0].tiled else None
    )
    shared, split = x is y and derivative.a == derivative.b, shape is not None and shape.depth is not None
    sides = {"A": _operand(launcher, derivative.a, x, split)}
    sides["B"] = sides["A"] if shared else _operand(launcher, derivative.b, y, split)
    accumulating, finishing = dict.fromkeys("AB", 0), dict.fromkeys("AB", 0)
    tiled, vjps = dict.fromkeys("AB"), dict.fromkeys("AB")
    for vjp, out in zip(derivative.vjps, outs, strict=True):
        name = vjp.side.upper()
        operand, vjps[name] = sides[name]._replace(out=out), vjp_functions(launcher.graph, vjp)
        if vjp.tiled is not None and shape is not None:
            others, tiled[name] = m if name == "A" else n, tiled_vjp_functions(derivative, vjp)
            operand, accumulating[name] = _with_partials(launcher, operand, vjp.tiled, shape, batches, others)
        sides[name], finishing[name] = operand, batches * operand.size
    (a, b), settings = sides.values(), _row_settings(d)

    def launch(kernel: Any, for_a: int, for_b: int, /, *given: Any, **constants: Any) -> None:
        """One launch has programs for both operands."""
        if for_a + for_b:
            launcher.launch(kernel, for_a + for_b, a, b, for_a, *given, d, launcher.parameters, **constants)

    for_a, for_b = ceil_div(a.total, settings["PAIRS"]), ceil_div(b.total, settings["PAIRS"]) * (not shared)
    first, second = (prologue_functions(launcher.graph, side) for side in (derivative.a, derivative.b))
    programs = for_a * (a.scalars is not x), for_b * (b.scalars is not y)
    launch(prepare_gradients, *programs, A=first, B=second, **settings)
    if split:
        centred = any(vjp.tiled and vjp.tiled.geometry == "difference" for vjp in derivative.vjps)
        launch(split_for_gradients, for_a, for_b, CENTRED=centred, **settings)
    if shape is not None:
        constants = tiled | {"SHAPE": shape, "num_warps": shape.warps, "num_stages": shape.stages}
        launch(accumulate_gradients, accumulating["A"], accumulating["B"], sources, batches, **constants)
    constants = vjps | settings | {"A_TILED": tiled["A"], "B_TILED": tiled["B"]}
    launch(finish_gradients, finishing["A"], finishing["B"], sources[0], batches, **constants)


def _strided(array: Array) -> Strided:
    batch, row, column = array.stride()
    return Strided(array, batch, row, None if column == 1 else column)


def _operand(launcher: Launcher, side: Side, rows: Array, split: bool) -> GradientOperand:
    """Allocates room for the prologue. Its `scalars` are the rows only if there is nothing to prepare."""
    (batches, size, d), plain, dtype = rows.shape, side.vectors == (ROW_A,), launcher.job.dtype
    total, empty = batches * size, launcher.empty
    vectors = rows if plain else empty((total, len(side.vectors), d), dtype)
    scalars = rows if plain and not side.scalars else empty((max(len(side.scalars), 1), total), dtype)
    halves = empty((total, 2, round_up(d, 8)), "float16") if split else None
    return GradientOperand(rows, vectors, scalars, halves, size, size * (batches > 1), total, rows, 1, rows)


def _with_partials(
    launcher: Launcher, own: GradientOperand, tiled: TiledVJP, shape: GradientShape, batches: int, others: int
) -> tuple[GradientOperand, int]:
    """The operand with room for its partial sums, and the number of programs that fill them."""
    job, d = launcher.job, launcher.d
    tiles = batches * ceil_div(own.size, shape.rows) * ceil_div(d, shape.features)
    length = batches * own.size * (len(tiled.accumulations) * round_up(d, 4) + round_up(len(tiled.sums), 4))
    # Few rows would leave the GPU idle, so they share out the other operand.
    wanted = launcher.gpu.processors * shape.programs_a_processor // (2 * tiles)
    chunks = max(min(wanted, job.max_memory // 8 // (length * job.item_bytes)), 1)
    chunk = min(round_up(ceil_div(others, chunks), shape.depth or 32), LONGEST_CHUNK)
    chunks = ceil_div(others, chunk)
    return own._replace(partials=launcher.empty((chunks, length), job.dtype), chunk=chunk), tiles * chunks
