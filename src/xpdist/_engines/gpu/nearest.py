"""The k nearest rows: screen, then rescore what the screen leaves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpdist._arrays import Array
from xpdist._engines.gpu import methods, pieces
from xpdist._engines.gpu.candidates import Candidates, Screened, empty_counts, on_host
from xpdist._engines.gpu.ordering import in_order, least
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.replays import repeatable
from xpdist._engines.gpu.screens import BitScreen, FoldScreen, HalfScreen, PairScreen, Screen
from xpdist._engines.gpu.work import Work, batches_of
from xpdist._engines.job import Corpus, broadcast_window
from xpdist._engines.ranking import merge_nearest, shifted
from xpdist._engines.tiles import concatenated, length, spans

# The direct fold rounds otherwise than `pairs`, so groups that all but tie with the k-th are rescored too.
SPARE_GROUPS = 2
# Rescoring this many places, most of them empty, takes no longer than waiting to learn which are not.
FEW_CANDIDATES = 2**17


def nearest(work: Work, queries: Queries, rows: Array, k: int, corpus: Corpus | None) -> tuple[Array, Array]:
    """As `Engine.nearest`. If the rows will be searched again, `corpus` is theirs."""
    bounding = _bounding_screen(work, queries, rows, k, corpus is not None)
    screen = bounding or _direct_screen(work, queries, rows, k)
    return _search(screen, queries, rows, k, pieces.keeper(screen, rows, corpus), report=True)


def _bounding_screen(work: Work, queries: Queries, rows: Array, k: int, kept: bool) -> Screen | None:
    m = rows.shape[1]
    if not methods.bounds_pay(work, batches_of(queries.rows, rows), queries.count, m, kept):
        return None
    assert work.plan.tiling is not None
    # With many more groups than neighbours, few groups hold two and have to be rescored whole.
    screen = HalfScreen(work, _largest_group((128, 32, 8), m // (24 * k)), work.plan.tiling)
    return screen if m >= 4 * k * screen.group and pieces.has_room(screen) else None


def _direct_screen(work: Work, queries: Queries, rows: Array, k: int) -> Screen:
    m, tiling = rows.shape[1], work.plan.tiling
    if tiling is not None and methods.tiles_pay(work, batches_of(queries.rows, rows), queries.count, m):
        # This balances the keys to be selected among with the rows of the best k groups, to be rescored.
        group = _largest_group((128, 32, 16, 4, 1), math.isqrt(m // (k + SPARE_GROUPS)) if m > 256 else 1)
        screen = (BitScreen if work.plan.packed else FoldScreen)(work, group, tiling)
        if pieces.has_room(screen):
            return screen
    return PairScreen(work, 1)


def _largest_group(sizes: Sequence[int], most: int) -> int:
    return next((size for size in sizes if size <= most), sizes[-1])


def _search(
    screen: Screen, queries: Queries, rows: Array, k: int, corpus: Corpus | None, *, report: bool
) -> tuple[Array, Array]:
    job, batches, m = screen.work.job, batches_of(queries.rows, rows), rows.shape[1]
    query_bytes = (k + SPARE_GROUPS) * (64 + (0 if screen.bounds_only else 20 * screen.group))
    steps = pieces.steps_for(screen, queries, rows, corpus is not None, query_bytes)
    if corpus is not None and (steps.batches < batches or steps.rows < m):
        return _search(screen, queries, rows, k, None, report=report)
    if steps.batches < batches:
        parts = [
            _search(screen, queries.in_batches(some), broadcast_window(rows, some), k, None, report=report)
            for some in spans(batches, steps.batches)
        ]
        values, indices = (concatenated(job.xp, side) for side in zip(*parts, strict=True))
        return values, indices
    if steps.rows < m:
        best: list[tuple[Array, ...]] = []
        for some in spans(m, steps.rows):
            values, indices = _search(
                screen, queries.against(some), rows[:, some], min(k, length(some)), None, report=report
            )
            best = [merge_nearest(job.xp, k, *best, (values, shifted(job.xp, indices, some.start)))]
        return best[0][0], best[0][1]
    if screen.bounds_only and m < k * screen.group:
        return _search(_direct_screen(screen.work, queries, rows, k), queries, rows, k, None, report=report)
    room = 2 * k + 4 * screen.group + 64
    most = min(FEW_CANDIDATES, pieces.candidate_room(screen.work))
    few = steps.queries == queries.count and batches * queries.count * room <= most
    if few and (found := _search_at_once(screen, queries, rows, k, corpus, room)):
        if report:
            job.advance(batches * queries.count * m)
        return found
    return _search_whole(screen, queries, rows, k, corpus, steps.queries, report)


def _search_at_once(
    screen: Screen, queries: Queries, rows: Array, k: int, corpus: Corpus | None, room: int
) -> tuple[Array, Array] | None:
    """For few queries: all launches in one go, on the guess that each query has at most `room` candidates."""
    work, shape = screen.work, (batches_of(queries.rows, rows), queries.count, k)
    out, count = (work.empty(shape, work.job.dtype), work.empty(shape, "int64")), shape[0] * shape[1]
    prepared, stream = pieces.kept(screen, rows, corpus) or (None, work.stream)
    counts = [empty_counts(screen, count, rows.shape[1])] if screen.bounds_only else []

    def run() -> None:
        screened = Screened.by(screen, queries, rows, prepared or screen.prepare(rows))
        if screen.bounds_only:
            candidates = Candidates(screened, _winners(screened, k), counts=counts[0])
            in_order(work, least(work, *candidates.exact_in(room), k), count * k, out, k)
        else:
            _from_values(screened, k, out)

    allow = queries.allowed(work) if queries.allow.is_active else ()
    strides = [each if each is None or isinstance(each, int) else ... for each in allow]
    arrays = (queries.rows, rows, *out, *counts, *_arrays_in(prepared), *_arrays_in(allow))
    repeatable(work, (type(screen), screen.group, *strides), arrays, run)
    pieces.release(work, stream)
    return None if counts and on_host(counts[0]).max() > room else out


def _arrays_in(value: Any) -> list[Array]:
    if isinstance(value, tuple):
        return [array for member in value for array in _arrays_in(member)]
    return [] if value is None or isinstance(value, int) else [value]


def _search_whole(
    screen: Screen, queries: Queries, rows: Array, k: int, corpus: Corpus | None, step: int, report: bool
) -> tuple[Array, Array]:
    work, batches, n = screen.work, batches_of(queries.rows, rows), queries.count
    values = work.empty((batches, n, k), work.job.dtype)
    indices = work.empty((batches, n, k), "int64")
    unsettled = []
    for some, screened in pieces.screened_blocks(screen, queries, rows, step, corpus):
        out = (values, indices) if length(some) == n else (values[:, some], indices[:, some])
        if screen.bounds_only:
            unsettled.append(_from_bounds(screened, k, out) + some.start)
        else:
            _from_values(screened, k, out)
        del screened
        if report:
            work.job.advance(batches * length(some) * rows.shape[1])
    if not any(map(len, unsettled)):
        return values, indices
    if batches > 1 or sum(map(len, unsettled)) == n:
        return _search(_direct_screen(work, queries, rows, k), queries, rows, k, None, report=False)
    places = work.job.xp.asarray(np.concatenate(unsettled), device=work.job.device)
    rest = queries.chosen(places)
    found = _search(_direct_screen(work, rest, rows, k), rest, rows, k, None, report=False)
    values[0, places], indices[0, places] = found[0][0], found[1][0]
    return values, indices


def _from_values(screened: Screened, k: int, out: tuple[Array, Array]) -> None:
    """The k best rows lie in the k groups that come first by best value, then by index."""
    screen, (count, groups) = screened.screen, screened.keys.shape
    work = screen.work
    best = least(work, screened.keys, None, min(k + (0 if screen.exact else SPARE_GROUPS), groups))
    if not screen.exact or screen.group > 1:
        best = least(work, *screened.rescored(best.indices, screen.group), k)
    in_order(work, best, count * k, out, k)


def _winners(screened: Screened, k: int) -> Array:
    """The exact keys of k rows with the best bounds. No neighbour is worse than the worst of these."""
    screen = screened.screen
    return screened.rescored(least(screen.work, screened.keys, None, k, screen.group).indices, 1)[0]


def _from_bounds(screened: Screened, k: int, out: tuple[Array, Array]) -> np.ndarray[Any, Any]:
    """Fills `out`, except for the queries that it returns, which have too many candidates."""
    screen = screened.screen
    work, room = screen.work, pieces.candidate_room(screen.work)
    if screened.queries.allow.is_active:
        out[0][...], out[1][...] = math.nan, -1
    candidates = Candidates(screened, _winners(screened, k))
    most = min(methods.most_candidates(work, screened.rows.shape[1]) + 4 * k, room)
    unsettled = np.flatnonzero(candidates.counts > most)
    candidates.counts[unsettled] = 0
    for some in candidates.spans(room):
        lists = candidates.exact(some)
        if lists is not None:
            in_order(work, lists, lists.keys.shape[0], out, k)
        del lists
    return unsettled
