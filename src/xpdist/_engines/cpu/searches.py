"""Choosing how to find the k nearest rows, and remembering the choice."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

import numpy as np

from xpdist._arrays import Array, from_host, to_numpy
from xpdist._engines.base import RepeatedSearch
from xpdist._engines.cpu.brief import WIDEST_PART, Brief
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import address
from xpdist._engines.cpu.kernels.brief import TALLEST_PAIRWISE, goes_abreast
from xpdist._engines.cpu.methods import FEW_QUERIES, Screened, Tiled
from xpdist._engines.cpu.nearest import scan_nearest
from xpdist._engines.cpu.results import Sizes
from xpdist._engines.cpu.strategy import (
    MOST_AHEAD,
    SCREEN_FEATURES,
    SCREEN_QUERIES,
    Keeping,
    Strategy,
    keeping,
)
from xpdist._engines.cpu.tree import Tree
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.job import Corpus, Filter, Job, ignore_progress

MOST_DECIDED = 64
# Writing a pair's value and looking at it twice, and what a scan spends on the first candidates of a query.
VALUE_WORK, FIRST_CANDIDATES_WORK = 88, 1_350_000
# For few queries, the parts of a long corpus each give a list, and those are merged.
LONGEST_MERGED = 256
# With fewer rows for each neighbour, or fewer bytes in all pairs, a direct search is done as soon.
ROWS_A_NEIGHBOUR, ENCODING = 48, 2**26
# Encoding a query and keeping its list take as long as the screen saves on this many features.
QUERY_WORK = 2**14
# Estimates for this many rows take as long to write and read as a scan's first candidates to score.
MOST_ESTIMATES = 13_000
# Fewer pairs do not repay packing panels.
LEAST_TILED = 512

_NOTHING, _INDEX = Keeping.NOTHING, np.dtype(np.int64)


def is_brief(load: Workload, x: Sizes, y: Sizes, k: int, keep: Keeping, allow: Filter) -> bool:
    """Whether writing down every value costs less than the candidates of a scan, and than setting it up."""
    (batches, n, _), m = x, y[1]
    # A scan for so few would have no screen either, though it need not score the rows that a mask bars.
    if n < SCREEN_QUERIES and keep is Keeping.NOTHING and k <= LONGEST_MERGED and allow.mask is None:
        return max(batches, y[0]) == 1 or m <= 4 * WIDEST_PART
    candidates = FIRST_CANDIDATES_WORK * (1 + math.sqrt(k) / 3 + k / 150)
    if y[0] == 1 and Tree.pays(load, n, m, keep > Keeping.NOTHING, keep is Keeping.TREE):
        candidates /= 8
    return m * (load.program.work(load.d) + VALUE_WORK) <= candidates * (1 + 64 / (batches * n + 4))


def is_screened(load: Workload, x: Sizes, y: Sizes, k: int, keep: Keeping) -> bool:
    """Whether to write down estimates from codes, and not values."""
    (batches, n, d), m = x, y[1]
    if batches + y[0] > 2 or d < SCREEN_FEATURES or not Screened.applies(load):
        return False
    # Long rows lie at much the same distances, so that more of them pass the screen.
    if m < k * (ROWS_A_NEIGHBOUR + d // 8) or m * (d - 8) < QUERY_WORK:
        return False
    longest = MOST_ESTIMATES * (1 + math.sqrt(k) / 5)
    if keep is not Keeping.NOTHING:
        return n < FEW_QUERIES or m <= longest * (1 + 64 / n)
    repays = n >= SCREEN_QUERIES and n * m * (d - 8) * load.program.real.size >= ENCODING
    return repays and m <= longest and m * d <= MOST_AHEAD


def _has_tiles(load: Workload, n: int, kept: bool) -> bool:
    """Long rows are summed as quickly along their features, which for few queries spares packing them."""
    program = load.program
    if program.plan.tiling is None or program.plan.packed or kept:
        return Tiled.pays(load, n, kept)
    return not goes_abreast(program) or n > (FEW_QUERIES - 1 if program.row_folds else TALLEST_PAIRWISE)


class _Nearest:
    """For operands of these shapes, with their batch axes, and for filters of one form."""

    def __init__(
        self, load: Workload, x: Sizes, y: Sizes, k: int, lists: Sizes, place: Callable[[Array], int]
    ) -> None:
        self._load, self._x, self._y, self._k, self._lists, self._place = load, x, y, k, lists, place
        self._briefs: dict[Keeping, Brief | None] = {}
        self._real = np.dtype(load.job.dtype)

    def _brief(self, keep: Keeping, allow: Filter) -> Brief | None:
        load, x, y, k, kept = self._load, self._x, self._y, self._k, keep >= Keeping.PANELS
        n, m, room = x[1], y[1], load.job.max_memory
        method: Tiled | Screened | None = None
        if is_screened(load, x, y, k, keep):
            method = Screened(load, n, m, room)
        elif not is_brief(load, x, y, k, keep, allow):
            return None
        elif max(x[0], y[0]) * n * m >= LEAST_TILED and _has_tiles(load, n, kept):
            method = Tiled(load, n, m, room, False, load.program.unguarded)
        brief = Brief(load, x, y, k, allow, method, kept)
        return brief if brief.memory <= room else None

    def find(self, x: Array, y: Array, corpus: Corpus | None, allow: Filter) -> tuple[Host, Host]:
        """The operands may lack their batch axes, and a corpus that is not kept may be left out."""
        keep, advance = _NOTHING if corpus is None else keeping(corpus, self._x[1]), self._load.job.advance
        if keep not in self._briefs:
            self._briefs[keep] = self._brief(keep, allow)
        if brief := self._briefs[keep]:
            if corpus is None and brief.screens:
                corpus = Corpus(to_numpy(y).reshape(self._y))
            values, indices, place = (
                np.empty(self._lists, self._real),
                np.empty(self._lists, _INDEX),
                self._place,
            )
            if brief.fill(place(x), place(y), address(values), address(indices), corpus, allow):
                return values, indices
            advance = ignore_progress
        rows = to_numpy(y).reshape(self._y)
        window = Window.whole(rows if x is y else to_numpy(x).reshape(self._x), rows, allow)
        strategy = Strategy(self._load, window, corpus or Corpus(rows), keep, self._k)
        values, indices = scan_nearest(strategy, window, self._k, advance)
        return values.reshape(self._lists), indices.reshape(self._lists)


def nearest(
    machine: Machine, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter
) -> tuple[Array, Array]:
    y = to_numpy(corpus.rows)
    x = y if x is corpus.rows else to_numpy(x)
    key, decided = (x.shape, y.shape, k, allow.form), job.decided.setdefault("nearest", {})
    if (search := decided.get(key)) is None:
        # An index that grows has another shape each time.
        if len(decided) >= MOST_DECIDED:
            decided.clear()
        load, lists = Workload(machine, job, y.shape[2]), (max(len(x), len(y)), x.shape[1], k)
        search = decided[key] = _Nearest(load, x.shape, y.shape, k, lists, address)
    values, indices = search.find(x, y, corpus, allow)
    return from_host(values, job.xp), from_host(indices, job.xp)


def repeated_nearest(machine: Machine, job: Job, k: int, kept: Corpus | None) -> RepeatedSearch:
    torch, prepared = None if job.xp is np else sys.modules["torch"], list[_Nearest]()
    place, wrap = (address, None) if torch is None else (torch.Tensor.data_ptr, torch.from_numpy)

    def search(x: Array, y: Array, allow: Filter) -> tuple[Array, Array]:
        y = kept.rows if kept else x if y is None else y
        if not prepared:
            (n, d), m = x.shape, y.shape[-2]
            prepared.append(_Nearest(Workload(machine, job, d), (1, n, d), (1, m, d), k, (n, k), place))
        found = prepared[0].find(x, y, kept, allow)
        return found if wrap is None else (wrap(found[0]), wrap(found[1]))

    return search
