"""A corpus of few features as a tree of boxes, most of which a query need not open."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.search import kd_tree
from xpdist._engines.cpu.kernels.search.entries import ENTRY
from xpdist._engines.cpu.kernels.search.kd_tree import FAN_OUT
from xpdist._engines.cpu.workload import Host, Workload
from xpdist._llvm.native import address
from xpdist._llvm.parallel import share

# Placing a row in the tree costs as much as scanning it for about half this many queries.
LEAST_QUERIES = 1024
# An index is given a tree only where a scan for one query would take longer than the call around it.
LEAST_KEPT_ROWS = 2**16
ROW_WORK = 2**14
ROWS_A_TASK = 2**15


class Tree:
    def __init__(self, load: Workload, y: Host) -> None:
        (m, d), machine, real = y.shape, load.program.machine, load.program.real
        self._indices = np.empty(m + FAN_OUT, np.int64)
        self._levels = [np.empty((ceil_div(m, FAN_OUT), 1, d, FAN_OUT), y.dtype)]
        self._place_rows(load, y)
        counts = [m]
        while counts[-1] > FAN_OUT or len(counts) < 2:
            items = self._levels[-1]
            self._levels.append(np.empty((ceil_div(len(items), FAN_OUT), 2, d, FAN_OUT), y.dtype))
            extent = d, counts[-1], items.shape[1]
            kd_tree.bounding_box_kernel(machine, real).run(address(items), address(self._levels[-1]), *extent)
            counts.append(len(items))
        self._table = np.array(list(zip(map(address, self._levels), counts, strict=True)), np.int64)
        self.arguments = len(counts) - 1, address(self._indices), address(self._table)
        """As `boxed_scan_kernel` takes the tree."""

    @staticmethod
    def pays(load: Workload, n: int, m: int, keep: bool, repaid: bool) -> bool:
        """If the corpus is to `keep` it, earlier searches may have `repaid` it."""
        # The boxes that a query must open about double with each feature.
        if m < 512 << min(load.d, 64) or not kd_tree.supports_kd_tree(load.program):
            return False
        if repaid and m >= LEAST_KEPT_ROWS:
            return True
        row_bytes = ENTRY.size + 8 + 2 * load.d * load.program.real.size
        return n >= LEAST_QUERIES and (keep or m * row_bytes <= load.job.max_memory // 3)

    def _place_rows(self, load: Workload, y: Host) -> None:
        (m, d), kinds = y.shape, (load.program.machine, load.program.real)
        halve, write = kd_tree.split_kernel(*kinds), kd_tree.leaves_kernel(*kinds)
        entries, threads = np.zeros((m, 2), np.int64), load.threads_for(m * ROW_WORK)
        entries[:, 0] = np.arange(0, 2 * m, 2)
        rows, size = (address(y), address(entries)), 1 << (m - 1).bit_length()
        last_size = max(min(ROWS_A_TASK, size >> (2 * threads).bit_length()), FAN_OUT)

        def split(starts: Iterator[int]) -> None:
            for start in starts:
                halve.run(*rows, d, start, min(start + size, m), size, size // 2)

        def finish(starts: Iterator[int]) -> None:
            for start in starts:
                span = d, start, min(start + size, m)
                halve.run(*rows, *span, size, FAN_OUT)
                write.run(*rows, address(self._levels[0]), address(self._indices), *span)

        while size > last_size:
            share(split, range(0, m, size), min(threads, ceil_div(m, size)))
            size //= 2
        share(finish, range(0, m, size), threads)
