"""The k least of each query's keys, and keys in order."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._arrays import Array
from xpdist._engines.gpu.kernels import ordering
from xpdist._engines.gpu.kernels.common import INTERPRETED
from xpdist._engines.gpu.shapes import power_of_two
from xpdist._engines.gpu.work import Work
from xpdist._engines.tiles import ceil_div

WARP_BLOCK, LARGEST_BLOCK = 1024, 8192
FIRST_WAYS, LATER_WAYS = 32, 8


class Lists(NamedTuple):
    """Keys and the indices of their rows, query after query."""

    keys: Array
    indices: Array
    longest: int
    owners: Array | None = None
    """The query of each key, unless every query has `longest`."""
    offsets: Array | None = None


def least(work: Work, keys: Array, labels: Array | None, k: int, paired_group: int = 0) -> Lists:
    """The k least of each row of `keys` (queries, count), with their `labels` or places, in their order.

    Keys that `keep_two` made for groups of `paired_group` rows are labelled by their row.
    """
    queries, count = keys.shape
    dtype = "int32" if paired_group or keys.dtype == work.job.xp.int32 else "int64"
    # One warp selects without barriers, but its chunks repay a second round only if k is small.
    most = WARP_BLOCK if 16 * k <= WARP_BLOCK else LARGEST_BLOCK if dtype == "int32" else LARGEST_BLOCK // 2
    # Each chunk gives k keys to the next round, so it must be several times as long.
    chunks = ceil_div(count, most) if 4 * k <= most else max(count // (16 * k), 1)
    if 4 * k > most and queries >= work.gpu.processors:
        chunks = 1
    size = ceil_div(count, chunks)
    block = 256 if size <= 256 else WARP_BLOCK if size <= WARP_BLOCK else most
    best = work.empty((queries, chunks * k), dtype), work.empty((queries, chunks * k), "int64")
    work.launch(
        ordering.select,
        queries * chunks,
        *(keys, labels, *best, count, chunks, k, paired_group),
        BLOCK=block,
        LONG=size > block,
        PAIRED=paired_group > 0,
        num_warps=1 if block <= WARP_BLOCK else 8,
    )
    return Lists(*best, k) if chunks == 1 else least(work, *best, k)


def in_order(work: Work, lists: Lists, total: int, out: tuple[Array, Array], k: int | None) -> None:
    """Writes the values and indices of `total` keys to `out`, best first: all, or k places a query."""
    keys, indices, longest, owners, offsets = lists
    run, ways, block = 1, FIRST_WAYS, min(power_of_two(total), 2**14) if INTERPRETED else 128
    spare = None
    while True:
        ways, last = min(ways, ceil_div(longest, run)), run * ways >= longest
        target = (
            out if last else spare or (work.empty((total,), work.key_dtype), work.empty((total,), "int64"))
        )
        work.launch(
            ordering.merge_runs,
            ceil_div(total, block),
            *(keys, indices, owners, offsets, *target, total, longest, run, ways, run.bit_length()),
            k if last else None,
            BLOCK=block,
            LAST=last,
        )
        if last:
            return
        spare, (keys, indices) = (keys, indices), target
        run, ways = run * ways, LATER_WAYS
