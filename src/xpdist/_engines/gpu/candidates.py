"""From a screen's keys to the exact keys of the rows that it cannot rule out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpdist._arrays import Array, to_numpy
from xpdist._engines.gpu.kernels import candidates, pairs
from xpdist._engines.gpu.ordering import Lists
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.screens import Screen
from xpdist._engines.gpu.shapes import LARGEST_GROUP, ceil_div
from xpdist._engines.gpu.slots import reach_slots
from xpdist._engines.gpu.work import rows_of

BLOCK = 2048
BYTES_A_CANDIDATE = 80
"""Its query, index and key, and their copies while they are filtered and sorted."""


@dataclass(frozen=True)
class Screened:
    """Queries and corpus rows, with the keys that a screen gave them."""

    screen: Screen
    queries: Queries
    rows: Array
    keys: Array

    def rescored(self, entries: Array, group: int, owners: Array | None = None) -> tuple[Array, Array]:
        """Exact keys and indices of the rows in the groups `entries`: a row of them a query, or as `owners` say."""
        work, each = self.screen.work, entries.shape[-1]
        shape = (*entries.shape[:-1], each * group)
        keys = work.gpu.empty(shape, work.key_dtype)
        indices = None if group == 1 else work.gpu.empty(shape, "int64")
        count = shape[0] * shape[1] if owners is None else shape[0]
        work.launch_pairs(
            pairs.rescore,
            count,
            *(rows_of(self.queries.rows), rows_of(self.rows), owners, entries, keys, indices),
            *(self.queries.allowed(work), count, each, group),
        )
        return keys, entries if indices is None else indices


class Candidates:
    """The rows whose keys allow a value within `radius`, or as good as the worst of a query's `winners`.

    Making this waits for the GPU, to learn how many there are.
    """

    def __init__(self, screened: Screened, winners: Array | None, radius: float = 0.0) -> None:
        screen, (count, groups) = screened.screen, screened.keys.shape
        work, self._screened = screen.work, screened
        self._limits = work.gpu.empty((count,), "int32" if screen.bounds_only else work.key_dtype)
        self._counts = work.gpu.empty((count, ceil_div(groups, BLOCK)), "int32")
        assert work.plan.tiling is not None or not screen.bounds_only
        work.launch(
            candidates.find_limits,
            ceil_div(count, 16),
            *(winners, self._limits, count, 0 if winners is None else winners.shape[1], radius, screen.group),
            work.parameters,
            REACH=reach_slots(work.plan),
            PAIRED=screen.bounds_only,
            DESCENDING=work.plan.reach is not None
            and getattr(work.plan.tiling, "geometry", None) == "product",
            ROWS=16,
            BLOCK=128,
        )
        work.launch(
            candidates.count_entries,
            count * self._counts.shape[1],
            *(screened.keys, self._limits, self._counts, groups, screen.group),
            BLOCK=BLOCK,
            PAIRED=screen.bounds_only,
        )
        self._entry_rows = 1 if screen.bounds_only else screen.group
        self.counts: np.ndarray[Any, Any] = (
            to_numpy(self._counts).sum(axis=1, dtype=np.int64) * self._entry_rows
        )
        """For each query, on the host. Set one to 0 to leave that query out."""

    def spans(self, most: int) -> Iterator[slice]:
        """Consecutive queries with at most that many candidates together, or just one query."""
        ends, first = np.cumsum(self.counts), 0
        while first < len(ends):
            before = ends[first] - self.counts[first]
            stop = max(int(np.searchsorted(ends, before + most, side="right")), first + 1)
            yield slice(first, stop)
            first = stop

    def exact(self, some: slice) -> Lists | None:
        """The exact keys of the candidates of `some` queries, in the order of their indices, if there are any.

        Offsets, which are for all queries, and owners count entries, each of a whole group unless keys are bounds.
        """
        screened, screen = self._screened, self._screened.screen
        work, offsets = screen.work, np.zeros(len(self.counts) + 1, dtype=np.int64)
        offsets[1:][some] = self.counts[some] // self._entry_rows
        total = int(np.cumsum(offsets, out=offsets)[-1])
        if not total:
            return None
        starts = work.job.xp.asarray(offsets, device=work.job.device)
        owners, entries = work.gpu.empty((total,), "int64"), work.gpu.empty((total,), "int64")
        work.launch(
            candidates.list_entries,
            some.stop * self._counts.shape[1],
            *(screened.keys, self._limits, self._counts, starts, owners, entries),
            *(screened.keys.shape[1], screen.group),
            BLOCK=BLOCK,
            PAIRED=screen.bounds_only,
            LARGEST_GROUP=LARGEST_GROUP,
        )
        longest = int(self.counts[some].max())
        return Lists(*screened.rescored(entries, self._entry_rows, owners), longest, owners, starts)
