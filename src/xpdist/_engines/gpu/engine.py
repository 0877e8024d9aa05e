"""The engine's interface, on one GPU and for one array library."""

from __future__ import annotations

from functools import partial

from xpdist._arrays import Array
from xpdist._engines.base import Engine, Repeated
from xpdist._engines.gpu import matrices
from xpdist._engines.gpu.backward import GpuBackward
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.kernels.pairs import listed_pairs
from xpdist._engines.gpu.kernels.records import Rows
from xpdist._engines.gpu.nearest import nearest
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.replays import Recording, Repeat, repeatable
from xpdist._engines.gpu.within import Within
from xpdist._engines.gpu.work import Work, batches_of
from xpdist._engines.job import Corpus, Filter, Job


class GpuEngine(Engine):
    name = "gpu"

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.backward = GpuBackward(self, gpu)

    def _start(self, job: Job, x: Array, y: Array) -> tuple[Work, Array, Array]:
        work = Work(self.gpu, job, x, y)
        left = work.readable(x)
        return work, left, left if y is x else work.readable(y)

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        if out is None:
            right = x if y is None else y
            out = self.gpu.empty((batches_of(x, right), x.shape[1], right.shape[1]), job.dtype)
        self._fill(job, x, y, out)
        return out

    def repeated_matrix(self, job: Job, same: bool) -> Repeated:
        if job.plan is None or job.plan.columns:
            return super().repeated_matrix(job, same)
        repeat = Repeat(self.gpu)

        def matrix(x: Array, y: Array) -> Array:
            y = x if same else y
            out = self.gpu.empty((x.shape[0], y.shape[0]), job.dtype)
            repeat((x, y, out), lambda: self._fill(job, x[None], None if same else y[None], out[None]))
            return out

        return matrix

    def _fill(self, job: Job, x: Array, y: Array | None, out: Array) -> Recording | None:
        symmetric = y is None and job.formula.symmetric
        work, x, y = self._start(job, x, x if y is None else y)
        fill = partial(matrices.fill, work, x, y, out, symmetric=symmetric, condensed=False)
        return repeatable(work, ("matrix", symmetric), (x, y, out), fill)

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        work, x, _ = self._start(job, x, x)
        batches, n, _ = x.shape
        if out is None:
            out = self.gpu.empty((batches, n * (n - 1) // 2), job.dtype)
        if n > 1:
            fill = partial(matrices.fill, work, x, x, out, symmetric=False, condensed=True)
            repeatable(work, "condensed", (x, out), fill)
        return out

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        work, x, y = self._start(job, x, y)
        count = (x if chosen is None else chosen[0]).shape[0]
        out = self.gpu.empty((count,), job.dtype)
        if count:
            arguments = Rows(x, 0, 0), Rows(y, 0, 0), *(chosen or (None, None)), out, count
            launch = partial(work.launch_pairs, listed_pairs, count, *arguments)
            repeatable(work, "pairs", (x, y, out, *(chosen or ())), launch)
        job.advance(count)
        return out

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        work, x, rows = self._start(job, x, corpus.rows)
        return nearest(work, Queries(x, allow), rows, k, corpus if corpus.keep else None)

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        work, x, rows = self._start(job, x, corpus.rows)
        search = Within(work, float(radius), x.shape[1] * rows.shape[1])
        return search.matches(Queries(x, allow), rows, corpus if corpus.keep else None)
