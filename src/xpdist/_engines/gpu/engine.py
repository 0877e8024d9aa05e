"""The engine's interface, on one GPU and for one array library."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from xpdist._base.arrays import Array, contiguous, tracks_gradient
from xpdist._engines.base import Engine, Repeated, RepeatedSearch
from xpdist._engines.gpu import matrices
from xpdist._engines.gpu.backward import GpuBackward
from xpdist._engines.gpu.bursts import Replay
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.kernels.pairs import listed_pairs
from xpdist._engines.gpu.kernels.records import Rows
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
    self_contained = True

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

    def repeated_matrix(self, job: Job, same: bool) -> Repeated:
        return self._repeated(
            job,
            lambda x, y: (x.shape[0], y.shape[0]),
            lambda x, y, out: self._fill(job, x[None], None if same else y[None], out[None]),
            same,
        )

    def repeated_batches(self, job: Job) -> Repeated:
        return self._repeated(
            job,
            lambda x, y: (batches_of(x, y), x.shape[1], y.shape[1]),
            lambda x, y, out: self._fill(job, x, None if y is None else y[...], out),
        )

    def repeated_condensed(self, job: Job) -> Repeated:
        return self._repeated(
            job,
            lambda x, _: (math.comb(x.shape[0], 2),),
            lambda x, _, out: self._condense(job, x[None], out[None]),
            same=True,
        )

    def repeated_pairs(self, job: Job) -> Repeated:
        return self._repeated(
            job, lambda x, _: x.shape[:1], lambda x, y, out: self._pair(job, x, y[...], out)
        )

    def _repeated(
        self,
        job: Job,
        shape_of: Callable[[Array, Array], tuple[int, ...]],
        fill: Callable[[Array, Array, Array], Recording | None],
        same: bool = False,
    ) -> Repeated:
        """A call that has `fill` record its launches on x, y and the result, and then replays them."""
        repeat, allocate = Repeat(self.gpu, job), None

        def call(x: Array, y: Array) -> Array:
            nonlocal allocate
            right = x if same or y is None else y
            if allocate is None:
                allocate = self.gpu.allocator(shape_of(x, right), job.dtype)
            out = allocate()
            repeat((x, right, out), fill, x, y, out)
            return out

        return call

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
        arguments = Rows(x, 0, 0), Rows(y, 0, 0), *(chosen or (None, None)), out, count
        launch = partial(work.launch_pairs, listed_pairs, count, *arguments)
        return repeatable(work, "pairs", (x, y, out, *chosen), launch)

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        work, x, rows = self._start(job, x, corpus.rows)
        return nearest(work, Queries(x, allow), rows, k, corpus if corpus.keep else None)[0]

    def repeated_nearest(self, job: Job, k: int, kept: Corpus | None) -> RepeatedSearch:
        address, strides, replays = self.gpu.address, self.gpu.strides, dict[Hashable, Replay]()

        def search(x: Array, y: Array, allow: Filter) -> tuple[Array, Array]:
            arrays = x, kept.rows if kept else x if y is None else y
            filters = (allow.mask,) * (allow.mask is not None) + (allow.labels or ())
            layout = y is None, *[address(each) % 16 for each in arrays + filters], *map(strides, filters)
            replay = replays.get(layout)
            if replay is not None and (found := replay(arrays + filters)):
                return found
            x = x[None]
            work, left, rows = self._start(job, x, kept.rows if kept else x if y is None else y[None])
            # A recording takes one array that is given twice for one address.
            allow = allow._replace(labels=allow.labels and (allow.labels[0], allow.labels[1][...]))
            found, replay = nearest(work, Queries(left, allow), rows, k, kept, in_steps=replay is not None)
            uncopied = [*map(address, arrays)] == [address(left), address(rows)]
            if replay is not None and uncopied and len(replays) < MOST_LAYOUTS:
                replays[layout] = replay
            return found[0][0], found[1][0]

        return search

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
