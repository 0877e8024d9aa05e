"""Float32 results from another engine's work in float64."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from xpdist._base.arrays import Array, contiguous, is_cuda
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.legacy import assemble, assemble_condensed
from xpdist._engines.pairs import Corpus, Filter
from xpdist._engines.reductions.ranking import best_first, by_query_then_value, offsets_of, owners, reordered

# Values in a tile: on a CPU few enough to be rounded while still in the cache.
CPU_TILE, GPU_TILE = 2**20, 2**26


class Narrowing(Engine):
    """Runs a float32 job whose rows, parameters and graph are float64."""

    def __init__(self, inner: Engine) -> None:
        self.inner = inner
        self.name = inner.name

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        symmetric = y is None and job.formula.symmetric
        y = x if y is None else y
        shape = ((y if x.shape[0] == 1 else x).shape[0], x.shape[1], y.shape[1])
        wide = replace(_widened(job), max_memory=job.max_memory // 2 + 1)
        most = GPU_TILE if is_cuda(job.xp, job.device) else CPU_TILE
        pairs = max(min(wide.max_memory // 16, most) // max(shape[0], 1), 1)
        height = max(min(shape[1], max(math.isqrt(pairs), pairs // max(shape[2], 1))), 1)

        def tile(rows: slice, columns: slice) -> Array:
            left, right = contiguous(x[:, rows, :]), contiguous(y[:, columns, :])
            return _rounded(job, self.inner.matrix(wide, left, right))

        return assemble(job, tile, shape, (height, pairs // height), symmetric=symmetric, out=out)

    def condensed(self, job, x, out=None):
        tile = lambda r, c: self.matrix(job.halved(), contiguous(x[:, r, :]), contiguous(x[:, c, :]))  # noqa: E731
        return assemble_condensed(job.halved(), tile, x.shape[:2], x.shape[1], out)

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        return _rounded(job, self.inner.pairs(_widened(job), x, y, chosen))

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        xp = job.xp
        values, indices = self.inner.nearest(_widened(job), x, corpus, k, allow)
        # Rounding makes new ties, which go by index.
        values, indices = reordered(xp, xp.argsort(indices, axis=-1), _rounded(job, values), indices)
        values, indices = reordered(xp, best_first(xp, values, indices), values, indices)
        return values, indices

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        xp, beyond = job.xp, float(np.nextafter(np.float32(radius), np.float32(math.inf)))
        values, indices, offsets = self.inner.within(_widened(job), x, corpus, beyond, allow)
        queries, values = owners(xp, offsets, values.shape[0]), _rounded(job, values)
        inside = values <= radius
        hits = queries[inside], values[inside], indices[inside]
        queries, values, indices = reordered(xp, xp.argsort(hits[2]), *hits)
        order = by_query_then_value(xp, queries, values)
        queries, values, indices = reordered(xp, order, queries, values, indices)
        return values, indices, offsets_of(xp, queries, x.shape[1])


def _widened(job: Job) -> Job:
    return replace(job, dtype="float64")


def _rounded(job: Job, values: Array) -> Array:
    return job.xp.astype(values, job.real)
