"""The k nearest rows of each query's group or cells: a scan that keeps the best, and their exact values."""

from __future__ import annotations

from typing import NamedTuple, cast

from xpdist._base.arrays import Array, contiguous
from xpdist._engines.base import Executable
from xpdist._engines.gpu import cost, tuning
from xpdist._engines.gpu.candidates import rescored
from xpdist._engines.gpu.kernels.grouped import best_in_spans
from xpdist._engines.gpu.scan import Scan, spans_a_query
from xpdist._engines.gpu.sorting import Output, least, least_in_order
from xpdist._engines.gpu.tile_shapes import ScanKernel, power_of_two
from xpdist._engines.gpu.top_k import SPARE_GROUPS
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Whole
from xpdist._engines.reductions.ranking import reordered
from xpdist._engines.reductions.top_k import Nearest, TopK

# A key with its index, and their copies while they are selected among and sorted.
BYTES_A_KEY, BYTES_A_PROBED_KEY = 40, 80


class GroupedPlan(NamedTuple):
    kernel: ScanKernel
    group: int = 1
    """Corpus rows for each key."""


def estimates(problem: Problem) -> dict[GroupedPlan, float]:
    keep, costs = cast(int, problem.setting) + SPARE_GROUPS, cost.scan_costs(problem)
    found = {GroupedPlan("pairs"): costs["pairs"] * tuning.SECONDS_A_TERM}
    if "unpacked" in costs and keep * (problem.item_bytes + 4) <= tuning.LIST_BYTES_A_THREAD:
        group = tuning.SCAN_GROUP if problem.d <= tuning.SHORTEST_ROW and not problem.filter.probed else 1
        found[GroupedPlan("unpacked", group)] = costs["unpacked"] * tuning.SECONDS_A_TERM
    return found


def build(problem: Problem, plan: GroupedPlan) -> Executable:
    k, extent = cast(int, problem.setting), Extent(problem.batches, problem.n, problem.m)
    keep = k + SPARE_GROUPS
    # Half of the scratch is for the lists of the scan, and half for the rows that are rescored.
    key_bytes = BYTES_A_PROBED_KEY if problem.filter.probed else BYTES_A_KEY
    lists = max(problem.max_memory // (2 * keep * key_bytes), 1)
    queries = max(lists // (plan.group * spans_a_query(problem)), 1)
    size = Extent(min(max(queries // extent.n, 1), extent.batches), min(queries, extent.n), extent.m)

    def fill(scan: Scan, out: Output) -> None:
        launcher, (batches, _, m) = scan.search.launcher, scan.search.extent
        spans = batches * scan.span_count
        parts = scan.parts(min(lists // spans, m // (tuning.GROUPS_A_KEPT_GROUP * keep * plan.group)))
        keys, best = (launcher.empty((spans, parts * keep), t) for t in (launcher.key_dtype, "int64"))
        scan.launch(best_in_spans, parts, keys, best, keep, GROUP=plan.group, SLOTS=power_of_two(keep))
        if problem.filter.probed:
            keys, best = _by_query(scan, keys, best)
        best = best if best.shape[1] == keep else least(launcher, keys, keep, labels=best)
        least_in_order(launcher, *rescored(scan.search, best, plan.group), k, out)

    def search(job: Job, pairs: Pairs) -> Nearest:
        scan, (batches, n, m) = Scan.of(problem, job, pairs, plan.kernel), pairs.extent
        launcher = scan.search.launcher
        out = launcher.empty((batches, n, k), job.dtype), launcher.empty((batches, n, k), "int64")
        if problem.filter.probed:
            fill(scan, out)
        else:
            launcher.captured((fill, *scan.key), (*scan.arrays, *out), lambda: fill(scan, out))
        job.advance(batches * n * m)
        return Nearest(*out)

    def run(job: Job, pairs: Pairs, reduction: TopK) -> Nearest:
        if size == extent:
            return search(job, pairs)
        whole = Whole(job, "all", extent)
        return reduction.merge(whole, ((block, search(job, block.of(pairs))) for block in whole.blocks(size)))

    return run


def _by_query(scan: Scan, keys: Array, places: Array) -> tuple[Array, Array]:
    """Joins the lists of each query's cells in the order of their rows, by which ties are broken.

    The array library does this, so it cannot be among captured launches.
    """
    xp, (batches, n, m), spans = scan.search.launcher.job.xp, scan.search.extent, scan.spans
    rows = xp.where(places < m, spans.order[xp.clip(places, max=m - 1)], m)
    by_query, shape = xp.argsort(spans.queries), (batches, scan.span_count, -1)
    keys, rows = (xp.reshape(xp.reshape(a, shape)[:, by_query], (batches * n, -1)) for a in (keys, rows))
    keys, rows = map(contiguous, reordered(xp, xp.argsort(rows, axis=1), keys, rows))
    return keys, rows
