"""The k nearest rows on a GPU: a first pass, and then exact values for the rows that it cannot rule out."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, cast

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import length
from xpdist._engines.base import Executable
from xpdist._engines.gpu import cost, tuning
from xpdist._engines.gpu.candidates import CountedCandidates, GroupKeys, rescored
from xpdist._engines.gpu.first_pass import FirstPass, SearchPlan, groups_up_to, search_estimates
from xpdist._engines.gpu.kernels.arguments import Radius
from xpdist._engines.gpu.search_rows import SearchRows
from xpdist._engines.gpu.sorting import Output, in_order, least, least_in_order
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Whole
from xpdist._engines.reductions.top_k import Nearest, TopK

# The SIMT kernel rounds otherwise than the pairwise one, so groups that nearly tie with the k-th count too.
SPARE_GROUPS = 2
NO_RADIUS = Radius(0.0)


def estimates(problem: Problem) -> dict[SearchPlan, float]:
    k, m = cast(int, problem.setting), problem.m

    def groups(plan: SearchPlan) -> list[int]:
        if plan.prefilter:
            sizes = groups_up_to(tuning.PREFILTER_GROUPS, m // (tuning.GROUPS_A_NEIGHBOUR * k))
            return [size for size in sizes if m >= tuning.FEWEST_GROUPS_A_NEIGHBOUR * k * size]
        # This balances the keys to be selected among with the rows of the best k groups, to be rescored.
        most = math.isqrt(m // (k + SPARE_GROUPS)) if m > tuning.UNGROUPED_ROWS else 1
        return groups_up_to(tuning.EXACT_GROUPS, most) if plan.kernel == "tiles" else [1]

    def fits(plan: SearchPlan) -> bool:
        if plan.prefilter and not cost.neighbour_room(problem.max_memory, problem.batches * problem.n, k):
            return False
        return (first := FirstPass(problem, plan)).fits_in_one_piece(_query_bytes(first, k))

    return search_estimates(problem, groups, fits)


def build(problem: Problem, plan: SearchPlan) -> Executable:
    k = cast(int, problem.setting)
    first, gpu, shape = FirstPass(problem, plan), problem.engine.gpu, (problem.batches, problem.n, k)
    room = cost.neighbour_room(problem.max_memory, problem.batches * problem.n, k)
    allocators = [gpu.allocator(shape, problem.dtype), gpu.allocator(shape, "int64")]
    allocators += [gpu.allocator((1,), "int64")] if plan.prefilter else []

    def finish(results: list[Array], found: GroupKeys) -> None:
        if plan.prefilter:
            _by_appending(found, _winners(found, k), (results[0], results[1]), results[2], room)
        else:
            _from_values(found, first.is_exact, k, (results[0], results[1]))

    def run(job: Job, pairs: Pairs, _: TopK) -> Nearest:
        search = first.search_rows(job, pairs)
        if plan.one_piece and search.corpus is pairs.corpus:
            values, indices, *used = results = [allocate() for allocate in allocators]
            first.in_one_piece(search, None, results, partial(finish, results))
            # Only a prefilter waits for the GPU, to learn whether its candidates fitted.
            if not used or used[0].item() <= room:
                job.advance(problem.batches * problem.n * problem.m)
                return Nearest(values, indices)
            del values, indices, results
        return _in_blocks(first, search, k, report=True)

    return run


def _query_bytes(first: FirstPass, k: int) -> int:
    """The scratch for a query besides its keys and candidates."""
    return (k + SPARE_GROUPS) * (64 + (0 if first.is_prefilter else 20 * first.group))


def _in_blocks(first: FirstPass, search: SearchRows, k: int, *, report: bool) -> Nearest:
    """Searches blocks whose scratch fits. If it is to `report` its progress, it tells the job."""
    launcher, job, (batches, n, m) = search.launcher, search.launcher.job, search.extent
    size = first.block_size(search.extent, search.corpus is not None, _query_bytes(first, k))
    if size.batches < batches or size.m < m:
        if search.corpus is not None:
            return _in_blocks(first, search._replace(corpus=None), k, report=report)
        whole = Whole(job, "all", search.extent)
        parts = (
            (block, _in_blocks(first, search.against(block), min(k, length(block.rows)), report=report))
            for block in whole.blocks(size._replace(n=n))
        )
        return TopK(k).merge(whole, parts)
    if first.is_prefilter and m < k * first.group:
        return _without_prefilter(first.problem, search, k, report=report)
    values, indices = launcher.empty((batches, n, k), job.dtype), launcher.empty((batches, n, k), "int64")
    left_out = []
    for queries, found in first.in_steps(search, size.n):
        out = values[:, queries], indices[:, queries]
        if first.is_prefilter:
            left_out.append(_from_bounds(found, k, out) + queries.start)
        else:
            _from_values(found, first.is_exact, k, out)
        del found
        job.advance(batches * length(queries) * m * report)
    if (count := sum(map(len, left_out))) and (batches > 1 or count == n):
        return _without_prefilter(first.problem, search, k, report=False)
    if count:
        places = job.xp.asarray(np.concatenate(left_out), device=job.device)
        rest = _without_prefilter(first.problem, search.chosen(places), k, report=False)
        values[0, places], indices[0, places] = rest.distances[0], rest.indices[0]
    return Nearest(values, indices)


def _without_prefilter(problem: Problem, search: SearchRows, k: int, *, report: bool) -> Nearest:
    """Plans afresh for these rows, which are a part of the problem's."""
    forced = ("prefilter", None), *problem.forced
    part = problem._replace(x_shape=search.x.shape, y_shape=search.y.shape, setting=k, forced=forced)
    first = FirstPass(part, part.engine.plan(part)[0])
    return _in_blocks(first, search._replace(corpus=None), k, report=report)


