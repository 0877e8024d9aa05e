"""The rows of each query's group within a radius: one scan counts the candidates, and another lists them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._base.spans import length
from xpdist._engines.base import Executable
from xpdist._engines.gpu import cost, tuning
from xpdist._engines.gpu.candidates import fitting, rescored
from xpdist._engines.gpu.grouped_top_k import GroupedPlan
from xpdist._engines.gpu.kernels.grouped import within_spans
from xpdist._engines.gpu.scan import Scan
from xpdist._engines.gpu.sorting import KeyLists
from xpdist._engines.gpu.threshold import HitFinder, may_cancel
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Whole
from xpdist._engines.reductions.ranking import Hits
from xpdist._engines.reductions.threshold import Inside, Threshold


def estimates(problem: Problem) -> dict[GroupedPlan, float]:
    assert problem.graph is not None
    # No widening of the radius allows for the rounding of a sum that cancels, so that must be exact.
    tiling, costs = problem.graph.tiling, cost.scan_costs(problem)
    if tiling is not None and may_cancel(tiling):
        costs.pop("unpacked", None)
    return {GroupedPlan(kernel): 2 * each * tuning.SECONDS_A_TERM for kernel, each in costs.items()}


def build(problem: Problem, plan: GroupedPlan) -> Executable:
    room = cost.candidate_room(problem.max_memory)

    def search(finder: HitFinder, pairs: Pairs, reduction: Threshold) -> Inside:
        whole = Whole(finder.job, "all", pairs.extent)
        size = whole.extent._replace(n=room)
        if whole.extent.n <= room:
            scan = Scan.of(problem, finder.job, pairs, plan.kernel)
            scan = scan._replace(search=scan.search.bounded(reduction))
            parts = scan.parts(min(room // whole.extent.n, whole.extent.m // scan.shape.held))
            counts = _counts(finder, scan, parts)
            if counts.sum(axis=1).max() <= room:
                return finder.gathered(scan.search, _hits(finder, scan, counts, room))
            # The candidates of one query must fit.
            size = size._replace(m=room)
        blocks = whole.blocks(size)
        return reduction.merge(
            whole, ((b, search(finder, b.of(pairs), reduction.for_block(b))) for b in blocks)
        )

    def run(job: Job, pairs: Pairs, reduction: Threshold) -> Inside:
        return search(HitFinder(job, problem, reduction), pairs, reduction)

    return run


def _counts(finder: HitFinder, scan: Scan, parts: int) -> np.ndarray[Any, Any]:
    """The candidates in each part of each query's span. This waits for the GPU."""
    counts = scan.search.launcher.empty((scan.search.extent.n, parts), "int64")
    scan.launch(within_spans, parts, finder.widened(scan.search), counts, counts, counts, counts, 0)
    return to_numpy(counts)


def _hits(finder: HitFinder, scan: Scan, counts: np.ndarray[Any, Any], room: int) -> Iterator[Hits]:
    search, launcher, totals = scan.search, scan.search.launcher, counts.sum(axis=1)
    parts, radius = counts.shape[1], finder.widened(search)
    for some in fitting(totals, room):
        offsets, hits = np.zeros(counts.size + 1, np.int64), None
        offsets[1:].reshape(counts.shape)[some] = counts[some]
        if total := int(np.cumsum(offsets, out=offsets)[-1]):
            starts = launcher.job.xp.asarray(offsets, device=launcher.job.device)
            owners, entries = launcher.empty((total,), "int64"), launcher.empty((total,), "int64")
            scan.launch(within_spans, parts, radius, starts, starts, owners, entries, 1)
            lists = KeyLists(*rescored(search, entries, 1, owners), int(totals[some].max()), owners)
            hits = finder.inside(search, lists, 1)
        finder.count(0 if hits is None else hits.values.shape[0], length(some) * search.extent.m)
        if hits is not None:
            yield hits
