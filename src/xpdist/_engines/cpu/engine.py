"""The engine's interface, between the caller's arrays and NumPy views of them."""

from __future__ import annotations

from functools import partial

import numpy as np

from xpdist._base.arrays import Array, Precision, dtype_name, from_host, to_numpy, tracks_gradient
from xpdist._engines.base import Engine, Repeated, RepeatedSearch
from xpdist._engines.cpu.backward import CpuBackward
from xpdist._engines.cpu.copying import LEAST_CONVERTED, converted
from xpdist._engines.cpu.kernels.reading import is_readable
from xpdist._engines.cpu.matrices import condensed, matrix, pairs
from xpdist._engines.cpu.results import filled, repeated
from xpdist._engines.job import Corpus, Filter, Job
from xpdist._llvm.machine import Machine

# Those of torch that NumPy can view.
_SHARED_DTYPES = frozenset(
    ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
)


class CpuEngine(Engine):
    name = "cpu"
    self_contained = True

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.backward = CpuBackward(self, machine)

    def reads(self, job: Job, rows: Array) -> bool:
        name = dtype_name(rows.dtype)
        if job.xp is not np and name not in _SHARED_DTYPES:
            return False
        return is_readable(self.machine, rows.dtype if job.xp is np else np.dtype(name))

    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        return filled(job, partial(matrix, self.machine), x, y, out)

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        return filled(job, partial(condensed, self.machine), x, None, out)

    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        numbers = None if chosen is None else (to_numpy(chosen[0]), to_numpy(chosen[1]))
        return filled(job, partial(pairs, self.machine, chosen=numbers), x, y)

    def repeated_matrix(self, job: Job, same: bool) -> Repeated:
        return repeated(job, partial(matrix, self.machine), same)

    def repeated_batches(self, job: Job) -> Repeated:
        return self.repeated_matrix(job, False)

    def repeated_condensed(self, job: Job) -> Repeated:
        return repeated(job, partial(condensed, self.machine), True)

    def repeated_pairs(self, job: Job) -> Repeated:
        return repeated(job, partial(pairs, self.machine))

    def converted(self, job: Job, rows: Array, dtype: Precision) -> Array | None:
        if rows.ndim != 2 or rows.shape[0] * rows.shape[1] < LEAST_CONVERTED or tracks_gradient(rows):
            return None
        if not self.reads(job, rows):
            return None
        return from_host(converted(self.machine, to_numpy(rows), dtype, job.threads), job.xp)

    # The searches are half of this engine, which a first matrix need not wait for.

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        from xpdist._engines.cpu.searches import nearest

        return nearest(self.machine, job, x, corpus, k, allow)

    def repeated_nearest(self, job: Job, k: int, kept: Corpus | None) -> RepeatedSearch:
        from xpdist._engines.cpu.searches import repeated_nearest

        return repeated_nearest(self.machine, job, k, kept)

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        from xpdist._engines.cpu.radius_searches import within

        return within(self.machine, job, x, corpus, radius, allow)
