"""From a screen's keys to the exact keys of the rows that it cannot rule out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, to_numpy
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.codegen.forward import pair_functions, surrogate_functions
from xpdist._engines.gpu.compiling import Kernel
from xpdist._engines.gpu.kernels import candidates, pairwise
from xpdist._engines.gpu.kernels.common import fill
from xpdist._engines.gpu.ordering import Lists, lists_in_tile, programs_for
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.screens import Screen
from xpdist._engines.gpu.shapes import power_of_two
from xpdist._engines.gpu.work import Work, rows_of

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

    def rescored(
        self, entries: Array, group: int, owners: Array | None = None, used: Array | None = None
    ) -> tuple[Array, Array]:
        """Exact keys and indices of the rows in the groups `entries`: a row a query, unless `owners` say."""
        work, each = self.screen.work, entries.shape[-1]
        shape = (*entries.shape[:-1], each * group)
        keys = work.empty(shape, work.key_dtype)
        indices = None if group == 1 else work.empty(shape, "int64")
        count, settings = math.prod(shape), work.row_settings
        work.launch(
            pairwise.rescore,
            programs_for(work, ceil_div(count, settings["ROWS"]), used),
            *(rows_of(self.queries.rows), rows_of(self.rows), owners, entries, used, keys, indices),
            *(self.queries.allowed(work), count, each, group.bit_length() - 1, work.d, work.parameters),
            PAIR=pair_functions(work.graph),
            **settings,
        )
        return keys, entries if indices is None else indices

    @property
    def tile(self) -> dict[str, Any]:
        """For the kernels that read the keys."""
        block = min(max(power_of_two(self.keys.shape[1]), 32), BLOCK)
        group, warps = self.screen.group if self.screen.bounds_only else None, max(block // 512, 1)
        return {"GROUP": group, "ROWS": lists_in_tile(block), "BLOCK": block, "num_warps": warps}

    @property
    def reach(self) -> dict[str, Any]:
        """For those that turn a value into the last key that can have it."""
        graph = self.screen.work.graph
        by_product = (
            graph.surrogate_bound is not None
            and graph.tiling is not None
            and graph.tiling.geometry == "product"
        )
        return {"SURROGATE": surrogate_functions(graph), "DESCENDING": by_product}


def clear(work: Work, counters: Array) -> None:
    work.launch(fill, ceil_div(counters.shape[0], 1024), counters, 0, counters.shape[0], BLOCK=1024)


def claimed(
    screened: Screened, winners: Array | None, radius: float, used: Array, most: int, room: int
) -> Lists:
    """What `Candidates` finds from bounds or single rows, but with no wait: all, if `used` ends in `room`."""
    work, (count, groups), tile = screened.screen.work, screened.keys.shape, screened.tile
    starts, stops, owners, entries = (work.empty((size,), "int64") for size in (count, count, room, room))
    clear(work, used)
    work.launch(
        candidates.append_candidates,
        ceil_div(count, tile["ROWS"]),
        *(screened.keys, winners, used, starts, stops, owners, entries, count, groups),
        *(0 if winners is None else winners.shape[1], radius, most, room, screened.zoom, work.parameters),
        **screened.reach,
        **tile,
    )
    return Lists(*screened.rescored(entries, 1, owners, used), most, owners, starts, stops, used)


class Candidates:
    """The rows whose keys allow a value within `radius`, or as good as the worst of a query's `winners`."""

    def __init__(self, screened: Screened, winners: Array | None, radius: float = 0.0) -> None:
        screen, (count, groups), tile = screened.screen, screened.keys.shape, screened.tile
        work, self._screened = screen.work, screened
        self._limits = work.empty((count,), "int32" if screen.bounds_only else work.key_dtype)
        self._counts = work.empty((count, ceil_div(groups, tile["BLOCK"])), "int32")
        self._entry_rows = 1 if screen.bounds_only else screen.group
        k, rows = (0, 128) if winners is None else (winners.shape[1], 4)
        work.launch(
            candidates.find_thresholds,
            ceil_div(count, rows),
            *(winners, self._limits, count, k, radius, screened.zoom, work.parameters),
            **screened.reach,
            GROUP=tile["GROUP"],
            ROWS=rows,
            BLOCK=256,
        )
        self._launch(candidates.count_candidates, count)

    def _launch(self, kernel: Kernel, queries: int, *arrays: Array) -> None:
        screened, tile = self._screened, self._screened.tile
        programs = ceil_div(queries, tile["ROWS"]) * self._counts.shape[1]
        arguments = screened.keys, self._limits, self._counts, *arrays, *screened.keys.shape
        screened.screen.work.launch(kernel, programs, *arguments, **tile)

    @cached_property
    def counts(self) -> np.ndarray[Any, Any]:
        """For each query, on the host, which waits for the GPU. Set one to 0 to leave that query out."""
        return to_numpy(self._counts).sum(axis=1, dtype=np.int64) * self._entry_rows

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

        Owners, starts and stops count entries, each of which is a whole group unless the keys are bounds.
        """
        work, offsets = self._screened.screen.work, np.zeros(len(self.counts) + 1, dtype=np.int64)
        offsets[1:][some] = self.counts[some] // self._entry_rows
        total = int(np.cumsum(offsets, out=offsets)[-1])
        if not total:
            return None
        starts = work.job.xp.asarray(offsets, device=work.job.device)
        owners, entries = work.empty((total,), "int64"), work.empty((total,), "int64")
        self._launch(candidates.list_candidates, some.stop, starts, owners, entries)
        found = self._screened.rescored(entries, self._entry_rows, owners)
        return Lists(*found, int(self.counts[some].max()), owners, starts, starts[1:])
