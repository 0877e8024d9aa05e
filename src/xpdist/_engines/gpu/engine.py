"""The engine's interface, on one GPU and for one array library."""

from __future__ import annotations

from functools import partial
from typing import Any

from xpdist._base.arrays import Array, contiguous, tracks_gradient
from xpdist._engines.base import Engine
from xpdist._engines.gpu import matrices
from xpdist._engines.gpu.backward import GpuBackward
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.kernels.arguments import RawRows
from xpdist._engines.gpu.kernels.pairwise import listed_pairs
from xpdist._engines.gpu.nearest import nearest
from xpdist._engines.gpu.ordering import order_similarities
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.replays import Recording, Repeat, repeatable
from xpdist._engines.gpu.within import Within
from xpdist._engines.gpu.work import Work, batches_of
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus, Filter, Pairs
from xpdist._engines.reductions.threshold import Inside
from xpdist._engines.reductions.top_k import Nearest

# Alignments of its arrays and strides of its filter for which one search keeps replays.
MOST_LAYOUTS = 64


class GpuEngine(Engine):
    name = "gpu"

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.backward = GpuBackward(self, gpu)

    def _start(self, job: Job, x: Array, y: Array) -> tuple[Work, Array, Array]:
        work = Work(self.gpu, job, x, y)
        left = work.readable(x)
        return work, left, left if y is x else work.readable(y)

    def run(self, job: Job, pairs: Pairs, reduction: Any) -> Any:
        """TRANSITIONAL"""
        x, y, corpus = pairs.x, pairs.y, pairs.corpus or Corpus(pairs.y)
        if reduction.name == "top_k":
            return Nearest(*self.nearest(job, x, corpus, reduction.k, pairs.allow))
        if reduction.name == "threshold":
            return Inside(*self.within(job, x, corpus, reduction.radius, pairs.allow))
        if pairs.kind == "listed":
            return self.pairs(job, x, y, pairs.numbers)
        if pairs.kind == "triangle":
            return self.condensed(job, x, reduction.out)
        return self.matrix(job, x, None if y is x else y, reduction.out)

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        if out is None:
            right = x if y is None else y
            out = self.gpu.empty((batches_of(x, right), x.shape[1], right.shape[1]), job.dtype)
        self._fill(job, x, y, out)
        return out

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        batches, n, _ = x.shape
        if out is None:
            out = self.gpu.empty((batches, n * (n - 1) // 2), job.dtype)
        self._condense(job, x, out)
        return out

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        count = (x if chosen is None else chosen[0]).shape[0]
        out = self.gpu.empty((count,), job.dtype)
        if count:
            self._pair(job, x, y, out, *(chosen or ()))
        job.advance(count)
        return out

    def _fill(self, job: Job, x: Array, y: Array | None, out: Array) -> Recording | None:
        symmetric = y is None and job.formula.symmetric
        work, x, y = self._start(job, x, x if y is None else y)
        fill = partial(matrices.fill, work, x, y, out, symmetric=symmetric, condensed=False)
        return repeatable(work, ("matrix", symmetric), (x, y, out), fill)

    def _condense(self, job: Job, x: Array, out: Array) -> Recording | None:
        work, x, _ = self._start(job, x, x)
        fill = partial(matrices.fill, work, x, x, out, symmetric=False, condensed=True)
        return repeatable(work, "condensed", (x, x, out), fill) if x.shape[1] > 1 else None

    def _pair(self, job: Job, x: Array, y: Array, out: Array, *chosen: Array) -> Recording | None:
        (work, x, y), count = self._start(job, x, y), out.shape[0]
        arguments = RawRows(x, 0, 0), RawRows(y, 0, 0), *(chosen or (None, None)), out, count
        launch = partial(work.launch_pairs, listed_pairs, count, *arguments)
        return repeatable(work, "pairs", (x, y, out, *chosen), launch)

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        work, x, rows = self._start(job, x, corpus.rows)
        return nearest(work, Queries(x, allow), rows, k, corpus if corpus.keep else None)[0]

    def most_similar_first(
        self, job: Job, distances: Array, values: Array, indices: Array
    ) -> tuple[Array, ...]:
        if tracks_gradient(values) or values.shape[-1] < 2 or 0 in values.shape:
            return super().most_similar_first(job, distances, values, indices)
        arrays = contiguous(distances), contiguous(values), contiguous(indices)

        def order() -> Recording | None:
            work = Work(self.gpu, job, values)
            return repeatable(work, "similarities", arrays, partial(order_similarities, work, *arrays))

        repeat = job.decided(("similarities", values.shape), lambda: Repeat(self.gpu, job))
        repeat(arrays, order)
        return arrays[1:]

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        work, x, rows = self._start(job, x, corpus.rows)
        search = Within(work, float(radius), x.shape[1] * rows.shape[1])
        return search.matches(Queries(x, allow), rows, corpus if corpus.keep else None)
