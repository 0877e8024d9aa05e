"""Matrices, triangles and listed pairs on a GPU: their plans and executables. Nothing here waits for it."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, cast

from xpdist._base.arrays import Array, dtype_name, is_contiguous
from xpdist._base.spans import broadcast_window, length
from xpdist._engines.base import Executable
from xpdist._engines.gpu import cost, matrices, operands, tuning
from xpdist._engines.gpu.kernels.arguments import MatrixOutput, RawRows
from xpdist._engines.gpu.kernels.pairwise import listed_pairs
from xpdist._engines.gpu.kernels.squareform import mirror
from xpdist._engines.gpu.launcher import Launcher
from xpdist._engines.gpu.matrices import MatrixBlock
from xpdist._engines.gpu.tile_shapes import round_up, triangle_tiles
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Pairs, Shape
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Whole
from xpdist._engines.reductions.store import Store

# Blocks start at multiples of this many rows, which every tile divides.
BLOCK_MULTIPLE = 512
# A launch stays within the limit of a grid, and short enough to be interrupted after.
MOST_TILED_PAIRS = 2**36


class StorePlan(NamedTuple):
    kernel: Literal["pairs", "unpacked", "tiles"]
    """Each pair on its own, tiles straight from the rows, or tiles of rows that are first rewritten."""
    tensor_cores: bool = False


PAIRWISE, UNPACKED, SIMT = StorePlan("pairs"), StorePlan("unpacked"), StorePlan("tiles")
TENSOR_CORES = StorePlan("tiles", tensor_cores=True)
PLANS = {"pairwise": PAIRWISE, "unpacked": UNPACKED, "simt": SIMT}


def estimates(problem: Problem) -> dict[StorePlan, float]:
    kernels = cost.kernel_costs(problem)
    costs = {PLANS.get(name, TENSOR_CORES): each * tuning.SECONDS_A_TERM for name, each in kernels.items()}
    # If the best plan lacks the scratch for even one block, the pairwise kernel takes over.
    if _block_size(problem, min(costs, key=costs.__getitem__)) is None:
        costs = dict.fromkeys(costs, math.inf) | {PAIRWISE: costs[PAIRWISE]}
    return {plan: seconds for plan, seconds in costs.items() if _block_size(problem, plan)}


def _block_size(problem: Problem, plan: StorePlan) -> Extent | None:
    """The largest block whose scratch fits, or None if not even the smallest does."""
    graph, n, m = problem.graph, problem.n, problem.m
    assert graph is not None
    if plan == PAIRWISE:
        return Extent(problem.batches, n, m)
    # The SIMT kernel is the fallback of float tensor cores, so they need its panels too.
    row_bytes = 0 if graph.packed else operands.row_bytes(problem)
    row_bytes += operands.row_bytes(problem, problem.item_bytes) if plan.tensor_cores else 0

    def batches(side: int) -> int:
        rows, columns = (round_up(min(count, side), BLOCK_MULTIPLE) for count in (n, m))
        size = (rows + columns + 1) * row_bytes + rows * columns // 8
        most = MOST_TILED_PAIRS // (rows * columns)
        return most if plan == UNPACKED else min(problem.max_memory // size, most)

    side = max(n, m)
    while not batches(side):
        if side <= BLOCK_MULTIPLE:
            return None
        side = round_up(side // 2, BLOCK_MULTIPLE)
    return Extent(min(batches(side), problem.batches), n, m) if side == max(n, m) else Extent(1, side, side)


def build(problem: Problem, plan: StorePlan) -> Executable:
    gpu, batches, n, m = problem.engine.gpu, problem.batches, problem.n, problem.m
    size = cast(Extent, _block_size(problem, plan))
    is_whole, condensed = size == (batches, n, m), problem.kind == "triangle"
    shape = (n,) if problem.kind == "listed" else (batches, math.comb(n, 2)) if condensed else (batches, n, m)
    allocate, count, stride = gpu.allocator(shape, problem.dtype), math.prod(shape), math.prod(shape[1:])
    symmetric = problem.kind == "all" and problem.same and problem.symmetric
    kernels = {"pairs": matrices.pairwise, "unpacked": matrices.unpacked, "tiles": matrices.simt}
    compute: Any = matrices.tensor_cores if plan.tensor_cores else kernels[plan.kernel]

    def fill(launcher: Launcher, x: Array, y: Array, out: Array, *numbers: Array) -> None:
        if problem.kind == "listed":
            arguments = RawRows(x, 0, 0), RawRows(y, 0, 0), *(numbers or (None, None)), out, n
            launcher.launch_pairwise(listed_pairs, launcher.programs_for(n), *arguments)
        elif is_whole:
            compute(launcher, MatrixBlock(x, y, MatrixOutput(out, stride, m, 0, 0), symmetric, condensed))
        else:
            whole = Whole(launcher.job, problem.kind, Extent(batches, n, m), symmetric)
            for some, rows, columns in whole.blocks(size):
                left = broadcast_window(x, some)[:, rows]
                right = left if x is y and rows == columns else broadcast_window(y, some)[:, columns]
                output = MatrixOutput(out[some], stride, m, rows.start, columns.start)
                compute(launcher, MatrixBlock(left, right, output, symmetric, condensed))
                if columns.stop == m:
                    launcher.job.advance(length(some) * (stride * rows.stop // n - stride * rows.start // n))
        if symmetric and plan != PAIRWISE:
            programs, settings = triangle_tiles(batches, n)
            launcher.launch(mirror, programs, out, n, **settings)

    def run(job: Job, pairs: Pairs, store: Store) -> Array:
        out = allocate() if store.out is None else _checked(store.out, shape, problem.dtype)
        launcher = Launcher(gpu, job, pairs.x, pairs.y)
        arrays = (*launcher.readable(pairs.x, pairs.y), out)
        if pairs.numbers is not None:
            arrays += tuple(_checked(numbers, shape, "int64") for numbers in pairs.numbers)
        if count and is_whole:
            launcher.captured(fill, arrays, lambda: fill(launcher, *arrays))
            job.advance(count)
        elif count:
            fill(launcher, *arrays)
        return out

    return run


def _checked(array: Array, shape: Shape, dtype: str) -> Array:
    assert (tuple(array.shape), dtype_name(array.dtype), is_contiguous(array)) == (shape, dtype, True)
    return array
