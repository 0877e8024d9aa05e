"""The k nearest rows: screen, then rescore what the screen leaves."""

from __future__ import annotations

import math

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import broadcast_window, concatenated, length, spans
from xpdist._engines.gpu import bursts, methods, neighbours, pieces
from xpdist._engines.gpu.bursts import Found, Replay
from xpdist._engines.gpu.neighbours import SPARE_GROUPS
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.screens import BitScreen, FoldScreen, HalfScreen, PairScreen, Screen, largest_group
from xpdist._engines.gpu.work import Work, batches_of
from xpdist._engines.pairs import Corpus
from xpdist._engines.reductions.top_k import Nearest, TopK


def nearest(
    work: Work, queries: Queries, rows: Array, k: int, corpus: Corpus | None, *, in_steps: bool = False
) -> tuple[Found, Replay | None]:
    """As `Engine.nearest`, with any replay of it. If the rows will be searched again, `corpus` is theirs."""
    bounding = _bounding_screen(work, queries, rows, k, corpus is not None)
    screen = bounding or _direct_screen(work, queries, rows, k)
    corpus = pieces.keeper(screen, rows, corpus)
    found, replay = (None, None) if in_steps else bursts.nearest(screen, queries, rows, k, corpus)
    return found or _search(screen, queries, rows, k, corpus, report=True), replay


def _bounding_screen(work: Work, queries: Queries, rows: Array, k: int, kept: bool) -> Screen | None:
    m = rows.shape[1]
    if not methods.bounds_pay(work, batches_of(queries.rows, rows), queries.count, m, kept):
        return None
    assert work.graph.tiling is not None
    # With many more groups than neighbours, few groups hold two and have to be rescored whole.
    screen = HalfScreen(work, largest_group((128, 32, 8), m // (24 * k)), work.graph.tiling)
    return screen if m >= 4 * k * screen.group and pieces.has_room(screen) else None


def _direct_screen(work: Work, queries: Queries, rows: Array, k: int) -> Screen:
    m, tiling = rows.shape[1], work.graph.tiling
    if tiling is not None and methods.tiles_pay(work, batches_of(queries.rows, rows), queries.count, m):
        # This balances the keys to be selected among with the rows of the best k groups, to be rescored.
        group = largest_group((128, 32, 16, 4, 1), math.isqrt(m // (k + SPARE_GROUPS)) if m > 256 else 1)
        screen = (BitScreen if work.graph.packed else FoldScreen)(work, group, tiling)
        if pieces.has_room(screen):
            return screen
    return PairScreen(work, 1)


def _search(
    screen: Screen, queries: Queries, rows: Array, k: int, corpus: Corpus | None, *, report: bool
) -> Found:
    job, batches, m = screen.work.job, batches_of(queries.rows, rows), rows.shape[1]
    steps = pieces.steps_for(screen, queries, rows, corpus is not None, neighbours.query_bytes(screen, k))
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
        best: list[Nearest] = []
        for some in spans(m, steps.rows):
            values, indices = _search(
                screen, queries.against(some), rows[:, some], min(k, length(some)), None, report=report
            )
            best = [TopK(k).best_of([*best, Nearest(values, indices).shifted(some.start)])]
        return best[0][0], best[0][1]
    if screen.bounds_only and m < k * screen.group:
        return _search(_direct_screen(screen.work, queries, rows, k), queries, rows, k, None, report=report)
    return _search_whole(screen, queries, rows, k, corpus, steps.queries, report)


def _search_whole(
    screen: Screen, queries: Queries, rows: Array, k: int, corpus: Corpus | None, step: int, report: bool
) -> Found:
    work, batches, n = screen.work, batches_of(queries.rows, rows), queries.count
    values = work.empty((batches, n, k), work.job.dtype)
    indices = work.empty((batches, n, k), "int64")
    unsettled = []
    for some, screened in pieces.screened_blocks(screen, queries, rows, step, corpus):
        out = (values, indices) if length(some) == n else (values[:, some], indices[:, some])
        if screen.bounds_only:
            unsettled.append(neighbours.from_bounds(screened, k, out) + some.start)
        else:
            neighbours.from_values(screened, k, out)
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
