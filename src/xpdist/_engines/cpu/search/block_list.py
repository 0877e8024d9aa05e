"""The pairs that groups or probes choose, as a list of blocks, and the cutting of that list into tasks."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.search.block_list import BLOCK_FIELDS, probed_blocks_kernel
from xpdist._engines.pairs import Filter
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address

QUERIES, ROWS = 0, 2
"""The fields of a block at which its two ranges start."""


class BlockSizes(NamedTuple):
    """What a plan may know of a list of blocks. All are rounded, so that like lists share an executable."""

    queries: int
    """How many queries meet each row that any meets, on average."""
    rows: int
    """How many rows a query meets in all of its blocks, on average."""
    tallest: int
    widest: int
    """No block has more queries, or more rows."""
    largest: int
    """At most the pairs of the largest block that is `LARGE_GROUP_QUERIES` tall, and over half of them."""
    probes: int
    """No query is in more blocks."""


class BlockList(NamedTuple):
    """Block b is the queries ``members[first:last]`` against the columns from `left` to `right`.

    Columns are the corpus rows, which with probes are taken in the order of their cells.
    """

    table: Array
    """Contiguous int64, with first, last, left and right in each row."""
    members: Array | None = None
    """None stands for all queries in their order."""

    @staticmethod
    def of(machine: Machine, allow: Filter, *, with_members: bool = True) -> BlockList:
        if allow.probes is None:
            return BlockList.of_groups(allow)
        probes, edges = np.ascontiguousarray(allow.probes[0][0]), allow.probes[1].edges
        cells = len(edges) - 1
        places, members = np.zeros(2 * cells, np.int64), np.empty(probes.size * with_members, np.int64)
        table = np.empty((min(2 * cells, probes.size), BLOCK_FIELDS), np.int64)
        arrays = *map(address, (probes, edges, places, table)), address(members) * with_members
        return BlockList(table[: probed_blocks_kernel(machine).run(*arrays, *probes.shape, cells)], members)

    @staticmethod
    def of_groups(allow: Filter) -> BlockList:
        """Every query is in one block, which may have no rows."""
        assert allow.groups is not None
        queries, rows = allow.groups[0][0], allow.groups[1][0]
        changes = np.flatnonzero(queries[1:] != queries[:-1]) + 1
        table = np.empty((len(changes) + 1, BLOCK_FIELDS), np.int64)
        table[0, 0], table[1:, 0], table[:-1, 1], table[-1, 1] = 0, changes, changes, len(queries)
        codes = queries[table[:, 0]]
        table[:, 2], table[:, 3] = rows.searchsorted(codes, "left"), rows.searchsorted(codes, "right")
        return BlockList(table)

    def lengths(self, side: int) -> Array:
        return self.table[:, side + 1] - self.table[:, side]

    @property
    def pairs(self) -> int:
        return int(self.lengths(QUERIES) @ self.lengths(ROWS))

    def sizes(self, n: int, probes: int) -> BlockSizes:
        heights, widths = self.lengths(QUERIES), self.lengths(ROWS)
        pairs, tallest = int(heights @ widths), int(heights.max(initial=1))
        is_tall = tallest >= tuning.LARGE_GROUP_QUERIES
        largest = int((heights * widths)[heights >= tuning.LARGE_GROUP_QUERIES].max()) if is_tall else 0
        return BlockSizes(
            _rounded(pairs // max(int(widths.sum()), 1)),
            _rounded(pairs // n),
            _rounded_up(tallest),
            _rounded_up(int(widths.max(initial=1))),
            1 << largest.bit_length() >> 1,
            _rounded_up(probes),
        )

    def cut(self, side: int, most: int | Array) -> BlockList:
        """The same pairs in blocks of at most so many `QUERIES` or `ROWS`."""
        lengths = self.lengths(side)
        if (lengths <= most).all():
            return self
        counts = np.maximum(-(-lengths // most), 1)
        table, steps = self.table.repeat(counts, axis=0), (-(-lengths // counts)).repeat(counts)
        table[:, side] += steps * (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts))
        table[:, side + 1] = np.minimum(table[:, side] + steps, table[:, side + 1])
        return self._replace(table=table)

    def runs(self, count: int) -> list[BlockList]:
        """Up to `count` lists of consecutive blocks, each of which takes about as long."""
        if count <= 1 or not len(self.table):
            return [self]
        heights, widths = self.lengths(QUERIES), self.lengths(ROWS)
        work = ((heights + tuning.PACKING_QUERIES) * (widths + tuning.ROWS_A_LIST)).cumsum()
        step = ceil_div(int(work[-1]), count)
        edges = dict.fromkeys(
            [0, *work.searchsorted(step * np.arange(1, count), "right").tolist(), len(work)]
        )
        return [self._replace(table=self.table[first:last]) for first, last in itertools.pairwise(edges)]


def _rounded_up(size: int) -> int:
    """To a power of two."""
    return 1 << (size - 1).bit_length()


def _rounded(size: int) -> int:
    """To two significant bits, and at least 1."""
    dropped = max(size.bit_length() - 2, 0)
    return max(size + (1 << dropped >> 1) >> dropped << dropped, 1)
