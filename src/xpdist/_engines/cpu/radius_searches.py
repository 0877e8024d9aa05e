"""Choosing how to find the rows within a radius. A scan is quick over pairs, and a brief search over hits."""

from __future__ import annotations

import numpy as np

from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu.brief import ONE_BAND, WIDEST_PART, Brief, Request, unscreened
from xpdist._engines.cpu.methods import SCREEN_GAIN, Screened
from xpdist._engines.cpu.searches import VALUE_WORK
from xpdist._engines.cpu.strategy import (
    LEAST_TRIANGLE,
    MOST_AHEAD,
    SCREEN_FEATURES,
    SCREEN_QUERIES,
    SCREEN_RADIUS_ROWS,
    Keeping,
    Strategy,
    keeping,
    scattered,
)
from xpdist._engines.cpu.tree import Tree
from xpdist._engines.cpu.tuning import READING
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.within import Found, Tally, in_one, scan_within
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus, Filter, Pairs
from xpdist._llvm.machine import Machine

# In the units of `Program.work`: a brief search that is over before a scan is set up and its threads have
# woken, and how much more a scan spends on a hit.
LEAST_SCANNED, HIT_WORK = 2**25, 2**14
# A scan checks each query for hazards, in the time of this many pairs.
CHECKING = 32
# The screen scores a hit, and the pairs that nearly are, in the time of this many pairs of a tile.
RESCORING = 24
SAMPLED_QUERIES, SAMPLED_ROWS = 18, 64
# A brief search has room for every pair to be a hit, and takes as many queries at a time as fit in this.
LIST_BYTES = 2**25


def dense_enough(load: Workload, n: int, m: int, same: bool, keep: Keeping) -> float:
    """The share of hits among the pairs from which a brief search is the quicker."""
    work, d, kept = load.program.work(load.d), load.d, keep > Keeping.NOTHING
    if m * (n * (work + VALUE_WORK) + READING * work) <= LEAST_SCANNED:
        return 0
    # Threads would have no queries to share, or each band would wait for the corpus.
    if n < ONE_BAND // 2 or m > WIDEST_PART or m * d * load.program.stored.size > MOST_AHEAD:
        return 1
    scanned, hit = work * (1 + CHECKING / m), float(HIT_WORK)
    screened = (kept or n >= SCREEN_QUERIES) and m >= SCREEN_RADIUS_ROWS and d >= SCREEN_FEATURES
    if load.program.graph.packed or Tree.pays(load, n, m, kept, keep is Keeping.TREE):
        scanned = 0
    elif screened and Screened.applies(load):
        scanned = work * (1 / SCREEN_GAIN + (not kept) * SCREEN_QUERIES / n)
        # Long rows lie at much the same distances, so that more of them pass the screen.
        hit += work * (RESCORING + d / 64)
    scanned = scanned / (2 if same and n >= LEAST_TRIANGLE else 1) + LEAST_SCANNED / (n * m)
    return (work + VALUE_WORK - scanned) / hit


def _brief(load: Workload, n: int, m: int, allow: Filter) -> Brief:
    def prepare() -> Brief:
        request = Request(load, (1, n, load.d), (1, m, load.d), m, allow.form, same=False, within=True)
        return unscreened(request, keep=False)

    return load.job.decided(("within", n, m, load.d, allow.form), prepare)


def _share_of_hits(load: Workload, x: Host, y: Host, radius: float) -> float:
    """Among some evenly spaced rows of each: even ones and odd ones, in case the two are the same."""
    x, y = (
        np.ascontiguousarray(rows[0, min(odd, rows.shape[1] - 1) :: 2 * ceil_div(rows.shape[1], 2 * count)])
        for odd, (rows, count) in enumerate([(x, SAMPLED_QUERIES), (y, SAMPLED_ROWS)])
    )
    return len(_brief(load, len(x), len(y), Filter()).hits(x, y, radius, Filter())[0]) / (len(x) * len(y))


def _briefly(load: Workload, x: Host, y: Host, radius: float, allow: Filter, keep: Keeping) -> Found | None:
    """None if a scan would be quicker, or would better fit in memory."""
    n, m, job = x.shape[1], y.shape[1], load.job
    least, room = dense_enough(load, n, m, x is y, keep), job.max_memory // 3
    most = min(room, LIST_BYTES) // (m * (job.item_bytes + 8))
    if least >= 1 or most < min(n, ONE_BAND):
        return None
    if least > 0 and (
        (SAMPLED_QUERIES + SAMPLED_ROWS) * y[0, 0].nbytes > room or _share_of_hits(load, x, y, radius) < least
    ):
        return None
    step = even_step(n, most)
    brief = _brief(load, step, m, allow if step == n else allow.window(slice(0, step), slice(None)))
    if brief.memory > 2 * room:
        return None
    if step == n:
        found = brief.hits(x, y, radius, allow)
        job.advance(n * m)
        return found
    tally, parts = Tally(job, n * m), dict[int, Found]()
    lists = brief.room_for_hits()
    for number in scattered(ceil_div(n, step)):
        queries = slice(number * step, min((number + 1) * step, n))
        count, allowed = queries.stop - queries.start, allow.window(queries, slice(None))
        found = _brief(load, count, m, allowed).hits(x[:, queries], y, radius, allowed, lists)
        parts[queries.start] = found
        tally.add(len(found[0]), count * m)
    return in_one(parts)


def within(machine: Machine, job: Job, pairs: Pairs, radius: float, reuse: int) -> Found:
    x, y, allow, corpus = pairs.x, pairs.y, pairs.allow, pairs.corpus or Corpus(pairs.y)
    load, keep = Workload(machine, job, y.shape[2]), keeping(reuse, 1)
    if (found := _briefly(load, x, y, radius, allow, keep)) is None:
        window = Window.whole(x, y, allow)
        found = scan_within(Strategy(load, window, corpus, keep), window, radius)
    return found
