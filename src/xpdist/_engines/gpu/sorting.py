"""Selecting the k least of each query's keys, and sorting keys."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.kernels import selection, sorting
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.launcher import Launcher
from xpdist._engines.gpu.tile_shapes import power_of_two
from xpdist._engines.reductions.ranking import TOLD_APART

Output = tuple[Array, Array]
"""The arrays for the values and for their indices."""

# The most keys that one warp and one program select among at once, and the step through a longer list.
WARP_BLOCK, LARGEST_BLOCK, LONG_BLOCK = 1024, 8192, 2048
# A merge sort joins this many runs in its first round, and this many in each later one.
FIRST_WAYS, LATER_WAYS = 32, 4
# Comparing this many keys takes no longer than a launch, in lists of up to this length.
FEW_COMPARISONS, SHORT_LIST = 2**24, 256


class KeyLists(NamedTuple):
    """Keys and the indices of their rows, query after query."""

    keys: Array
    indices: Array
    longest: int
    owners: Array | None = None
    """The query of each key, unless every query has `longest`. It has those from its start to its stop."""
    starts: Array | None = None
    stops: Array | None = None
    used: Array | None = None
    """How many keys there are, if only the GPU knows. Such lists are short."""


def lists_in_tile(block: int) -> int:
    """How many lists of that length a program should take together."""
    return max(2**14 // block, 1) if INTERPRETED else min(max(512 // block, 1), 8)


def persistent_programs(launcher: Launcher, blocks: int, used: Array | None) -> int:
    """Where an unknown share of the blocks is `used`, programs take them in turn: empty ones are not free."""
    return blocks if used is None else min(blocks, 64 * launcher.gpu.processors)


def least(launcher: Launcher, keys: Array, k: int, bounds_group: int = 0, labels: Array = None) -> Array:
    """The places, or the `labels`, of the k least in each row of `keys` (queries, count), in their order.

    Keys that `store_two_bounds` made for groups of `bounds_group` rows give the index of their row.
    """
    lists = _selected(launcher, keys, labels, k, bounds_group)
    while lists.longest > k:
        lists = _selected(launcher, lists.keys, lists.indices, k)
    return lists.indices


def least_in_order(launcher: Launcher, keys: Array, labels: Array | None, k: int, out: Output) -> None:
    """Writes the k least keys to `out`, best first, with their `labels` or else their places."""
    queries, count = keys.shape
    # Sorting a few keys too many is quicker than selecting.
    if labels is None or (count > max(k + k // 2, 16) and not _sorts_at_once(queries, count)):
        least_in_order(launcher, *_selected(launcher, keys, labels, k)[:2], k, out)
    else:
        in_order(launcher, KeyLists(keys, labels, count), out, k)


def _sorts_at_once(queries: int, count: int) -> bool:
    return count <= SHORT_LIST and queries * count * count <= FEW_COMPARISONS


def _selected(launcher: Launcher, keys: Array, labels: Array, k: int, bounds_group: int = 0) -> KeyLists:
    """One round of `least`, which leaves k keys of each chunk."""
    queries, count = keys.shape
    dtype = "int32" if bounds_group or keys.dtype == launcher.job.xp.int32 else "int64"
    # One warp selects without barriers, but its chunks repay a second round only if k is small.
    most = WARP_BLOCK if 16 * k <= WARP_BLOCK else LARGEST_BLOCK if dtype == "int32" else LARGEST_BLOCK // 2
    # Each chunk gives k keys to the next round, so it must be several times as long.
    chunks = ceil_div(count, most) if 4 * k <= most else max(count // (16 * k), 1)
    if 4 * k > most and queries >= launcher.gpu.processors:
        chunks = 1
    size = ceil_div(count, chunks)
    block = max(power_of_two(size), 32) if size <= most else LONG_BLOCK
    whole = chunks == 1 and size <= block
    rows = lists_in_tile(block) if whole else 1
    best = launcher.empty((queries, chunks * k), dtype), launcher.empty((queries, chunks * k), "int64")
    launcher.launch(
        selection.select,
        ceil_div(queries * chunks, rows),
        *(keys, labels, *best, queries, count, None if whole else chunks, k, bounds_group),
        ROWS=rows,
        BLOCK=block,
        LONG=size > block,
        SMALL_K=k <= 8,
        TWO_BOUNDS=bounds_group > 0,
        num_warps=1 if block <= WARP_BLOCK else 8,
    )
    return KeyLists(*best, chunks * k)


def in_order(
    launcher: Launcher, lists: KeyLists, out: Output, k: int | None = None, offsets: Array | None = None
) -> None:
    """Writes the keys' values and indices to `out`, best first: all, k a query, or as `offsets` allow."""
    keys, indices, longest, *ragged = lists
    total = math.prod(keys.shape)
    block = min(power_of_two(total), 2**14) if INTERPRETED else 128
    at_once = lists.used is not None or longest <= 2 * FIRST_WAYS or _sorts_at_once(total // longest, longest)
    run, ways, spare = 1, longest if at_once else FIRST_WAYS, None
    while True:
        ways, last = min(ways, ceil_div(longest, run)), run * ways >= longest
        if spare is None and not last:
            spare = launcher.empty((total,), launcher.key_dtype), launcher.empty((total,), "int64")
        target: Any = out if last else spare
        launcher.launch(
            sorting.merge_runs,
            persistent_programs(launcher, ceil_div(total, block), lists.used),
            *(keys, indices, *ragged, *target, offsets if last else None, total, longest, run, ways),
            run.bit_length() if run > 1 else None,
            k if last else None,
            BLOCK=block,
            LAST=last,
        )
        if last:
            return
        spare, (keys, indices) = (keys, indices), target
        run, ways = run * ways, LATER_WAYS


def order_similarities(launcher: Launcher, distances: Array, values: Array, indices: Array) -> None:
    """As `ranking.most_similar_first`, in place."""
    total, k, block = math.prod(values.shape), values.shape[-1], 2**13 if INTERPRETED else 128
    span = max(2 * block // k, 1) * k
    launcher.launch(
        sorting.order_similarities,
        ceil_div(total, span),
        *(distances, values, indices, total, k, span),
        TOLD_APART=TOLD_APART,
        BLOCK=block,
    )
