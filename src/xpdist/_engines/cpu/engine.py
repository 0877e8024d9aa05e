"""The engine's interface, between the caller's arrays and NumPy views of them."""

from __future__ import annotations

from xpdist._arrays import Array, Precision, from_host, to_numpy, tracks_gradient
from xpdist._engines.base import Engine, Repeated, RepeatedSearch
from xpdist._engines.cpu.backward import CpuBackward
from xpdist._engines.cpu.copying import LEAST_CONVERTED, converted
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.kernels.matrix import Layout
from xpdist._engines.cpu.matrices import matrix_filler, pairs_filler
from xpdist._engines.cpu.results import Fill, Sizes, filled, repeated
from xpdist._engines.cpu.searches import nearest, repeated_nearest
from xpdist._engines.cpu.strategy import Strategy, keeping
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.within import within
from xpdist._engines.cpu.workload import Workload
from xpdist._engines.job import Corpus, Filter, Job


class CpuEngine(Engine):
    name = "cpu"
    self_contained = True

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.backward = CpuBackward(self, machine)

    def _matrix(self, job: Job, x: Sizes, y: Sizes | None) -> tuple[Fill, Sizes]:
        layout = Layout.MIRRORED if y is None and job.formula.symmetric else Layout.FULL
        y = x if y is None else y
        return matrix_filler(Workload(self.machine, job, x[2]), x, y, layout), (max(x[0], y[0]), x[1], y[1])

    def _condensed(self, job: Job, x: Sizes) -> tuple[Fill, Sizes]:
        fill = matrix_filler(Workload(self.machine, job, x[2]), x, x, Layout.CONDENSED)
        return fill, (x[0], x[1] * (x[1] - 1) // 2)

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        return filled(job, *self._matrix(job, x.shape, None if y is None else y.shape), x, y, out)

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        return filled(job, *self._condensed(job, x.shape), x, None, out)

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        numbers = None if chosen is None else (to_numpy(chosen[0]), to_numpy(chosen[1]))
        count = x.shape[0] if numbers is None else len(numbers[0])
        return filled(
            job, pairs_filler(Workload(self.machine, job, x.shape[1]), count, numbers), (count,), x, y
        )

    def repeated_matrix(self, job: Job, same: bool) -> Repeated:
        def prepare(x: Array, y: Array) -> tuple[Fill, Sizes]:
            fill, shape = self._matrix(job, (1, *x.shape), None if same else (1, *y.shape))
            return fill, shape[1:]

        return repeated(job, prepare, same)

    def repeated_batches(self, job: Job) -> Repeated:
        return repeated(job, lambda x, y: self._matrix(job, x.shape, None if y is None else y.shape))

    def repeated_condensed(self, job: Job) -> Repeated:
        def prepare(x: Array, _: Array) -> tuple[Fill, Sizes]:
            fill, shape = self._condensed(job, (1, *x.shape))
            return fill, shape[1:]

        return repeated(job, prepare, True)

    def repeated_pairs(self, job: Job) -> Repeated:
        return repeated(
            job, lambda x, _: (pairs_filler(Workload(self.machine, job, x.shape[1]), len(x)), (len(x),))
        )

    def converted(self, job: Job, rows: Array, dtype: Precision) -> Array | None:
        if rows.ndim != 2 or rows.shape[0] * rows.shape[1] < LEAST_CONVERTED or tracks_gradient(rows):
            return None
        return from_host(converted(self.machine, to_numpy(rows), dtype, job.threads), job.xp)

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        return nearest(self.machine, job, x, corpus, k, allow)

    def repeated_nearest(self, job: Job, k: int, kept: Corpus | None) -> RepeatedSearch:
        return repeated_nearest(self.machine, job, k, kept)

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        y = to_numpy(corpus.rows)
        window = Window.whole(y if x is corpus.rows else to_numpy(x), y, allow)
        strategy = Strategy(
            Workload(self.machine, job, y.shape[2]), window, corpus, keeping(corpus, window.n)
        )
        values, indices, offsets = within(strategy, window, radius)
        return from_host(values, job.xp), from_host(indices, job.xp), from_host(offsets, job.xp)
