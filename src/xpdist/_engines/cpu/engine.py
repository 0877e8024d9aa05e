"""The engine's interface, between the caller's arrays and NumPy views of them."""

from __future__ import annotations

import numpy as np

from xpdist._arrays import Array, to_library, to_numpy
from xpdist._engines.base import Engine
from xpdist._engines.cpu.backward import CpuBackward
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.kernels.matrix import Layout
from xpdist._engines.cpu.matrices import empty_result, fill_matrix, listed_pairs
from xpdist._engines.cpu.nearest import nearest
from xpdist._engines.cpu.strategy import Strategy
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.within import within
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.job import Corpus, Filter, Job


def _wrapped(job: Job, result: Host) -> Array:
    return result if job.xp is np else to_library(result, job.xp, job.device)


class CpuEngine(Engine):
    name = "cpu"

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
        return _wrapped(job, target) if out is None else out

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        x = to_numpy(x)
        batches, n, d = x.shape
        target = empty_result(job, (batches, n * (n - 1) // 2)) if out is None else to_numpy(out)
        fill_matrix(Workload(self.machine, job, d), x, x, target, Layout.CONDENSED)
        return _wrapped(job, target) if out is None else out

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        numbers = None if chosen is None else (to_numpy(chosen[0]), to_numpy(chosen[1]))
        load = Workload(self.machine, job, x.shape[1])
        return _wrapped(job, listed_pairs(load, to_numpy(x), to_numpy(y), numbers))

    def _search(self, job: Job, x: Array, corpus: Corpus, allow: Filter) -> tuple[Strategy, Window]:
        y = to_numpy(corpus.rows)
        window = Window.whole(y if x is corpus.rows else to_numpy(x), y, allow)
        return Strategy(Workload(self.machine, job, y.shape[2]), window, corpus), window

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        values, indices = nearest(*self._search(job, x, corpus, allow), k)
        return _wrapped(job, values), _wrapped(job, indices)

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        values, indices, offsets = within(*self._search(job, x, corpus, allow), radius)
        return _wrapped(job, values), _wrapped(job, indices), _wrapped(job, offsets)
