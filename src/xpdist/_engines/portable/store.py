"""Stored values by array operations, a tile at a time."""

from __future__ import annotations

import math
import sys
from functools import partial
from typing import NamedTuple

from xpdist._base.arrays import Array, is_cuda, is_transformed, library
from xpdist._base.packing import unpack
from xpdist._base.recomputing import recomputed
from xpdist._base.spans import broadcast_window, length
from xpdist._engines.base import Executable
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Pairs, widened
from xpdist._engines.portable.jax_derivatives import differentiable
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Block, Whole
from xpdist._engines.reductions.store import Store
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.nodes import ROW_A, ROW_B
from xpdist._ir.tiling import accumulator, row_scalar

# How many arrays of a tile's full size a formula may hold at once.
LIVE_ARRAYS = 8
# Values in one such array: on a CPU about what the cache holds, on a GPU or JAX enough to hide each launch.
CPU_TILE, GPU_TILE = 2**18, 2**26


class PortablePlan(NamedTuple):
    method: str = "array operations on tiles"


def estimates(problem: Problem) -> dict[PortablePlan, float]:
    return {PortablePlan(): math.nan}


def build(problem: Problem, plan: PortablePlan) -> Executable:
    return _listed if problem.kind == "listed" else _matrix


def _matrix(job: Job, pairs: Pairs, store: Store) -> Array:
    (_, n, m), room, width = pairs.extent, tile_room(job), _width(job, pairs.x)
    compute = _tile
    if job.formula.packed:
        # A product of matrices holds its two operands and its result, and nothing for each feature.
        side = max(min(math.isqrt(room), 4 * room // width), 1)
        steps = Extent(room // max(n * m + (n + m) * width, 1), side, side)
    else:
        count = in_rows = max(room // width, 1)
        if is_transformed(pairs.x, pairs.y, *job.formula.parameters.values()):
            compute, count = partial(_looped_by_jax, in_rows), room
        height = max(min(n, max(math.isqrt(count), count // max(m, 1))), 1)
        steps = Extent(in_rows // max(n * m, 1), height, min(count // height, in_rows))

    def tile(block: Block) -> tuple[Block, Array]:
        x, y = broadcast_window(pairs.x, block.batches), broadcast_window(pairs.y, block.batches)
        values = compute(job, x[:, block.queries, :], y[:, block.rows, :])
        job.advance(math.prod(values.shape))
        return block, values

    whole = Whole(job, pairs.kind, pairs.extent, pairs.x is pairs.y and job.formula.symmetric)
    return store.merge(whole, map(tile, whole.blocks(store.steps(whole, steps, job.max_memory // 2))))


def _looped_by_jax(most_pairs: int, job: Job, x: Array, y: Array) -> Array:
    """A tile, some queries at a time. JAX compiles each turn of a Python loop anew, and its own loop once."""
    height = max(most_pairs // max(max(x.shape[0], y.shape[0]) * y.shape[1], 1), 1)
    if height >= x.shape[1]:
        return _tile(job, x, y)
    queries = job.xp.moveaxis(x, 1, 0)[:, :, None, :]
    rows = sys.modules["jax"].lax.map(lambda query: _values(job, query, y), queries, batch_size=height)
    return job.xp.moveaxis(rows, 0, 1)


def _listed(job: Job, pairs: Pairs, store: Store) -> Array:
    x, y, numbers = pairs.x, pairs.y, pairs.numbers

    def part(block: Block) -> tuple[Block, Array]:
        some = block.queries
        job.advance(length(some))
        if numbers is None:
            return block, _values(job, x[some, :], y[some, :])
        return block, _values(
            job, *(job.xp.take(rows, own[some], axis=0) for rows, own in zip((x, y), numbers, strict=True))
        )

    whole = Whole(job, "listed", pairs.extent)
    return store.merge(whole, map(part, whole.blocks(Extent(1, tile_room(job) // _width(job, x), 1))))


def tile_room(job: Job, live: int = LIVE_ARRAYS) -> int:
    """How many values each of `live` arrays may hold."""
    preferred = GPU_TILE if is_cuda(job.xp, job.device) or library(job.xp) == "jax" else CPU_TILE
    return min(job.max_memory // (live * job.item_bytes), preferred)


def _width(job: Job, rows: Array) -> int:
    return max(rows.shape[-1] * (8 if job.formula.packed else 1), 1)


def _unpacked(job: Job, rows: Array) -> Array:
    return job.xp.astype(unpack(rows, 8 * rows.shape[-1], "big"), job.real)


def _evaluator(job: Job) -> Evaluator:
    return Evaluator(job.xp, job.real, job.device, job.formula.parameters)


def _values(job: Job, a: Array, b: Array) -> Array:
    """The definition on rows that broadcast together."""
    if job.formula.packed:
        a, b = _unpacked(job, a), _unpacked(job, b)
    a, b = widened(job, a), widened(job, b)
    if job.graph is None:
        values = recomputed(partial(job.formula.definition, job.xp, **job.formula.parameters), a, b)
        return job.xp.astype(values[..., 0], job.real, copy=False)
    if is_transformed(a, b, *job.formula.parameters.values()):
        return differentiable(job, job.graph, a, b)[..., 0]
    return _evaluator(job)([job.graph.definition], {ROW_A: a, ROW_B: b})[0][..., 0]


def _tile(job: Job, x: Array, y: Array) -> Array:
    if not job.formula.packed:
        return _values(job, x[:, :, None, :], y[:, None, :, :])
    assert job.graph is not None
    assert job.graph.tiling is not None
    # Products of 0 and 1 are exact even where the library multiplies matrices in reduced precision.
    tiling, evaluate, x, y = job.graph.tiling, _evaluator(job), _unpacked(job, x), _unpacked(job, y)
    known = {accumulator(): x @ y.mT}
    known |= {row_scalar("a", i): s for i, s in enumerate(evaluate(tiling.a.scalars, {ROW_A: x}))}
    known |= {row_scalar("b", i): s.mT for i, s in enumerate(evaluate(tiling.b.scalars, {ROW_A: y}))}
    return evaluate([tiling.value], known)[0]
