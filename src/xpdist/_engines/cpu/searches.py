"""Choosing between the two ways to find the k nearest rows, and remembering the choice."""

from __future__ import annotations

import math
import sys

import numpy as np

from xpdist._arrays import Array, from_host, to_numpy
from xpdist._engines.base import RepeatedSearch
from xpdist._engines.cpu.brief import WIDEST_PART, Brief
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import address
from xpdist._engines.cpu.nearest import scan_nearest
from xpdist._engines.cpu.results import Sizes
from xpdist._engines.cpu.strategy import SCREEN_QUERIES, Keeping, Strategy, keeping
from xpdist._engines.cpu.tree import Tree
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._engines.job import Corpus, Filter, Job

MOST_DECIDED = 64
# Writing a pair's value and looking at it twice, and what a scan spends on the first candidates of a query.
VALUE_WORK, FIRST_CANDIDATES_WORK = 88, 1_350_000
# For few queries, the parts of a long corpus each give a list, and those are merged.
LONGEST_MERGED = 256


def is_brief(load: Workload, x: Sizes, y: Sizes, k: int, keep: Keeping, allow: Filter) -> bool:
    """Whether computing every value costs less than the candidates of a scan, and than setting it up."""
    (batches, n, _), m = x, y[1]
    # A scan for so few would have no screen either, though it need not score the rows that a mask bars.
    if n < SCREEN_QUERIES and keep is Keeping.NOTHING and k <= LONGEST_MERGED and allow.mask is None:
        return max(batches, y[0]) == 1 or m <= 4 * WIDEST_PART
    candidates = FIRST_CANDIDATES_WORK * (1 + math.sqrt(k) / 3 + k / 150)
    if y[0] == 1 and Tree.pays(load, n, m, keep > Keeping.NOTHING, keep is Keeping.TREE):
        candidates /= 8
    return m * (load.program.work(load.d) + VALUE_WORK) <= candidates * (1 + 64 / (batches * n + 4))


class _Nearest:
    """For operands of these shapes, with their batch axes, and for filters of one form."""

    def __init__(self, machine: Machine, job: Job, x: Sizes, y: Sizes, k: int) -> None:
        self._load, self._x, self._y, self._k = Workload(machine, job, y[2]), x, y, k
        self._briefs: dict[Keeping, Brief | None] = {}

    def brief(self, keep: Keeping, allow: Filter) -> Brief | None:
        if keep not in self._briefs:
            load, brief = self._load, None
            if is_brief(load, self._x, self._y, self._k, keep, allow):
                brief = Brief(load, self._x, self._y, self._k, allow, keep >= Keeping.PANELS)
            self._briefs[keep] = brief if brief and brief.memory <= load.job.max_memory else None
        return self._briefs[keep]

    def scan(self, x: Host, y: Host, corpus: Corpus, keep: Keeping, allow: Filter) -> tuple[Host, Host]:
        window = Window.whole(x, y, allow)
        return scan_nearest(Strategy(self._load, window, corpus, keep, self._k), window, self._k)


def nearest(
    machine: Machine, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter
) -> tuple[Array, Array]:
    y = to_numpy(corpus.rows)
    x = y if x is corpus.rows else to_numpy(x)
    key, keep = (x.shape, y.shape, k, allow.form), keeping(corpus, x.shape[1])
    decided = job.decided.setdefault("nearest", {})
    if (search := decided.get(key)) is None:
        # An index that grows has another shape each time.
        if len(decided) >= MOST_DECIDED:
            decided.clear()
        search = decided[key] = _Nearest(machine, job, x.shape, y.shape, k)
    if (brief := search.brief(keep, allow)) is None:
        values, indices = search.scan(x, y, corpus, keep, allow)
    else:
        shape = max(len(x), len(y)), x.shape[1], k
        values, indices = np.empty(shape, job.dtype), np.empty(shape, np.int64)
        brief.fill(address(x), address(y), corpus, allow, address(values), address(indices))
    return from_host(values, job.xp), from_host(indices, job.xp)


def repeated_nearest(machine: Machine, job: Job, k: int, kept: Corpus | None) -> RepeatedSearch:
    torch, prepared = None if job.xp is np else sys.modules["torch"], list[tuple[_Nearest, Sizes]]()
    place, wrap = (address, None) if torch is None else (torch.Tensor.data_ptr, torch.from_numpy)
    real, integer, nothing = np.dtype(job.dtype), np.dtype(np.int64), Keeping.NOTHING
    kept_at = 0 if kept is None else place(kept.rows)

    def search(x: Array, y: Array, allow: Filter) -> tuple[Array, Array]:
        if not prepared:
            rows = tuple(kept.rows.shape) if kept else (1, *(x if y is None else y).shape)
            prepared.append((_Nearest(machine, job, (1, *x.shape), rows, k), (x.shape[0], k)))
        found, shape = prepared[0]
        keep = nothing if kept is None else keeping(kept, shape[0])
        if (brief := found.brief(keep, allow)) is None:
            queries = to_numpy(x)[None]
            rows = to_numpy(kept.rows) if kept else queries if y is None else to_numpy(y)[None]
            values, indices = (
                side[0] for side in found.scan(queries, rows, kept or Corpus(rows), keep, allow)
            )
        else:
            values, indices, first = np.empty(shape, real), np.empty(shape, integer), place(x)
            second = kept_at or (first if y is None else place(y))
            brief.fill(first, second, kept, allow, address(values), address(indices))
        return (values, indices) if wrap is None else (wrap(values), wrap(indices))

    return search
