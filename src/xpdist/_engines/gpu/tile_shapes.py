"""Tile shapes, by rule. They were tuned on an H100, and none depends on the exact number of rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.generations import (
    BLACKWELL,
    HOPPER,
    LARGE_SHARED_MEMORY,
    PRODUCTS_AN_ADDITION,
    TURING,
)
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.tuning import LARGEST_GROUP
from xpdist._ir.nodes import FUNCTIONS, walk
from xpdist._ir.tiling import Tiling

# This many float32 additions err by less than one truncating addition on tensor cores.
ROUNDINGS_PER_TRUNCATION = 9
LARGEST_TENSOR_CORE_TILE = 256
# The interpreter spends its time on each operation and hardly on its size, so it gets few, large programs.
INTERPRETED_VALUES = 2**16

ScanKernel = Literal["pairs", "unpacked"]


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << (count - 1).bit_length()


@lru_cache(maxsize=1024)
def row_settings(d: int, item_bytes: int) -> dict[str, Any]:
    """For kernels that read whole rows. `VECTOR` and `WIDTH` fix the order in which features are added."""
    vector = 16 // item_bytes if d * item_bytes % 16 == 0 else 1
    most = 4096 // max(item_bytes, 4) // (1 if vector > 1 else 2)
    width, warps = (min(power_of_two(d), most), 1) if d <= 4 * most else (4 * most, 4)
    lanes = min(max(width // vector, 1), 32)
    rows = max(min(most // width, 4 * 32 // lanes), 1)
    if width <= 32 * vector:
        rows, warps = 4 * rows, 4
    if INTERPRETED:
        rows = min(INTERPRETED_VALUES // width, 4096)
    return {"VECTOR": vector, "WIDTH": width, "ROWS": rows, "num_warps": warps}


@lru_cache(maxsize=1024)
def fallback_settings(d: int, item_bytes: int) -> dict[str, Any]:
    """For kernels that recompute flagged pairs as they find them, and rarely have many at once."""
    settings = row_settings(d, item_bytes)
    rows = 128 if INTERPRETED else max(min(256 // settings["WIDTH"], 4), 1)
    return settings | {"ROWS": rows, "num_warps": 1 if settings["WIDTH"] <= 1024 else 4}


def triangle_tiles(batches: int, n: int) -> tuple[int, dict[str, int]]:
    """The programs and settings of a kernel in kernels/squareform.py."""
    side, warps = (32, 2) if n <= 32 else (64, 8)
    return batches * ceil_div(n, side) ** 2, {"SIDE": side, "num_warps": warps}


@dataclass(frozen=True)
class SimtShape:
    queries: int
    others: int
    """Rows of x and of y in a tile."""
    search: bool
    """Whether the queries, and not the others, are spread over the threads."""
    warps: int
    unroll: int
    tail: int
    """Features left over by unrolling."""
    short: bool
    """Whether the rows have no features but those."""
    registers: int | None
    """A limit for each thread, so that enough warps fit to hide the latency of loads."""


@lru_cache(maxsize=1024)
def simt_shape(
    capability: int, tiling: Tiling, item_bytes: int, d: int, spread: int, search: bool
) -> SimtShape:
    """Flat tiles keep their accumulators in registers. `spread` rows are shared among the threads."""
    registers = len(tiling.accumulators) * item_bytes // 4
    operations = len(walk(tiling.accumulators))
    held = 16 if registers == 1 and operations <= 12 else 8 if registers <= 2 and operations <= 24 else 4
    unroll = 4 if operations <= 24 else 1
    limit = 128 if registers == 1 and operations <= 12 and not search else None
    if capability == TURING:
        # Its code takes more registers, and would spill with that limit or with a search's largest tile.
        held, limit = min(held, 8) if search else held, None
    if INTERPRETED:
        held, unroll = 128, 2
    sizes = (spread, held) if search else (held, spread)
    return SimtShape(*sizes, search, max(spread // 128, 1), unroll, d % unroll, d < unroll, limit)


def simt_chunk(gpu: Gpu, shape: SimtShape, rows: int, d: int) -> int:
    """The corpus rows for one program of a search, whose tiles of queries read that many `rows` in all."""
    # Short rows would leave a program too little to do, and under 16 warps would leave a processor idle.
    most, share = LARGEST_GROUP * (4 if d <= 16 else 1), rows * shape.warps // (16 * gpu.processors)
    return max(min(most, power_of_two(share + 1) // 2), shape.others)


@dataclass(frozen=True)
class UnpackedShape:
    held: int
    """Rows of the shorter side, all of which each thread holds."""
    spread: int
    """Rows of the longer side, which are shared out among the threads."""
    tall: bool
    """Whether the longer side is x."""
    unroll: int


def unpacked_shape(tiling: Tiling, item_bytes: int, n: int, m: int) -> UnpackedShape:
    if INTERPRETED:
        return UnpackedShape(16, 128, n > m, 2)
    operations, registers = walk(tiling.accumulators), len(tiling.accumulators) * item_bytes // 4
    # With more held rows or more unrolling than this, registers would spill.
    most, unroll = 16 if registers == 1 else 8 if registers <= 2 else 4, 4
    if len(operations) > 24 or any(each.op in ("div", "pow", *FUNCTIONS) for each in operations):
        most, unroll = 4, 1
    held = min(max(power_of_two(min(n, m)), 4), most)
    return UnpackedShape(held, 32 if max(n, m) <= 32 else 64, n > m, unroll)


@dataclass(frozen=True)
class ScanShape(UnpackedShape):
    """It is always tall: corpus rows are held, and queries are spread."""

    warps: int = 1
    vector: int | None = None
    width: int | None = None
    """These two are the `row_settings` of a pairwise scan, and None for an unpacked one."""


@lru_cache(maxsize=1024)
def unpacked_scan_shape(tiling: Tiling, item_bytes: int) -> ScanShape:
    """A thread has one query, so that it reduces a tile without talking to other threads."""
    shape = unpacked_shape(tiling, item_bytes, 32, 32)
    return ScanShape(shape.held, shape.spread, True, shape.unroll)


@lru_cache(maxsize=1024)
def pairwise_scan_shape(d: int, item_bytes: int) -> ScanShape:
    """One query, with as many rows as one warp of a pairwise kernel takes. It adds in the same order."""
    settings = row_settings(d, item_bytes)
    rows, warps, queries = settings["ROWS"], settings["num_warps"], 1
    if INTERPRETED:
        rows = rows // (queries := min(rows, 64))
    elif rows >= warps:
        rows, warps = rows // warps, 1
    return ScanShape(rows, queries, True, 1, warps, settings["VECTOR"], settings["WIDTH"])


def beside_vectors(shape: ScanShape) -> ScanShape:
    """An unpacked scan's shape with fewer rows, which leaves registers for their vectors."""
    return shape if INTERPRETED else replace(shape, held=min(shape.held, 8))


