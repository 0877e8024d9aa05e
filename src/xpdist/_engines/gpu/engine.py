"""The engine's interface, on one GPU and for one array library."""

from __future__ import annotations

import math
from typing import cast

from xpdist._base.arrays import Array, Namespace, contiguous, is_contiguous, tracks_gradient
from xpdist._engines.base import Engine, Reducer, Squareform
from xpdist._engines.gpu import large_groups
from xpdist._engines.gpu.backward import GpuBackward
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.kernels.squareform import to_condensed, to_square
from xpdist._engines.gpu.launcher import Launcher
from xpdist._engines.gpu.sorting import order_similarities
from xpdist._engines.gpu.tile_shapes import triangle_tiles
from xpdist._engines.gpu.tuning import MOST_GROUPED_NEIGHBOURS
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs, Shape
from xpdist._engines.problem import Problem


class GpuEngine(Engine):
    name, package = "gpu", __package__
    reducers = ("store", "top_k", "threshold", "aggregate", "grouped_top_k", "grouped_threshold")
    probing = ("grouped_top_k", "grouped_threshold")

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.backward = GpuBackward(self)

    def reducer(self, problem: Problem) -> Reducer:
        """A search within groups or cells has kernels of its own."""
        form, name = problem.filter, f"grouped_{problem.reduction}"
        if (form.grouped or form.probed) and name in self.reducers:
            if not form.probed and large_groups.may_be_among(problem):
                return large_groups
            problem = problem._replace(reduction=name)
        return super().reducer(problem)

    def has_kernels(self, problem: Problem) -> bool:
        too_long = (
            problem.reduction == "grouped_top_k" and cast(int, problem.setting) > MOST_GROUPED_NEIGHBOURS
        )
        return problem.reduction in self.reducers and not too_long

    def strides(self, rows: Array) -> Shape | None:
        return None if is_contiguous(rows) else tuple(rows.itemsize * step for step in self.gpu.strides(rows))

    def block_sizes(self, pairs: Pairs) -> int | None:
        """How many cells a query may probe."""
        return pairs.allow.probes and pairs.allow.probes[0].shape[2]

    def check(self, problem: Problem) -> None:
        problem.check(converts=False)

    def most_similar_first(
        self, job: Job, distances: Array, values: Array, indices: Array
    ) -> tuple[Array, ...]:
        if tracks_gradient(values) or values.shape[-1] < 2 or 0 in values.shape:
            return super().most_similar_first(job, distances, values, indices)
        arrays = contiguous(distances), contiguous(values), contiguous(indices)
        launcher, key = Launcher(self.gpu, job, values), (self, job.graph, values.shape, values.dtype)
        launcher.captured((*key, distances.dtype), arrays, lambda: order_similarities(launcher, *arrays))
        return arrays[1:]

    def squareform(
        self, xp: Namespace, lead: Shape, n: int, dtype: str, threads: int, *, square: bool
    ) -> Squareform:
        gpu, (programs, settings) = self.gpu, triangle_tiles(math.prod(lead), n)
        kernel, shape = (to_square, (n, n)) if square else (to_condensed, (math.comb(n, 2),))

        def convert(source: Array) -> Array:
            out = gpu.empty(lead + shape, dtype)
            gpu.launch(gpu.stream(), kernel, programs, (source, out, n), settings)
            return out

        return convert
