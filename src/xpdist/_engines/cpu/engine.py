"""The engine's interface, between the caller's arrays and NumPy views of them."""

from __future__ import annotations

from xpdist._arrays import Array, Precision, from_host, to_numpy, tracks_gradient
from xpdist._engines.base import Engine
from xpdist._engines.cpu.backward import CpuBackward
from xpdist._engines.cpu.copying import LEAST_CONVERTED, converted
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.kernels.matrix import Layout
from xpdist._engines.cpu.matrices import empty_result, fill_matrix, listed_pairs
from xpdist._engines.cpu.nearest import brief_nearest, is_brief, nearest
from xpdist._engines.cpu.strategy import Strategy
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.within import within
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.job import Corpus, Filter, Job


class CpuEngine(Engine):
    name = "cpu"
    self_contained = True

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.backward = CpuBackward(self, machine)

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        layout = Layout.MIRRORED if y is None and job.formula.symmetric else Layout.FULL
        x = to_numpy(x)
        y = x if y is None else to_numpy(y)
        shape = (max(x.shape[0], y.shape[0]), x.shape[1], y.shape[1])
        target = empty_result(job, shape) if out is None else to_numpy(out)
        fill_matrix(Workload(self.machine, job, x.shape[2]), x, y, target, layout)
        return from_host(target, job.xp) if out is None else out

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        x = to_numpy(x)
        batches, n, d = x.shape
        target = empty_result(job, (batches, n * (n - 1) // 2)) if out is None else to_numpy(out)
        fill_matrix(Workload(self.machine, job, d), x, x, target, Layout.CONDENSED)
        return from_host(target, job.xp) if out is None else out

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        numbers = None if chosen is None else (to_numpy(chosen[0]), to_numpy(chosen[1]))
        load = Workload(self.machine, job, x.shape[1])
        return from_host(listed_pairs(load, to_numpy(x), to_numpy(y), numbers), job.xp)

    def converted(self, job: Job, rows: Array, dtype: Precision) -> Array | None:
        if rows.ndim != 2 or rows.shape[0] * rows.shape[1] < LEAST_CONVERTED or tracks_gradient(rows):
            return None
        return from_host(converted(self.machine, to_numpy(rows), dtype, job.threads), job.xp)

    def _operands(self, job: Job, x: Array, corpus: Corpus) -> tuple[Workload, Host, Host]:
        y = to_numpy(corpus.rows)
        return Workload(self.machine, job, y.shape[2]), y if x is corpus.rows else to_numpy(x), y

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        load, x, y = self._operands(job, x, corpus)
        if is_brief(load, x, y, k, allow):
            values, indices = brief_nearest(load, x, y, k, allow.diagonal)
        else:
            window = Window.whole(x, y, allow)
            values, indices = nearest(Strategy(load, window, corpus, k), window, k)
        return from_host(values, job.xp), from_host(indices, job.xp)

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        load, x, y = self._operands(job, x, corpus)
        window = Window.whole(x, y, allow)
        values, indices, offsets = within(Strategy(load, window, corpus), window, radius)
        return from_host(values, job.xp), from_host(indices, job.xp), from_host(offsets, job.xp)
