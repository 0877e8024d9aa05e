"""The rows within a radius on a GPU: a first pass, and then exact values for the rows that it admits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from xpdist._base.arrays import Array, Namespace, copied
from xpdist._base.spans import ceil_div, concatenated, length
from xpdist._engines.base import Executable
from xpdist._engines.gpu import cost, tuning
from xpdist._engines.gpu.candidates import CountedCandidates, GroupKeys
from xpdist._engines.gpu.first_pass import FirstPass, SearchPlan, groups_up_to, search_estimates
from xpdist._engines.gpu.kernels.arguments import Radius
from xpdist._engines.gpu.kernels.candidates import count_hits, prefix_sum
from xpdist._engines.gpu.search_rows import SearchRows
from xpdist._engines.gpu.sorting import KeyLists, in_order, persistent_programs
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.base import Whole
from xpdist._engines.reductions.ranking import Hits, offsets_of
from xpdist._engines.reductions.threshold import TILE_ERROR, Inside, Threshold, check_hits
from xpdist._ir.nodes import constant, is_nonnegative, node, substitute
from xpdist._ir.tiling import Tiling, accumulator

# The scratch for a query besides its keys and candidates.
QUERY_BYTES = 16


def estimates(problem: Problem) -> dict[SearchPlan, float]:
    def groups(plan: SearchPlan) -> list[int]:
        assert problem.graph is not None
        if plan.prefilter:
            return groups_up_to(tuning.PREFILTER_GROUPS, problem.m // tuning.THRESHOLD_GROUPS)
        if plan.kernel == "pairs":
            return [1]
        if problem.graph.packed:
            return [tuning.BIT_THRESHOLD_GROUP, 1]
        # Where the prefilter pays, the SIMT kernel is its fallback, which has a key for each row.
        is_fallback = cost.kernel_costs(problem).get("float16", math.inf) < math.inf
        return [1, tuning.THRESHOLD_GROUP] if is_fallback else [tuning.THRESHOLD_GROUP, 1]

    def fits(plan: SearchPlan) -> bool:
        first = FirstPass(problem, plan if plan.prefilter else plan._replace(group=1))
        most = min(tuning.MOST_GROUPS, tuning.MOST_KEYS // problem.n)
        return ceil_div(problem.m, first.group) <= most and first.fits_in_one_piece(QUERY_BYTES)

    return search_estimates(problem, groups, fits)


def build(problem: Problem, plan: SearchPlan) -> Executable:
    passes = [FirstPass(problem, plan, _lower_bound)]
    # The queries that keep too many candidates go through another pass, which has a key for each row.
    passes += [FirstPass(problem, SearchPlan(plan.kernel), _lower_bound)] if plan.group > 1 else []

    def run(job: Job, pairs: Pairs, reduction: Threshold) -> Inside:
        search, finder = (
            passes[0].search_rows(job, pairs).bounded(reduction),
            HitFinder(job, problem, reduction),
        )
        if plan.one_piece and search.corpus is pairs.corpus:
            found = finder.in_one_piece(passes[0 if plan.prefilter else -1], search)
            if found is not None:
                return found
        # Even if every row is a candidate, those of one query must fit.
        whole, kept = Whole(job, "all", search.extent), search.corpus is not None
        widths = (each.block_size(whole.extent, kept and each is passes[0], 0).m for each in passes)
        size = whole.extent._replace(m=min(cost.candidate_room(job.max_memory), *widths))
        if size == whole.extent:
            return finder.in_steps(passes, search)
        blocks = whole.blocks(size)
        return reduction.merge(whole, ((b, finder.in_steps(passes, search.against(b))) for b in blocks))

    return run


class HitFinder:
    """One search. It counts its hits, to refuse early a result that cannot be held."""

    def __init__(self, job: Job, problem: Problem, reduction: Threshold) -> None:
        self.job, self.pairs = job, problem.n * problem.m
        self.radius = float(reduction.radius) if reduction.setting is None else None
        """None if each query has its own, which then stays with it in `SearchRows`."""
        self.found = self.finished = 0

    def in_one_piece(self, first: FirstPass, search: SearchRows) -> Inside | None:
        """With one wait, on the guess that queries have few hits. It gives None if they have more."""
        launcher, (_, n, m) = search.launcher, search.extent
        most = min(m + first.group, tuning.LONGEST_APPEND)
        room = cost.hit_room(self.job.max_memory, n, most)
        out = launcher.empty((room,), self.job.dtype), launcher.empty((room,), "int64")
        offsets, used = launcher.empty((n + 1,), "int64"), launcher.empty((2,), "int64")

        def finish(found: GroupKeys) -> None:
            lists = found.appended(None, self._radius_for(first, search), used, most, room)
            arguments = lists.keys, lists.owners, used, launcher.clear(offsets), room
            programs = persistent_programs(launcher, ceil_div(room, 1024), used)
            launcher.launch(count_hits, programs, *arguments, self._radius_key, search.radii, BLOCK=1024)
            launcher.launch(prefix_sum, 1, offsets, used, n + 1, BLOCK=4096, num_warps=8)
            in_order(launcher, lists, out, offsets=offsets)

        first.in_one_piece(search, self.radius, (*out, offsets, used), finish)
        needed, hits = used.tolist()
        if needed > room:
            return None
        self.count(hits, self.pairs)
        return Inside(copied(out[0][:hits]), copied(out[1][:hits]), offsets)

    def in_steps(self, passes: Sequence[FirstPass], search: SearchRows) -> Inside:
        return self.gathered(search, self._hits(passes, search))

    def gathered(self, search: SearchRows, hits: Iterator[Hits]) -> Inside:
        xp, n, empty, parts = self.job.xp, search.x.shape[1], search.launcher.empty, list(hits)
        parts = parts or [Hits(empty((0,), "int64"), empty((0,), "int64"), empty((0,), self.job.dtype))]
        queries, indices, values = (concatenated(xp, field) for field in zip(*parts, strict=True))
        if len(parts) > 1 and xp.any(queries[1:] < queries[:-1]):
            order = xp.argsort(queries, stable=True)
            queries, indices, values = queries[order], indices[order], values[order]
        return Inside(values, indices, offsets_of(xp, queries, n))

    def _hits(self, passes: Sequence[FirstPass], search: SearchRows) -> Iterator[Hits]:
        """The hits of disjoint sets of queries, each set in its final order."""
        (first, *others), m, left_out = passes, search.y.shape[1], []
        most = 2 * cost.most_candidates(m, search.launcher.d) if others else math.inf
        step = first.block_size(search.extent, search.corpus is not None, QUERY_BYTES).n
        for block, found in first.in_steps(search, step):
            candidates = CountedCandidates(found, None, self._radius_for(first, found.search), most)
            left_out.append((left := candidates.left_out) + block.start)
            for some in candidates.spans(cost.candidate_room(self.job.max_memory)):
                hits = self.inside(found.search, candidates.listed(some), candidates.rows_an_entry)
                finished = length(some) - int(np.count_nonzero((left >= some.start) & (left < some.stop)))
                self.count(0 if hits is None else hits.values.shape[0], finished * m)
                if hits is not None:
                    yield hits._replace(queries=hits.queries + block.start) if block.start else hits
            del candidates, found
        if any(map(len, left_out)):
            places = self.job.xp.asarray(np.concatenate(left_out), device=self.job.device)
            for hits in self._hits(others, search.chosen(places)):
                yield hits._replace(queries=places[hits.queries])

    def inside(self, search: SearchRows, lists: KeyLists | None, rows_an_entry: int) -> Hits | None:
        if lists is None or lists.owners is None:
            return None
        launcher, xp = search.launcher, self.job.xp
        last = self._radius_key if search.radii is None else _keys_of(xp, search.radii)[lists.owners][:, None]
        (places,) = xp.nonzero(xp.reshape(xp.reshape(lists.keys, (-1, rows_an_entry)) <= last, (-1,)))
        if not places.shape[0]:
            return None
        owners = lists.owners[places if rows_an_entry == 1 else places // rows_an_entry]
        offsets = offsets_of(xp, owners, search.x.shape[1])
        longest = int(xp.max(offsets[1:] - offsets[:-1]))
        out = launcher.empty(places.shape, self.job.dtype), launcher.empty(places.shape, "int64")
        hits = KeyLists(lists.keys[places], lists.indices[places], longest, owners, offsets, offsets[1:])
        in_order(launcher, hits, out)
        return Hits(owners, out[1], out[0])

    @property
    def _radius_key(self) -> int | None:
        if self.radius is None:
            return None
        size = np.dtype(self.job.dtype).type(abs(self.radius))
        return int(size.view(f"i{size.itemsize}")) * (-1 if self.radius < 0 else 1)

    def _radius_for(self, first: FirstPass, search: SearchRows) -> Radius:
        return self.widened(search, 0.0 if first.is_exact or first.is_prefilter else 1.0)

    def widened(self, search: SearchRows, errors: float = 1.0) -> Radius:
        """The radius for a first pass whose values may be off by that many times the error of a tile."""
        assert self.job.graph is not None
        # A formula with a surrogate bound keeps its relative accuracy near 0.
        floor = 0.01 if self.job.graph.surrogate_bound is None else 0.0
        tolerance = errors * TILE_ERROR[self.job.dtype]
        if self.radius is None:
            return Radius(None, search.radii, tolerance, floor)
        margin = tolerance * (abs(self.radius) + floor) if math.isfinite(self.radius) else 0.0
        return Radius(self.radius + margin)

    def count(self, hits: int, pairs: int) -> None:
        self.found, self.finished = self.found + hits, self.finished + pairs
        self.job.advance(pairs)
        check_hits(self.job, self.found, max(self.finished, 1) / self.pairs)


def _keys_of(xp: Namespace, values: Array) -> Array:
    """As `keys.to_key`, for values that are not NaN."""
    bits = values.view(xp.int64 if values.dtype == xp.float64 else xp.int32)
    return xp.where(bits < 0, -(bits & xp.iinfo(bits.dtype).max), bits)


def may_cancel(tiling: Tiling) -> bool:
    """Whether it has one sum, whose terms may differ in sign."""
    total, *others = tiling.accumulators
    return not (others or total.op != "sum" or tiling.geometry == "difference" or is_nonnegative(total))


@lru_cache(maxsize=512)
def _lower_bound(tiling: Tiling, dtype: str) -> Tiling:
    """The tiling, or if its one sum may cancel, one whose value allows for the rounding of its terms."""
    if not may_cancel(tiling):
        return tiling
    (total,) = tiling.accumulators
    slack, value = node("mul", accumulator(1), constant(TILE_ERROR[dtype] / 10)), tiling.value
    for op in ("add", "sub"):
        end = substitute(tiling.value, {accumulator(): node(op, accumulator(), slack)})
        value = node("where", node("lt", end, value), end, value)
    return replace(tiling, accumulators=(total, node("sum", node("abs", total.args[0]))), value=value)
