"""A k-d tree over a corpus of few features. Each node holds the bounding boxes of its children."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.copying import converted
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.entries import ENTRY
from xpdist._engines.cpu.kernels.search.kd_tree import (
    FAN_OUT,
    bounding_box_kernel,
    leaves_kernel,
    split_kernel,
)
from xpdist._engines.cpu.search.plans import SearchProblem
from xpdist._engines.cpu.tasks import task_size, threads_for
from xpdist._llvm.native import address
from xpdist._llvm.parallel import share


def tree_bytes(search: SearchProblem) -> int:
    """The memory that building a tree takes: for each row an entry, an index, a copy and a share of boxes."""
    return search.m * (ENTRY.size + 8 + (2 + (search.program.corpus_dtype is not None)) * search.row_bytes)


class KdTree:
    def __init__(self, program: Program, y: Array, threads: int) -> None:
        m, d = y.shape
        if program.corpus_dtype is not None:
            y = converted(program.machine, y, program.graph.dtype, threads)
        self._indices = np.empty(m + FAN_OUT, np.int64)
        self._levels = [np.empty((ceil_div(m, FAN_OUT), 1, d, FAN_OUT), y.dtype)]
        self._fill_leaves(program, y, threads_for(m * tuning.SORTING_WORK, threads))
        counts, enclose = [m], bounding_box_kernel(program.machine, program.real)
        while counts[-1] > FAN_OUT or len(counts) < 2:
            children = self._levels[-1]
            self._levels.append(np.empty((ceil_div(len(children), FAN_OUT), 2, d, FAN_OUT), y.dtype))
            enclose.run(address(children), address(self._levels[-1]), d, counts[-1], children.shape[1])
            counts.append(len(children))
        self._table = np.array(list(zip(map(address, self._levels), counts, strict=True)), np.int64)
        self.arguments = len(counts) - 1, address(self._indices), address(self._table)
        """The tree as `tree_search_kernel` takes it."""

    def _fill_leaves(self, program: Program, y: Array, threads: int) -> None:
        """Large ranges of rows are halved one level at a time, and then a task finishes each small range."""
        (m, d), kinds = y.shape, (program.machine, program.real)
        split, write = split_kernel(*kinds), leaves_kernel(*kinds)
        entries = np.zeros((m, 2), np.int64)
        entries[:, 0] = np.arange(0, 2 * m, 2)
        rows, size = (address(y), address(entries)), 1 << (m - 1).bit_length()
        least = max(tuning.WORTH_A_THREAD // tuning.SORTING_WORK, FAN_OUT)
        small = min(tuning.SORTED_AT_ONCE, task_size(size, threads, least))

        def halve(starts: Iterator[int]) -> None:
            for start in starts:
                split.run(*rows, d, start, min(start + size, m), size, size // 2)

        def finish(starts: Iterator[int]) -> None:
            for start in starts:
                span = d, start, min(start + size, m)
                split.run(*rows, *span, size, FAN_OUT)
                write.run(*rows, address(self._levels[0]), address(self._indices), *span)

        while size > small:
            share(halve, range(0, m, size), threads)
            size //= 2
        share(finish, range(0, m, size), threads)
