"""Gradients in two to four launches for both operands. Nothing here waits for the GPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.backward import Backward, Listing
from xpdist._engines.base import Engine
from xpdist._engines.gpu.codegen.backward import tiled_vjp_functions, vjp_functions
from xpdist._engines.gpu.codegen.forward import prologue_functions
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.kernels.gradient_prologues import prepare_gradients, split_for_gradients
from xpdist._engines.gpu.kernels.gradient_rows import finish_gradients, listed_gradients
from xpdist._engines.gpu.kernels.gradient_tiles import accumulate_gradients
from xpdist._engines.gpu.replays import Recording, repeatable
from xpdist._engines.gpu.shapes import power_of_two, round_up
from xpdist._engines.gpu.work import Work
from xpdist._engines.job import Job
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiled_vjp import TiledVJP
from xpdist._ir.tiling import Side
from xpdist._ir.vjp import VJP, Derivative

# A running float32 sum of this many equal terms is still good to 3e-5.
LONGEST_STRETCH = 2048
SHORTEST_STRETCH = 32
# With fewer features the direct fold is as quick as tensor cores.
FEWEST_FEATURES = 16


class Party(NamedTuple):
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
    """(stretches, batches, rows, pushes * features + sums), each part padded to a multiple of 4."""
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
class PushShape:
    rows: int
    features: int
    warps: int
    band: int
    """Rows that the direct fold takes at a time."""
    unroll: int
    crowd: int
    """How many programs each processor should get."""
    depth: int | None = None
    """Rows of the other operand in a step of tensor cores, if those are used."""
    aligned: int = 1
    stages: int = 2

    @property
    def runs(self) -> bool:
        """Whether a thread must be told to hold several features, over which a coefficient is shared."""
        return not INTERPRETED and self.features < 128 * self.warps


@lru_cache(maxsize=1024)
def push_shape(derivative: Derivative, d: int, aligned: bool) -> PushShape:
    tiles = [pull.tiled for pull in derivative.vjps if pull.tiled]
    features, single = min(max(power_of_two(d), 4), 128), derivative.graph.dtype == "float32"
    if single and d >= FEWEST_FEATURES and all(tiled.geometry for tiled in tiles):
        band = 64 if INTERPRETED else min(4096 // features, 64)
        return PushShape(64, features, 4, band, 4, 4, 32, 4 if aligned else 1, 3)
    registers = (max(len(tiled.accumulations) for tiled in tiles) + 1) * (1 if single else 2)
    rows = 256 if INTERPRETED else min((1024 if registers <= 2 else 512) // features, 32)
    return PushShape(rows, features, 1, rows, 4, 48)


@lru_cache(maxsize=1024)
def _row_settings(d: int, paired: bool = False) -> dict[str, int]:
    width = min(power_of_two(d), 1024)
    pairs = 1 if paired else 256 if INTERPRETED else min(max(512 // width, 1), 32)
    return {"PAIRS": pairs, "WIDTH": width, "num_warps": 1 if width <= 256 else 4}


class GpuBackward(Backward):
    most_pairs, longest_side = 2**28, 8 * LONGEST_STRETCH
    records = 8

    def __init__(self, engine: Engine, gpu: Gpu) -> None:
        super().__init__(engine)
        self._gpu = gpu

    def block(
        self, job: Job, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array]
    ) -> list[Array]:
        (batches, n, m), d = inputs[0].shape, x.shape[2]
        results = [
            x.new_empty((len(pull.targets) * batches, n if pull.side == "a" else m, d))
            for pull in derivative.vjps
        ]
        self._fill(job, derivative, x, y, *inputs, *results)
        return results

    def _fill(self, job: Job, derivative: Derivative, x: Array, y: Array, *rest: Array) -> Recording | None:
        """The `rest` are the derivative's inputs, and then an array to be filled for each pull."""
        work, count = Work(self._gpu, job, x, y), len(derivative.inputs)
        inputs, results = rest[:count], rest[count:]
        purpose = derivative, *[each.stride() for each in inputs]
        launch = partial(_launch, work, derivative, x, y, inputs, results)
        return repeatable(work, purpose, (x, y, *rest), launch)

    def listed(
        self, job: Job, pull: VJP, own: Array, other: Array, seed: Array, listing: Listing | None
    ) -> Array:
        work, (count, d) = Work(self._gpu, job, own, other), own.shape
        out = own.new_empty((len(pull.targets), count, d))
        work.launch(
            listed_gradients,
            count,
            *(own, other, *(listing or (None, None, None)), seed, seed.stride(0), out, d, work.parameters),
            VJP=vjp_functions(work.graph, pull),
            **_row_settings(d, listing is None),
        )
        return out


