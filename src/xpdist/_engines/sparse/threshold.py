"""The sparse rows within a radius."""

from __future__ import annotations

from functools import partial

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import length
from xpdist._engines.base import Executable
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.threshold import Inside, Threshold, check_hits, one_after_another
from xpdist._engines.sparse.sweep import SparsePlan, Sweep, usable_threads
from xpdist._engines.sparse.sweep import estimates as estimates
from xpdist._llvm.parallel import parallel_map


def build(problem: Problem, plan: SparsePlan) -> Executable:
    return partial(_search, problem, plan)


def _search(problem: Problem, plan: SparsePlan, job: Job, pairs: Pairs, reduction: Threshold) -> Inside:
    sweep, radii = Sweep(problem, plan, job, pairs), np.full(problem.n, reduction.radius, job.dtype)
    no_hits = [np.empty(0, dtype) for dtype in ("int64", job.dtype, "int64")]
    found = {rows.start: [no_hits] for rows in sweep.bands}
    counts = dict.fromkeys(found, 0)

    def select(rows: slice, columns: slice, tile: Array) -> None:
        chosen, allowed = ~(tile > radii[rows, None]), sweep.allowed(rows, columns)
        hits = sweep.hits(rows, columns, tile, chosen if allowed is None else chosen & allowed)
        inside = hits.values <= radii[rows][hits.queries]
        found[rows.start].append([field[inside] for field in hits])
        counts[rows.start] += int(np.count_nonzero(inside))
        check_hits(job, sum(counts.values()))

    def ordered(rows: slice) -> Inside:
        return Inside.ordered(length(rows), *map(np.concatenate, zip(*found.pop(rows.start), strict=True)))

    sweep.run(select)
    return one_after_another(parallel_map(ordered, sweep.bands, usable_threads(job)))