def stored_scan_shape(run: int, has_vectors: bool) -> ScanShape:
    """For a stored matrix, in which a query's sums take about `run` values each."""
    if INTERPRETED:
        return ScanShape(128, 128, True, 1)
    # Queries share the loads of vectors. Without those, a warp reads a long stretch of one row.
    held = 16 if has_vectors else 512 if run >= 512 else 32
    return ScanShape(held, 512 // held, True, 1)


@dataclass(frozen=True)
class TensorCoreShape:
    rows: int
    columns: int
    depth: int
    """Features in a step."""
    warps: int
    stages: int
    tma: bool
    short: bool = False
    """Whether one step holds all features, so that a search's program loads its queries once."""
    span: int = 1
    """Tiles that a search's program takes in turn."""
    interleaved: bool = False
    """Whether a matrix makes all three products of split rows in each step."""
    promoted: bool = False
    """Whether tensor cores start afresh in each step, and ordinary float32 additions sum the steps."""
    compensated: bool = False
    """Whether what those additions round off is carried into the next step, as in Kahan's summation."""
    band: int = 16
    registers: int | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {"SHAPE": self, "num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


def bit_matrix_shape(gpu: Gpu) -> TensorCoreShape:
    hopper = gpu.capability == HOPPER
    return TensorCoreShape(128, 128, 128, 4 if hopper else 8, 3, hopper)


def matrix_shape(
    gpu: Gpu, features: int, most_additions: int, long_epilogue: bool
) -> tuple[TensorCoreShape, int]:
    """The fastest shape that errs by at most that many truncating additions, and by how many it does."""
    hopper, width = gpu.capability == HOPPER, PRODUCTS_AN_ADDITION[gpu.capability]
    additions, depth = features // width, math.gcd(features, 64)
    if additions > most_additions:
        depth = min(depth, 4 * width, 64 if gpu.capability in LARGE_SHARED_MEMORY else 32)
        rounding = ceil_div(features // depth, ROUNDINGS_PER_TRUNCATION)
        compensated = depth // width + rounding > most_additions
        # Triton 3.6 gives each product of a step its own place in Blackwell's tensor memory.
        columns = 64 if gpu.capability == BLACKWELL else 128
        shape = TensorCoreShape(128, columns, depth, 8, 3, hopper, interleaved=True, promoted=True)
        return replace(shape, compensated=compensated), depth // width + (1 if compensated else rounding)
    if hopper and features > 1024:
        return TensorCoreShape(128, 256, depth, 8, 3, hopper), additions
    warps, registers = (4, None) if hopper and not long_epilogue else (8, 128 if hopper else None)
    # Short rows stay in the cache in any order, and this one writes the longest runs.
    band = 1 if features <= 128 else 16
    shape = TensorCoreShape(128, 128, depth, warps, 3, hopper, band=band, registers=registers)
    # Interleaving triples the error to save a tenth of the time, so it may use only half of the allowance.
    if 3 * additions <= most_additions // 2:
        return replace(shape, depth=32, interleaved=True), 3 * additions
    return shape, additions


FLOAT64_SHAPE = TensorCoreShape(64, 64, 16, 4, 4, tma=False)


def search_shape(gpu: Gpu, packed: bool, features: int, queries: int, long_epilogue: bool) -> TensorCoreShape:
    hopper, depth = gpu.capability == HOPPER, 128 if packed else 64
    if queries <= 64:
        return TensorCoreShape(64, 128, depth, 4, 3, hopper)
    warps, registers = (4, None) if hopper and not long_epilogue else (8, 128 if hopper else None)
    if not packed and features <= 128:
        return TensorCoreShape(128, 128, features, warps, 2, hopper, short=True, span=16, registers=registers)
    return TensorCoreShape(128, 128, depth, warps, 3, hopper, band=48, registers=registers)
