"""The engine for any Array API library: the formula evaluated on tiles small enough to stay in memory."""

from __future__ import annotations

import math
from functools import partial

from xpdist._base.arrays import Array, is_cuda, recomputed
from xpdist._base.packing import unpack
from xpdist._base.spans import assemble, concatenated, length, spans
from xpdist._engines.base import Engine
from xpdist._engines.jax_derivatives import differentiable, is_transformed
from xpdist._engines.job import Job, broadcast_window
from xpdist._ir.evaluation import Evaluator
from xpdist._ir.nodes import ROW_A, ROW_B
from xpdist._ir.tiling import stat, total

# How many arrays of a tile's full size a formula may hold at once.
LIVE_ARRAYS = 8
# Values in one such array: on a CPU about what the cache holds, on a GPU enough to hide each launch.
CPU_TILE, GPU_TILE = 2**18, 2**26


class PortableEngine(Engine):
    name = "portable"

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        symmetric = y is None and job.formula.symmetric
        y = x if y is None else y
        batches, n, m = (y if x.shape[0] == 1 else x).shape[0], x.shape[1], y.shape[1]
        room, width = tile_room(job), _width(job, x)
        if job.formula.packed:
            # A product of matrices holds its two operands and its result, and nothing for each feature.
            height = columns = max(min(math.isqrt(room), 4 * room // width), 1)
            together = max(room // max(n * m + (n + m) * width, 1), 1)
        else:
            pairs = max(room // width, 1)
            height = max(min(n, max(math.isqrt(pairs), pairs // max(m, 1))), 1)
            columns, together = pairs // height, max(pairs // max(n * m, 1), 1)

        def part(some: slice) -> Array:
            left, right = broadcast_window(x, some), broadcast_window(y, some)

            def tile(rows: slice, others: slice) -> Array:
                values = _tile(job, left[:, rows, :], right[:, others, :])
                job.advance(math.prod(values.shape))
                return values

            target = None if out is None else out[some, ...]
            return assemble(
                job, tile, (length(some), n, m), (height, columns), symmetric=symmetric, out=target
            )

        parts = [part(some) for some in spans(batches, together)]
        return concatenated(job.xp, parts) if out is None else out

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        def part(some: slice) -> Array:
            job.advance(length(some))
            if chosen is None:
                return _values(job, x[some, :], y[some, :])
            return _values(
                job, job.xp.take(x, chosen[0][some], axis=0), job.xp.take(y, chosen[1][some], axis=0)
            )

        count = (x if chosen is None else chosen[0]).shape[0]
        return concatenated(job.xp, [part(some) for some in spans(count, tile_room(job) // _width(job, x))])


def tile_room(job: Job, live: int = LIVE_ARRAYS) -> int:
    """How many values each of `live` arrays may hold."""
    preferred = GPU_TILE if is_cuda(job.xp, job.device) else CPU_TILE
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
    known = {total(): x @ y.mT}
    known |= {stat("a", i): s for i, s in enumerate(evaluate(tiling.a.stats, {ROW_A: x}))}
    known |= {stat("b", i): s.mT for i, s in enumerate(evaluate(tiling.b.stats, {ROW_A: y}))}
    return evaluate([tiling.value], known)[0]
