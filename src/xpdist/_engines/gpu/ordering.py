"""The k least of each query's keys, and keys in order."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.kernels import selection, sorting
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.shapes import power_of_two
from xpdist._engines.gpu.work import Work
from xpdist._engines.reductions.ranking import TOLD_APART

WARP_BLOCK, LARGEST_BLOCK, LONG_BLOCK = 1024, 8192, 2048
FIRST_WAYS, LATER_WAYS = 32, 4
# Lists whose lengths the host does not know are sorted by comparing all their keys with one another.
LONGEST_CLAIM = 2048
# Comparing this many keys takes no longer than a launch, in lists of up to this length.
FEW_COMPARISONS, SHORT_LIST = 2**24, 256


class Lists(NamedTuple):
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


def programs_for(work: Work, blocks: int, used: Array | None) -> int:
    """Where an unknown share of the blocks is `used`, programs take them in turn: empty ones are not free."""
    return blocks if used is None else min(blocks, 64 * work.gpu.processors)


def least(work: Work, keys: Array, labels: Array | None, k: int, paired_group: int = 0) -> Lists:
    """The k least of each row of `keys` (queries, count), with their `labels` or places, in their order.

    Keys that `store_two_bounds` made for groups of `paired_group` rows are labelled by their row.
    """
    lists = _selected(work, keys, labels, k, paired_group)
    while lists.longest > k:
        lists = _selected(work, lists.keys, lists.indices, k)
    return lists


def least_in_order(work: Work, keys: Array, labels: Array | None, k: int, out: tuple[Array, Array]) -> None:
    """Writes the same to `out`, best first. Sorting a few keys too many is quicker than selecting."""
    queries, count = keys.shape
    if labels is None or (count > max(k + k // 2, 16) and not _sorts_at_once(queries, count)):
        least_in_order(work, *_selected(work, keys, labels, k)[:2], k, out)
    else:
        in_order(work, Lists(keys, labels, count), out, k)


def _sorts_at_once(queries: int, count: int) -> bool:
    return count <= SHORT_LIST and queries * count * count <= FEW_COMPARISONS


def _selected(work: Work, keys: Array, labels: Array | None, k: int, paired_group: int = 0) -> Lists:
    """One round of `least`, which leaves k keys of each chunk."""
    queries, count = keys.shape
    dtype = "int32" if paired_group or keys.dtype == work.job.xp.int32 else "int64"
    # One warp selects without barriers, but its chunks repay a second round only if k is small.
    most = WARP_BLOCK if 16 * k <= WARP_BLOCK else LARGEST_BLOCK if dtype == "int32" else LARGEST_BLOCK // 2
    # Each chunk gives k keys to the next round, so it must be several times as long.
    chunks = ceil_div(count, most) if 4 * k <= most else max(count // (16 * k), 1)
    if 4 * k > most and queries >= work.gpu.processors:
        chunks = 1
    size = ceil_div(count, chunks)
    block = max(power_of_two(size), 32) if size <= most else LONG_BLOCK
    whole = chunks == 1 and size <= block
    rows = lists_in_tile(block) if whole else 1
    best = work.empty((queries, chunks * k), dtype), work.empty((queries, chunks * k), "int64")
    work.launch(
        selection.select,
        ceil_div(queries * chunks, rows),
        *(keys, labels, *best, queries, count, None if whole else chunks, k, paired_group),
        ROWS=rows,
        BLOCK=block,
        LONG=size > block,
        SMALL_K=k <= 8,
        TWO_BOUNDS=paired_group > 0,
        num_warps=1 if block <= WARP_BLOCK else 8,
    )
    return Lists(*best, chunks * k)


def in_order(
    work: Work, lists: Lists, out: tuple[Array, Array], k: int | None = None, offsets: Array | None = None
) -> None:
    """Writes the keys' values and indices to `out`, best first: all, k a query, or as `offsets` allow."""
    keys, indices, longest, *ragged = lists
    total = math.prod(keys.shape)
    block = min(power_of_two(total), 2**14) if INTERPRETED else 128
    at_once = lists.used is not None or longest <= 2 * FIRST_WAYS or _sorts_at_once(total // longest, longest)
    run, ways, spare = 1, longest if at_once else FIRST_WAYS, None
    while True:
        ways, last = min(ways, ceil_div(longest, run)), run * ways >= longest
        target = (
            out if last else spare or (work.empty((total,), work.key_dtype), work.empty((total,), "int64"))
        )
        work.launch(
            sorting.merge_runs,
            programs_for(work, ceil_div(total, block), lists.used),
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


def order_similarities(work: Work, distances: Array, values: Array, indices: Array) -> None:
    """As `ranking.most_similar_first`, in place."""
    total, k, block = math.prod(values.shape), values.shape[-1], 2**13 if INTERPRETED else 128
    span = max(2 * block // k, 1) * k
    work.launch(
        sorting.order_similarities,
        ceil_div(total, span),
        *(distances, values, indices, total, k, span),
        TOLD_APART=TOLD_APART,
        BLOCK=block,
    )
