"""The engine's interface. Its kernels work on NumPy arrays, so it takes views of any tensors."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, Namespace, Precision, dtype_name, from_host, to_numpy, tracks_gradient
from xpdist._engines.base import Engine, Squareform
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.backward import CpuBackward
from xpdist._engines.cpu.copying import converted, squareform
from xpdist._engines.cpu.kernels.reading import is_readable
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus, Pairs, Shape
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Reduction
from xpdist._llvm.machine import Machine

# These are the dtypes of torch that NumPy can view.
_SHARED_DTYPES = frozenset(
    ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
)


class CpuEngine(Engine):
    name, package, reducers = "cpu", __package__, ("store", "top_k", "threshold")

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.backward = CpuBackward(self)

    def run(self, job: Job, pairs: Pairs, reduction: Reduction) -> Any:
        if job.xp is np:
            return Engine.run(self, job, pairs, reduction)
        result = Engine.run(self, job, self.viewed(job, pairs), reduction)
        if isinstance(result, tuple):
            return type(result)(*[from_host(field, job.xp) for field in result if field is not None])
        return from_host(result, job.xp)

    def viewed(self, job: Job, pairs: Pairs) -> Pairs:
        kind, x, y, allow, numbers, corpus = pairs
        left, numbers = to_numpy(x), numbers and (to_numpy(numbers[0]), to_numpy(numbers[1]))
        return Pairs(kind, left, left if y is x else to_numpy(y), allow.map(to_numpy), numbers, corpus)

    def strides(self, rows: Array) -> Shape | None:
        flags = rows.flags
        return None if flags.c_contiguous and flags.aligned else rows.strides

    def reuse(self, corpus: Corpus, n: int) -> int:
        """The queries that the corpus has served, with these, rounded down to a power of two."""
        corpus.reads += n
        return 1 << min(corpus.reads, tuning.MOST_REUSE).bit_length() - 1

    def check(self, problem: Problem) -> None:
        dtypes = problem.x_dtype, problem.y_dtype
        converts = problem.reduction == "store" and problem.listed is None
        problem.check(converts=converts and all(is_readable(self.machine, dtype) for dtype in dtypes))

    def reads(self, job: Job, rows: Array) -> bool:
        name = dtype_name(rows.dtype)
        if job.xp is not np and name not in _SHARED_DTYPES:
            return False
        return is_readable(self.machine, rows.dtype if job.xp is np else np.dtype(name))

    def converted(self, job: Job, rows: Array, dtype: Precision) -> Array | None:
        if rows.ndim != 2 or rows.shape[0] * rows.shape[1] < tuning.LEAST_CONVERTED or tracks_gradient(rows):
            return None
        if not self.reads(job, rows):
            return None
        return from_host(converted(self.machine, to_numpy(rows), dtype, job.threads), job.xp)

    def squareform(
        self, xp: Namespace, lead: Shape, n: int, dtype: str, threads: int, *, square: bool
    ) -> Squareform:
        convert = squareform(self.machine, lead, n, np.dtype(dtype), threads, square)
        if xp is np:
            return convert
        return lambda d: None if (result := convert(to_numpy(d))) is None else from_host(result, xp)


engine_for = cache(CpuEngine)