def _from_values(found: GroupKeys, exact: bool, k: int, out: Output) -> None:
    """The k best rows lie in the k groups that come first by best value, and then by index."""
    launcher = found.search.launcher
    if exact and found.group == 1:
        least_in_order(launcher, found.keys, None, k, out)
    else:
        best = least(launcher, found.keys, min(k + (0 if exact else SPARE_GROUPS), found.keys.shape[1]))
        least_in_order(launcher, *rescored(found.search, best, found.group), k, out)


def _winners(found: GroupKeys, k: int) -> Array:
    """The exact keys of k rows with the best bounds. No neighbour is worse than the worst of these."""
    return rescored(found.search, least(found.search.launcher, found.keys, k, found.group), 1)[0]


def _most_candidates(found: GroupKeys, k: int) -> int:
    return cost.most_candidates(found.search.y.shape[1], found.search.launcher.d) + 4 * k


def _by_appending(found: GroupKeys, winners: Array, out: Output, used: Array, room: int) -> None:
    """Queues the rest of the search without waiting. It has filled `out` unless `used` ends over `room`."""
    k = winners.shape[1]
    most = min(_most_candidates(found, k), tuning.LONGEST_APPEND)
    in_order(found.search.launcher, found.appended(winners, NO_RADIUS, used, most, room), out, k)


def _from_bounds(found: GroupKeys, k: int, out: Output) -> np.ndarray[Any, Any]:
    """Fills `out`, except for the queries that it returns, which have too many candidates."""
    launcher, winners = found.search.launcher, _winners(found, k)
    if room := cost.neighbour_room(launcher.job.max_memory, winners.shape[0], k):
        _by_appending(found, winners, out, used := launcher.empty((1,), "int64"), room)
        if used.item() <= room:
            return np.empty(0, np.int64)
    if found.search.allow.is_active:
        out[0][...], out[1][...] = math.nan, -1
    room = cost.candidate_room(launcher.job.max_memory)
    candidates = CountedCandidates(found, winners, NO_RADIUS, min(_most_candidates(found, k), room))
    del winners
    for queries in candidates.spans(room):
        if (lists := candidates.listed(queries)) is not None:
            in_order(launcher, lists, out, k)
        del lists
    return candidates.left_out
