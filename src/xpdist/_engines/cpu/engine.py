"""The engine's interface. Its kernels work on NumPy arrays, so it takes views of any tensors."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    Namespace,
    Precision,
    dtype_name,
    from_host,
    to_numpy,
    tracks_gradient,
    viewed_bits,
)
from xpdist._engines.base import Engine, Reducer, Squareform
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.backward import CpuBackward
from xpdist._engines.cpu.copying import converted, squareform
from xpdist._engines.cpu.kernels.reading import is_readable
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus, Pairs, Shape
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Reduction
from xpdist._llvm.machine import Machine

# These are the dtypes of torch whose memory NumPy can view.
_SHARED_DTYPES = frozenset(
    ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
)
_SEARCHES = "top_k", "threshold"


class CpuEngine(Engine):
    name, package, reducers = "cpu", __package__, ("store", "top_k", "threshold", "aggregate")
    probing = _SEARCHES

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.backward = CpuBackward(self)

    def run(self, job: Job, pairs: Pairs, reduction: Reduction) -> Any:
        if job.xp is np:
            return Engine.run(self, job, pairs, reduction)
        result = Engine.run(self, job, self.viewed(job, pairs), reduction.converted(to_numpy))
        if isinstance(result, tuple):
            record: Any = type(result)
            return record(*[field if field is None else from_host(field, job.xp) for field in result])
        return from_host(result, job.xp)

    def has_kernels(self, problem: Problem) -> bool:
        return problem.reduction in self.reducers and not (problem.filter.grouped and problem.filter.probed)

    def reducer(self, problem: Problem) -> Reducer:
        if problem.blocks is not None and problem.reduction in _SEARCHES and not problem.filter.probed:
            from xpdist._engines.cpu.search import large_groups

            if large_groups.are_among(problem):
                return large_groups
        return super().reducer(problem)

    def block_sizes(self, pairs: Pairs) -> Hashable:
        from xpdist._engines.cpu.search.block_list import BlockList

        n, probes = pairs.extent.n, pairs.allow.probes[0].shape[2] if pairs.allow.probes else 1
        return BlockList.of(self.machine, pairs.allow, with_members=False).sizes(n, probes)

    def has_sparse_bits(self, pairs: Pairs, reduction: Reduction) -> bool:
        if reduction.name not in _SEARCHES or pairs.x.shape[1] * pairs.y.size < tuning.WORTH_FOLDING:
            return False
        sample = pairs.y[0, :: pairs.y.shape[1] // tuning.DENSITY_SAMPLE + 1]
        bits = int.from_bytes(sample.tobytes(), "little").bit_count()
        return bits <= len(sample) * tuning.MOST_FOLDED_BITS[reduction.name]

    def viewed(self, job: Job, pairs: Pairs) -> Pairs:
        kind, x, y, allow, numbers, corpus = pairs
        left, numbers = viewed_bits(x), numbers and (to_numpy(numbers[0]), to_numpy(numbers[1]))
        return Pairs(kind, left, left if y is x else viewed_bits(y), allow.map(to_numpy), numbers, corpus)

    def strides(self, rows: Array) -> Shape | None:
        flags = rows.flags
        return None if flags.c_contiguous and flags.aligned else rows.strides

    def reuse(self, corpus: Corpus, n: int) -> int:
        """The queries that the corpus has served, with these, rounded down to a power of two."""
        corpus.reads += n
        if corpus.codes is not None:
            # Codes that exist cost nothing more, even if they were adopted and have served no query yet.
            return tuning.MOST_REUSE
        return 1 << min(corpus.reads, tuning.MOST_REUSE).bit_length() - 1

    def check(self, problem: Problem) -> None:
        dtypes = problem.x_dtype, problem.y_dtype
        converts = problem.reduction == "store" and problem.listed is None
        problem.check(converts=converts and all(map(is_readable, dtypes)))

    def reads(self, job: Job, rows: Array) -> bool:
        return is_readable(rows.dtype) if job.xp is np else dtype_name(rows.dtype) in _SHARED_DTYPES

    def converted(self, job: Job, rows: Array, dtype: Precision) -> Array | None:
        if rows.ndim != 2 or rows.shape[0] * rows.shape[1] < tuning.LEAST_CONVERTED or tracks_gradient(rows):
            return None
        if not self.reads(job, rows):
            return None
        return from_host(converted(self.machine, viewed_bits(rows), dtype, job.threads), job.xp)

    def squareform(
        self, xp: Namespace, lead: Shape, n: int, dtype: str, threads: int, *, square: bool
    ) -> Squareform:
        convert = squareform(self.machine, lead, n, np.dtype(dtype), threads, square)
        if xp is np:
            return convert
        return lambda d: None if (result := convert(to_numpy(d))) is None else from_host(result, xp)


engine_for = cache(CpuEngine)