def _launch(
    work: Work, derivative: Derivative, x: Array, y: Array, inputs: Sequence[Array], results: Sequence[Array]
) -> None:
    (batches, n, m), d = inputs[0].shape, work.d
    sources = tuple(map(_strided, inputs))
    aligned = not any(size % 4 for size in (n, m, d, *(stride for each in sources for stride in each[1:3])))
    shape = push_shape(derivative, d, aligned) if derivative.vjps[0].tiled else None
    shared, halved = x is y and derivative.a == derivative.b, shape is not None and shape.depth is not None
    parties = {"a": _party(work, derivative.a, x, halved)}
    parties["b"] = parties["a"] if shared else _party(work, derivative.b, y, halved)
    pushing, finishing = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
    for pull, out in zip(derivative.vjps, results, strict=True):
        party, others = parties[pull.side]._replace(out=out), m if pull.side == "a" else n
        if pull.tiled is not None and shape is not None:
            party, pushing[pull.side] = _with_records(work, party, pull.tiled, shape, batches, others)
        parties[pull.side], finishing[pull.side] = party, batches * party.size
    (a, b), settings, (pushes, finishes) = parties.values(), _row_settings(d), _slots(derivative)

    def launch(kernel: Any, programs: Iterable[int], given: tuple[Any, ...], **constants: Any) -> None:
        first, second = programs
        if first + second:
            work.launch(kernel, first + second, a, b, first, *given, d, work.parameters, **constants)

    groups = ceil_div(a.total, settings["PAIRS"]), ceil_div(b.total, settings["PAIRS"]) * (not shared)
    sides = {
        "A": prologue_functions(work.graph, derivative.a),
        "B": prologue_functions(work.graph, derivative.b),
    }
    launch(
        prepare_gradients,
        (groups[0] * (a.scalars is not x), groups[1] * (b.scalars is not y)),
        (),
        **sides,
        **settings,
    )
    if halved:
        is_gap = any(pull.tiled and pull.tiled.geometry == "difference" for pull in derivative.vjps)
        launch(split_for_gradients, groups, (), CENTRED=is_gap, **settings)
    if shape is not None:
        tuning = {"SHAPE": shape, "num_warps": shape.warps, "num_stages": shape.stages}
        launch(accumulate_gradients, pushing.values(), (sources, batches), **pushes, **tuning)
    launch(finish_gradients, finishing.values(), (sources[0], batches), **finishes, **settings)


def _strided(array: Array) -> Strided:
    batch, row, column = array.stride()
    return Strided(array, batch, row, None if column == 1 else column)


def _party(work: Work, side: Side, rows: Array, halved: bool) -> Party:
    """With room for its planes and stats. The stats are the rows only if there is nothing to prepare."""
    (batches, size, d), plain, dtype = rows.shape, side.vectors == (ROW_A,), work.job.dtype
    total = batches * size
    planes = rows if plain else work.empty((total, len(side.vectors), d), dtype)
    stats = rows if plain and not side.scalars else work.empty((max(len(side.scalars), 1), total), dtype)
    halves = work.empty((total, 2, round_up(d, 8)), "float16") if halved else None
    return Party(rows, planes, stats, halves, size, size * (batches > 1), total, rows, 1, rows)


def _with_records(
    work: Work, party: Party, tiled: TiledVJP, shape: PushShape, batches: int, others: int
) -> tuple[Party, int]:
    """Also gives the number of programs that fill them."""
    job, tiles = work.job, batches * ceil_div(party.size, shape.rows) * ceil_div(work.d, shape.features)
    length = (
        batches * party.size * (len(tiled.accumulations) * round_up(work.d, 4) + round_up(len(tiled.sums), 4))
    )
    # Few rows would leave the GPU idle, so they share out the other operand.
    wanted = work.gpu.processors * shape.crowd // (2 * tiles)
    stretches = max(min(wanted, job.max_memory // 8 // (length * job.item_bytes)), 1)
    stretch = min(round_up(ceil_div(others, stretches), shape.depth or SHORTEST_STRETCH), LONGEST_STRETCH)
    stretches = ceil_div(others, stretch)
    return party._replace(
        partials=work.empty((stretches, length), job.dtype), chunk=stretch
    ), tiles * stretches


@lru_cache(maxsize=512)
def _slots(derivative: Derivative) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constants of the kernels that push and that finish."""
    pushes: dict[str, Any] = dict.fromkeys("AB")
    finishes: dict[str, Any] = dict.fromkeys(("A", "A_TILED", "B", "B_TILED"))
    for pull in derivative.vjps:
        name = pull.side.upper()
        finishes[name] = vjp_functions(derivative.graph, pull)
        if pull.tiled is not None:
            pushes[name] = finishes[f"{name}_TILED"] = tiled_vjp_functions(derivative, pull)
    return pushes, finishes
