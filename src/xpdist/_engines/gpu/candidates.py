"""The second pass of a search: from the keys of groups to the exact keys of the rows that they admit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, to_numpy
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.codegen.forward import surrogate_functions
from xpdist._engines.gpu.compiling import Kernel
from xpdist._engines.gpu.kernels import candidates
from xpdist._engines.gpu.kernels.arguments import Radius
from xpdist._engines.gpu.kernels.pairwise import rescore
from xpdist._engines.gpu.launcher import raw_rows
from xpdist._engines.gpu.search_rows import SearchRows
from xpdist._engines.gpu.sorting import KeyLists, lists_in_tile, persistent_programs
from xpdist._engines.gpu.tile_shapes import power_of_two


def rescored(
    search: SearchRows, entries: Array, group: int, owners: Array | None = None, used: Array | None = None
) -> tuple[Array, Array]:
    """The exact keys and the indices of the rows in the groups `entries`.

    Each query has a row of entries, unless `owners` give the query of each entry.
    """
    launcher, each = search.launcher, entries.shape[-1]
    shape = (*entries.shape[:-1], each * group)
    keys, count = launcher.empty(shape, launcher.key_dtype), math.prod(shape)
    indices = None if group == 1 else launcher.empty(shape, "int64")
    launcher.launch_pairwise(
        rescore,
        persistent_programs(launcher, launcher.programs_for(count), used),
        *(raw_rows(search.x), raw_rows(search.y), owners, entries, used, keys, indices),
        *(search.kernel_filter, count, each, group.bit_length() - 1),
    )
    return keys, entries if indices is None else indices


def fitting(counts: np.ndarray[Any, Any], room: int) -> Iterator[slice]:
    """Consecutive queries with at most that many candidates together, or just one query."""
    ends, first = np.cumsum(counts), 0
    while first < len(ends):
        before = ends[first] - counts[first]
        stop = max(int(np.searchsorted(ends, before + room, side="right")), first + 1)
        yield slice(first, stop)
        first = stop


class GroupKeys(NamedTuple):
    """The result of a first pass."""

    search: SearchRows
    keys: Array
    """(queries of all batches, groups)."""
    group: int
    are_bounds: bool
    """Whether a key holds the two best bounds of its group. Otherwise it is the group's best value."""
    scale: Array | None
    """The quantiser's, if the rows were scaled."""

    @property
    def tile(self) -> dict[str, Any]:
        """The constants of the kernels that read the keys."""
        block = min(max(power_of_two(self.keys.shape[1]), 32), 2048)
        group, warps = self.group if self.are_bounds else None, max(block // 512, 1)
        return {"GROUP": group, "ROWS": lists_in_tile(block), "BLOCK": block, "num_warps": warps}

    @property
    def surrogate(self) -> dict[str, Any]:
        """The constants of the kernels that turn a threshold into the last key that can meet it."""
        graph = self.search.launcher.graph
        descending = graph.surrogate_bound is not None and graph.tiling and graph.tiling.geometry == "product"
        return {"SURROGATE": surrogate_functions(graph), "DESCENDING": bool(descending)}

    def appended(self, winners: Array | None, radius: Radius, used: Array, most: int, room: int) -> KeyLists:
        """What `CountedCandidates` lists, but by atomic appends, so that the host need not wait.

        Keys must be bounds or those of single rows. The lists are complete if `used` ends at most `room`.
        """
        launcher, (count, groups), tile = self.search.launcher, self.keys.shape, self.tile
        starts, stops = launcher.empty((count,), "int64"), launcher.empty((count,), "int64")
        owners, entries = launcher.empty((room,), "int64"), launcher.empty((room,), "int64")
        k = 0 if winners is None else winners.shape[1]
        launcher.launch(
            candidates.append_candidates,
            ceil_div(count, tile["ROWS"]),
            *(self.keys, winners, launcher.clear(used), starts, stops, owners, entries, count, groups),
            *(k, radius, most, room, self.scale, launcher.parameters),
            **self.surrogate,
            **tile,
        )
        return KeyLists(*rescored(self.search, entries, 1, owners, used), most, owners, starts, stops, used)


class CountedCandidates:
    """The rows whose keys allow a value within `radius`, or as good as the worst of a query's `winners`."""

    def __init__(self, found: GroupKeys, winners: Array | None, radius: Radius, most: float) -> None:
        """It waits for the GPU to count them, and leaves out the queries that have more than `most`."""
        launcher, (count, groups), tile = found.search.launcher, found.keys.shape, found.tile
        self._found, self.rows_an_entry = found, 1 if found.are_bounds else found.group
        self._thresholds = launcher.empty((count,), "int32" if found.are_bounds else launcher.key_dtype)
        self._block_counts = launcher.empty((count, ceil_div(groups, tile["BLOCK"])), "int32")
        k, rows = (0, 128) if winners is None else (winners.shape[1], 4)
        launcher.launch(
            candidates.find_thresholds,
            ceil_div(count, rows),
            *(winners, self._thresholds, count, k, radius, found.scale, launcher.parameters),
            **found.surrogate,
            GROUP=tile["GROUP"],
            ROWS=rows,
            BLOCK=256,
        )
        self._launch(candidates.count_candidates, count)
        self._counts = to_numpy(self._block_counts).sum(axis=1, dtype=np.int64) * self.rows_an_entry
        self.left_out = np.flatnonzero(self._counts > most)
        self._counts[self.left_out] = 0

    def _launch(self, kernel: Kernel, queries: int, *arrays: Array) -> None:
        found, tile = self._found, self._found.tile
        programs = ceil_div(queries, tile["ROWS"]) * self._block_counts.shape[1]
        arguments = found.keys, self._thresholds, self._block_counts, *arrays, *found.keys.shape
        found.search.launcher.launch(kernel, programs, *arguments, **tile)

    def spans(self, room: int) -> Iterator[slice]:
        return fitting(self._counts, room)

    def listed(self, queries: slice) -> KeyLists | None:
        """The exact keys of their candidates in the order of their indices, or None if they have none.

        Owners, starts and stops count entries, each of which is a whole group unless the keys are bounds.
        """
        launcher, offsets = self._found.search.launcher, np.zeros(len(self._counts) + 1, dtype=np.int64)
        offsets[1:][queries] = self._counts[queries] // self.rows_an_entry
        total = int(np.cumsum(offsets, out=offsets)[-1])
        if not total:
            return None
        starts = launcher.job.xp.asarray(offsets, device=launcher.job.device)
        owners, entries = launcher.empty((total,), "int64"), launcher.empty((total,), "int64")
        self._launch(candidates.list_candidates, queries.stop, starts, owners, entries)
        exact = rescored(self._found.search, entries, self.rows_an_entry, owners)
        return KeyLists(*exact, int(self._counts[queries].max()), owners, starts, starts[1:])
