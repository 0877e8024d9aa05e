"""All rows within a radius: screen, rescore what the screen leaves, and keep the hits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, copied
from xpdist._base.spans import ceil_div, concatenated, length, spans
from xpdist._engines.gpu import bursts, methods, pieces
from xpdist._engines.gpu.candidates import Candidates, Screened, claimed, clear
from xpdist._engines.gpu.kernels.candidates import count_hits, prefix_sum
from xpdist._engines.gpu.ordering import LONGEST_CLAIM, Lists, in_order, programs_for
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.screens import BitScreen, FoldScreen, HalfScreen, PairScreen, Screen, largest_group
from xpdist._engines.gpu.work import Work
from xpdist._engines.pairs import Corpus
from xpdist._engines.reductions.ranking import Hits, offsets_of, reordered
from xpdist._engines.reductions.threshold import TILE_ERROR, Inside, _interleaved, check_hits
from xpdist._ir.nodes import constant, is_nonnegative, node, substitute
from xpdist._ir.tiling import Tiling, accumulator

# Among so many groups, few hold two of some dozen hits and have to be rescored whole.
FEWEST_GROUPS = 1024
# One program reads all the keys of a query to claim places for it. Beyond these, steps cost less.
MOST_GROUPS, MOST_KEYS = 2**16, 2**26


class Within:
    """One search. It counts its hits, to refuse early a result that cannot be held."""

    def __init__(self, work: Work, radius: float, pairs: int) -> None:
        self.work, self.radius, self.pairs = work, radius, pairs
        self.found = self.finished = 0

    def matches(self, queries: Queries, rows: Array, corpus: Corpus | None) -> tuple[Array, Array, Array]:
        """As `Engine.within`. If the rows will be searched again, `corpus` is theirs."""
        job, n, m = self.work.job, queries.count, rows.shape[1]
        screens = self._screens(n, m, corpus is not None)
        corpus = pieces.keeper(screens[0], rows, corpus)
        if found := self._at_once(screens[0 if screens[0].bounds_only else -1], queries, rows, corpus):
            return found
        # Even if every row is a candidate, those of one query must fit.
        fitting = (
            pieces.steps_for(s, queries, rows, corpus is not None and s is screens[0], 0) for s in screens
        )
        step = min(pieces.candidate_room(self.work), *(steps.rows for steps in fitting))
        parts = []
        for some in spans(m, step):
            part = (queries, rows, corpus) if step >= m else (queries.against(some), rows[:, some], None)
            values, indices, offsets = self._joined(list(self._hits(screens, *part)), n)
            parts.append((values, indices + some.start if some.start else indices, offsets))
        values, indices, offsets = _interleaved(job.xp, [Inside(*part) for part in parts], n)[:3]
        return values, indices, offsets

    def _screens(self, n: int, m: int, kept: bool) -> list[Screen]:
        """Each takes the queries for which the one before leaves too many candidates. The last takes any."""
        work, tiling = self.work, self.work.graph.tiling
        screens: list[Screen] = []
        if tiling is not None and methods.bounds_pay(work, 1, n, m, kept):
            screens += [HalfScreen(work, largest_group((128, 32, 8), m // FEWEST_GROUPS), tiling)]
        if tiling is not None and methods.tiles_pay(work, 1, n, m):
            if work.graph.packed:
                screens += [BitScreen(work, 128, tiling), BitScreen(work, 1, tiling)]
            else:
                groups = (1,) if screens else (16, 1)
                screens += [FoldScreen(work, group, _at_least(tiling, work.job.dtype)) for group in groups]
        screens = [screen for screen in screens if pieces.has_room(screen)]
        return screens if screens and screens[-1].group == 1 else [*screens, PairScreen(work, 1)]

    def _at_once(
        self, screen: Screen, queries: Queries, rows: Array, corpus: Corpus | None
    ) -> tuple[Array, Array, Array] | None:
        """With one wait, on the guess that queries have few hits. The screen gives bounds or single rows."""
        work, n, groups = self.work, queries.count, ceil_div(rows.shape[1], screen.group)
        if (
            groups > MOST_GROUPS
            or n * groups > MOST_KEYS
            or not bursts.fits(screen, queries, rows, corpus, 16)
        ):
            return None
        most = min(rows.shape[1] + screen.group, LONGEST_CLAIM)
        room = min(n * most, 256 * n + 2**18, 2 * pieces.candidate_room(work))
        out = work.empty((room,), work.job.dtype), work.empty((room,), "int64")
        offsets, used = work.empty((n + 1,), "int64"), work.empty((2,), "int64")

        def finish(screened: Screened) -> None:
            lists = claimed(screened, None, self._radius_for(screen), used, most, room)
            clear(work, offsets)
            arguments = lists.keys, lists.owners, used, offsets, room, _key_of(self.radius, work.job.dtype)
            work.launch(count_hits, programs_for(work, ceil_div(room, 1024), used), *arguments, BLOCK=1024)
            work.launch(prefix_sum, 1, offsets, used, n + 1, BLOCK=4096, num_warps=8)
            in_order(work, lists, out, offsets=offsets)

        bursts.launch(screen, queries, rows, corpus, ("within", self.radius), (*out, offsets, used), finish)
        needed, hits = used.tolist()
        if needed > room:
            return None
        self._count(hits, self.pairs)
        return copied(out[0][:hits]), copied(out[1][:hits]), offsets

    def _hits(
        self, screens: Sequence[Screen], queries: Queries, rows: Array, corpus: Corpus | None
    ) -> Iterator[Hits]:
        """Hits of disjoint sets of queries, each set in its final order."""
        work, screen, m = self.work, screens[0], rows.shape[1]
        step, crowded = pieces.steps_for(screen, queries, rows, corpus is not None, 16).queries, []
        most = 2 * methods.most_candidates(work, m) if screens[1:] else math.inf
        for block, screened in pieces.screened_blocks(screen, queries, rows, step, corpus):
            candidates = Candidates(screened, None, self._radius_for(screen))
            left = np.flatnonzero(candidates.counts > most)
            candidates.counts[left] = 0
            crowded.append(left + block.start)
            for some in candidates.spans(pieces.candidate_room(work)):
                hits = self._inside(candidates.exact(some), screen, length(block))
                pairs = (length(some) - int(np.count_nonzero((left >= some.start) & (left < some.stop)))) * m
                self._count(0 if hits is None else hits.values.shape[0], pairs)
                if hits is not None:
                    yield hits._replace(queries=hits.queries + block.start) if block.start else hits
            del candidates, screened
        if any(map(len, crowded)):
            places = work.job.xp.asarray(np.concatenate(crowded), device=work.job.device)
            for hits in self._hits(screens[1:], queries.chosen(places), rows, None):
                yield hits._replace(queries=places[hits.queries])

    def _radius_for(self, screen: Screen) -> float:
        """The radius, widened where the screen's values round otherwise than those that are returned."""
        if screen.exact or screen.bounds_only or not math.isfinite(self.radius):
            return self.radius
        # A formula with a reach keeps its relative accuracy near 0.
        floor = 0.01 if self.work.graph.surrogate_bound is None else 0.0
        return self.radius + TILE_ERROR[self.work.job.dtype] * (abs(self.radius) + floor)

    def _inside(self, lists: Lists | None, screen: Screen, n: int) -> Hits | None:
        if lists is None or lists.owners is None:
            return None
        work, xp = self.work, self.work.job.xp
        (places,) = xp.nonzero(lists.keys <= _key_of(self.radius, work.job.dtype))
        count = places.shape[0]
        if not count:
            return None
        owners = lists.owners[places if screen.bounds_only else places // screen.group]
        offsets = offsets_of(xp, owners, n)
        longest = int(xp.max(offsets[1:] - offsets[:-1]))
        out = work.empty((count,), work.job.dtype), work.empty((count,), "int64")
        hits = Lists(lists.keys[places], lists.indices[places], longest, owners, offsets, offsets[1:])
        in_order(work, hits, out)
        return Hits(owners, out[1], out[0])

    def _count(self, hits: int, pairs: int) -> None:
        self.found, self.finished = self.found + hits, self.finished + pairs
        self.work.job.advance(pairs)
        check_hits(self.work.job, self.found, max(self.finished, 1) / self.pairs)

    def _joined(self, parts: list[Hits], n: int) -> tuple[Array, Array, Array]:
        job, empty = self.work.job, self.work.empty
        parts = parts or [Hits(empty((0,), "int64"), empty((0,), "int64"), empty((0,), job.dtype))]
        queries, indices, values = (concatenated(job.xp, field) for field in zip(*parts, strict=True))
        if len(parts) > 1 and job.xp.any(queries[1:] < queries[:-1]):
            order = job.xp.argsort(queries, stable=True)
            queries, indices, values = reordered(job.xp, order, queries, indices, values)
        return values, indices, offsets_of(job.xp, queries, n)


def _key_of(value: float, dtype: Any) -> int:
    size = np.dtype(dtype).type(abs(value))
    return int(size.view(f"i{size.itemsize}")) * (-1 if value < 0 else 1)


@lru_cache(maxsize=512)
def _at_least(tiling: Tiling, dtype: str) -> Tiling:
    """The tiling, or if its one sum may cancel, one whose value allows for the rounding of its terms."""
    fold = tiling.accumulators[0]
    if (
        len(tiling.accumulators) > 1
        or fold.op != "sum"
        or tiling.geometry == "difference"
        or is_nonnegative(fold)
    ):
        return tiling
    slack = node("mul", accumulator(1), constant(TILE_ERROR[dtype] / 10))
    ends = [
        substitute(tiling.value, {accumulator(): node(op, accumulator(), slack)}) for op in ("add", "sub")
    ]
    value = tiling.value
    for end in ends:
        value = node("where", node("lt", end, value), end, value)
    return replace(tiling, accumulators=(fold, node("sum", node("abs", fold.args[0]))), value=value)
