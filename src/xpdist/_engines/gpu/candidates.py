"""From a screen's keys to the exact keys of the rows that it cannot rule out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xpdist._arrays import Array, to_numpy
from xpdist._engines.gpu.kernels import candidates, pairs
from xpdist._engines.gpu.ordering import Lists
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.screens import Screen
from xpdist._engines.gpu.shapes import LARGEST_GROUP
from xpdist._engines.gpu.slots import reach_slots
from xpdist._engines.gpu.work import rows_of
from xpdist._engines.tiles import ceil_div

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
    zoom: Array | None

    @classmethod
    def by(cls, screen: Screen, queries: Queries, rows: Array, prepared: Any) -> Screened:
        return cls(screen, queries, rows, screen.keys(queries, rows, prepared), screen.zoom(prepared))

    def rescored(self, entries: Array, group: int, owners: Array | None = None) -> tuple[Array, Array]:
        """Exact keys and indices of the rows in the groups `entries`: a row a query, unless `owners` say."""
        work, each = self.screen.work, entries.shape[-1]
        shape = (*entries.shape[:-1], each * group)
        keys = work.empty(shape, work.key_dtype)
        indices = None if group == 1 else work.empty(shape, "int64")
        count = shape[0] * shape[1] if owners is None else shape[0]
        work.launch_pairs(
            pairs.rescore,
            count,
            *(rows_of(self.queries.rows), rows_of(self.rows), owners, entries, keys, indices),
            *(self.queries.allowed(work), count, each, group.bit_length() - 1),
        )
        return keys, entries if indices is None else indices


def empty_counts(screen: Screen, queries: int, m: int) -> Array:
    """For the entries that each query has in each block of its keys."""
    return screen.work.empty((queries, ceil_div(m, screen.group * BLOCK)), "int32")


class Candidates:
    """The rows whose keys allow a value within `radius`, or as good as the worst of a query's `winners`."""

    def __init__(
        self, screened: Screened, winners: Array | None, radius: float = 0.0, counts: Array | None = None
    ) -> None:
        screen, (count, groups) = screened.screen, screened.keys.shape
        work, self._screened = screen.work, screened
        self._limits = work.empty((count,), "int32" if screen.bounds_only else work.key_dtype)
        self._counts = empty_counts(screen, count, screened.rows.shape[1]) if counts is None else counts
        self._entry_rows = 1 if screen.bounds_only else screen.group
        k, geometry = (
            0 if winners is None else winners.shape[1],
            work.plan.tiling and work.plan.tiling.geometry,
        )
        work.launch(
            candidates.find_limits,
            ceil_div(count, 4),
            *(winners, self._limits, count, k, radius, screened.zoom, screen.group, work.parameters),
            REACH=reach_slots(work.plan),
            PAIRED=screen.bounds_only,
            DESCENDING=work.plan.reach is not None and geometry == "product",
            ROWS=4,
            BLOCK=256,
        )
        work.launch(
            candidates.count_entries,
            count * self._counts.shape[1],
            *(screened.keys, self._limits, self._counts, groups, screen.group),
            BLOCK=BLOCK,
            PAIRED=screen.bounds_only,
        )

    @cached_property
    def counts(self) -> np.ndarray[Any, Any]:
        """For each query, on the host, which waits for the GPU. Set one to 0 to leave that query out."""
        return on_host(self._counts) * self._entry_rows

    def spans(self, most: int) -> Iterator[slice]:
        """Consecutive queries with at most that many candidates together, or just one query."""
        ends, first = np.cumsum(self.counts), 0
        while first < len(ends):
            before = ends[first] - self.counts[first]
            stop = max(int(np.searchsorted(ends, before + most, side="right")), first + 1)
            yield slice(first, stop)
            first = stop

    def exact(self, some: slice) -> Lists | None:
        """The exact keys of the candidates of `some` queries, in the order of their indices, or None.

        Owners and offsets count entries, each of which is a whole group unless the keys are bounds.
        """
        work, offsets = self._screened.screen.work, np.zeros(len(self.counts) + 1, dtype=np.int64)
        offsets[1:][some] = self.counts[some] // self._entry_rows
        total = int(np.cumsum(offsets, out=offsets)[-1])
        if not total:
            return None
        starts = work.job.xp.asarray(offsets, device=work.job.device)
        owners, entries = work.empty((total,), "int64"), work.empty((total,), "int64")
        self._list(some.stop, starts, owners, entries, 0)
        longest = int(self.counts[some].max())
        return Lists(*self._screened.rescored(entries, self._entry_rows, owners), longest, owners, starts)

    def exact_in(self, room: int) -> tuple[Array, Array]:
        """Keys and indices (queries, room), without waiting. They are whole where the candidates fit."""
        screened, count = self._screened, self._counts.shape[0]
        entries = screened.screen.work.full((count, room), screened.rows.shape[1], "int64")
        self._list(count, None, None, entries, room)
        return screened.rescored(entries, 1)

    def _list(
        self, queries: int, offsets: Array | None, owners: Array | None, entries: Array, room: int
    ) -> None:
        keys, screen = self._screened.keys, self._screened.screen
        screen.work.launch(
            candidates.list_entries,
            queries * self._counts.shape[1],
            *(keys, self._limits, self._counts, offsets, owners, entries, room, keys.shape[1], screen.group),
            BLOCK=BLOCK,
            PAIRED=screen.bounds_only,
            LARGEST_GROUP=LARGEST_GROUP,
        )


def on_host(counts: Array) -> np.ndarray[Any, Any]:
    """The entries of each query."""
    return to_numpy(counts).sum(axis=1, dtype=np.int64)
