"""The rows of each query's group or cells within a radius: one scan counts them, and another lists them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._base.spans import length
from xpdist._engines.base import Executable
from xpdist._engines.gpu import cost, tuning
from xpdist._engines.gpu.candidates import fitting, rescored
from xpdist._engines.gpu.grouped_top_k import GroupedPlan
from xpdist._engines.gpu.kernels.grouped import within_spans
from xpdist._engines.gpu.scan import Scan, spans_a_query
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
        size = whole.extent._replace(n=max(room // spans_a_query(problem), 1))
        if whole.extent.n <= size.n:
            scan = Scan.of(problem, finder.job, pairs, plan.kernel)
            scan = scan._replace(search=scan.search.bounded(reduction))
            parts = scan.parts(min(room // scan.span_count, whole.extent.m // scan.shape.held))
            counts = _counts(finder, scan, parts)
            if counts.totals.max() <= room:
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


class _Counts(NamedTuple):
    parts: np.ndarray[Any, Any]
    """The candidates in each part of each span."""
    queries: np.ndarray[Any, Any]
    """The query of each span."""
    totals: np.ndarray[Any, Any]
    """The candidates of each query."""


def _counts(finder: HitFinder, scan: Scan, parts: int) -> _Counts:
    """This waits for the GPU."""
    counts = scan.search.launcher.empty((scan.span_count, parts), "int64")
    scan.launch(within_spans, parts, finder.widened(scan.search), counts, counts, counts, counts, 0)
    queries = np.arange(scan.span_count) if scan.spans.queries is None else to_numpy(scan.spans.queries)
    counts = to_numpy(counts)
    return _Counts(counts, queries, np.bincount(queries, counts.sum(axis=1)).astype(np.int64))


def _hits(finder: HitFinder, scan: Scan, counted: _Counts, room: int) -> Iterator[Hits]:
    search, launcher, (counts, queries, totals) = scan.search, scan.search.launcher, counted
    parts, radius = counts.shape[1], finder.widened(search)
    for some in fitting(totals, room):
        offsets, hits = np.zeros(counts.size + 1, np.int64), None
        wanted = (some.start <= queries) & (queries < some.stop)
        offsets[1:].reshape(counts.shape)[wanted] = counts[wanted]
        if total := int(np.cumsum(offsets, out=offsets)[-1]):
            starts = launcher.job.xp.asarray(offsets, device=launcher.job.device)
            owners, entries = launcher.empty((total,), "int64"), launcher.empty((total,), "int64")
            scan.launch(within_spans, parts, radius, starts, starts, owners, entries, 1)
            if scan.spans.queries is not None:
                # They are listed by cell, and must go by query and then by row.
                order = launcher.job.xp.argsort(owners * search.extent.m + entries)
                owners, entries = owners[order], entries[order]
            lists = KeyLists(*rescored(search, entries, 1, owners), int(totals[some].max()), owners)
            hits = finder.inside(search, lists, 1)
        finder.count(0 if hits is None else hits.values.shape[0], length(some) * search.extent.m)
        if hits is not None:
            yield hits
