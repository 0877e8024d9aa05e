"""Choosing how to find the k nearest rows, and remembering the choice."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from xpdist._base.arrays import Array, to_numpy
from xpdist._engines.cpu.brief import WIDEST_PART, Brief, Request, ScreenedBrief, unscreened
from xpdist._engines.cpu.methods import FEW_QUERIES, Screened
from xpdist._engines.cpu.nearest import scan_nearest
from xpdist._engines.cpu.strategy import (
    LEAST_TRIANGLE,
    MOST_AHEAD,
    SCREEN_FEATURES,
    SCREEN_QUERIES,
    SCREEN_ROWS,
    Keeping,
    Strategy,
    keeping,
)
from xpdist._engines.cpu.tree import Tree
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.pairs import Corpus, Filter, Pairs, Shape
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address

# Writing a pair's value and looking at it twice, and what a scan spends on the first candidates of a query.
VALUE_WORK, FIRST_CANDIDATES_WORK = 88, 1_350_000
# A whole query through a tree takes this many times less than those.
TREE_GAIN = 8
# For few queries, the parts of a long corpus each give a list, and those are merged.
LONGEST_MERGED = 256
# With fewer rows of float32 for each neighbour, or fewer bytes in all pairs, a direct search is done as soon.
ROWS_A_NEIGHBOUR, ENCODING = 24, 2**26
# Encoding a query takes this many rows more, and with so few queries encoding the rows takes twice as many.
QUERY_ROWS, ENCODED_QUERIES = 64, 100
# A pair on its own is this much slower if it has to work out the planes of its rows.
FOLDING = 1.3
# Encoding a query and keeping its list take as long as the screen saves on this many features.
QUERY_WORK = 2**14
# Estimates for this many rows take as long to write and read as a scan's first candidates to score.
MOST_ESTIMATES = 13_000
BEYOND_THE_CACHE = 2**25

_NOTHING, _INDEX = Keeping.NOTHING, np.dtype(np.int64)


def is_brief(request: Request, keep: Keeping) -> bool:
    """Whether writing down every value costs less than the candidates of a scan, and than setting it up."""
    load, (batches, n, d), (corpora, m, _), k, (mask, _, _), same, _ = request
    # A scan for so few would have no screen either, though it need not score the rows that a mask bars.
    if n < SCREEN_QUERIES and keep is Keeping.NOTHING and k <= LONGEST_MERGED and mask is None:
        return batches == corpora == 1 or m <= 4 * WIDEST_PART
    # Nor would so short a corpus have one.
    if m < SCREEN_ROWS and m * d * load.program.stored.size <= MOST_AHEAD:
        return True
    candidates = FIRST_CANDIDATES_WORK * (1 + math.sqrt(k) / 3 + k / 150)
    if batches == corpora == 1 and Tree.pays(load, n, m, keep > Keeping.NOTHING, keep is Keeping.TREE):
        candidates /= TREE_GAIN
    # A scan of rows among themselves computes each pair only once.
    work = load.program.work(d) * (2 if same and batches == 1 and n >= LEAST_TRIANGLE else 1)
    # So many values allow only short bands, each of which waits for the whole corpus to come from memory.
    work *= 2 if m > 4 * WIDEST_PART and m * d * load.program.stored.size > BEYOND_THE_CACHE else 1
    return m * (work + VALUE_WORK) <= candidates * (1 + 64 / (batches * n + 4))


def is_screened(request: Request, keep: Keeping) -> bool:
    """Whether to write down estimates from codes, and not values."""
    load, (batches, n, d), (corpora, m, _), k, *_ = request
    if d < SCREEN_FEATURES or m * (d - 8) < QUERY_WORK:
        return False
    # A short row is slow to score on its own, and long ones lie at much the same distances, so more pass.
    rows = QUERY_ROWS + k * (ROWS_A_NEIGHBOUR * (1 + min(40 / d, 1)) + d / 128)
    rows *= (FOLDING if load.program.row_reductions else 1) * (
        1 + (keep is Keeping.NOTHING) * ENCODED_QUERIES / n
    )
    if m * load.program.real.size < 4 * rows:
        return False
    longest = MOST_ESTIMATES * (1 + math.sqrt(k) / 5)
    if keep is Keeping.NOTHING:
        repays = n >= SCREEN_QUERIES and n * m * (d - 8) * load.program.real.size >= ENCODING
        pays = repays and m <= longest and m * d <= MOST_AHEAD
    else:
        # Each part of the corpus has its own k pairs to score.
        pays = (n < FEW_QUERIES and 2 * k <= d) or m <= longest * (1 + 64 / n)
    return pays and batches == corpora == 1 and Screened.applies(load)


class _Nearest:
    """Searches that give `lists` of this shape. `place` gives the address of an operand."""

    def __init__(self, request: Request, lists: Shape, place: Callable[[Array], int]) -> None:
        self._request, self._lists, self._place = request, lists, place
        self._briefs: dict[Keeping, Brief | None] = {}
        self._real = np.dtype(request.load.job.dtype)

    def _brief(self, keep: Keeping) -> Brief | None:
        request, load, kept = self._request, self._request.load, keep >= Keeping.PANELS
        brief: Brief
        if is_screened(request, keep):
            brief = ScreenedBrief(request, kept)
        elif not is_brief(request, keep):
            return None
        else:
            brief = unscreened(request, kept)
        return brief if brief.memory <= load.job.max_memory else None

    def find(self, x: Array, y: Array, corpus: Corpus | None, allow: Filter, reuse: int) -> tuple[Host, Host]:
        """The operands may lack their batch axes, and a corpus that is not kept may be left out."""
        load, x_shape, y_shape, k, _, _, _ = self._request
        keep, advance = keeping(reuse, y_shape[0]), load.job.advance
        if keep not in self._briefs:
            self._briefs[keep] = self._brief(keep)
        if brief := self._briefs[keep]:
            if corpus is None and brief.needs_corpus:
                corpus = Corpus(to_numpy(y).reshape(y_shape))
            values, indices = np.empty(self._lists, self._real), np.empty(self._lists, _INDEX)
            if brief.fill(self._place(x), self._place(y), address(values), address(indices), corpus, allow):
                return values, indices
            advance = ignore_progress
        rows = to_numpy(y).reshape(y_shape)
        window = Window.whole(rows if x is y else to_numpy(x).reshape(x_shape), rows, allow)
        strategy = Strategy(load, window, corpus or Corpus(rows), keep, k)
        values, indices = scan_nearest(strategy, window, k, advance)
        return values.reshape(self._lists), indices.reshape(self._lists)


def nearest(machine: Machine, job: Job, pairs: Pairs, k: int, reuse: int) -> tuple[Array, Array]:
    x, y, allow, corpus = pairs.x, pairs.y, pairs.allow, pairs.corpus

    def prepare() -> _Nearest:
        load, lists = Workload(machine, job, y.shape[2]), (max(len(x), len(y)), x.shape[1], k)
        return _Nearest(Request(load, x.shape, y.shape, k, allow.form, x is y), lists, address)

    search = job.decided(("nearest", x.shape, y.shape, k, allow.form, x is y), prepare)
    return search.find(x, y, corpus, allow, reuse)
