"""Converting rows on several threads, and how any copy is shared among those."""

from __future__ import annotations

import numpy as np

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.reading import reading_kernel
from xpdist._engines.cpu.workload import Host
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address
from xpdist._llvm.parallel import parallel_map
from xpdist._llvm.values import kind_of

LEAST_CONVERTED = 2**17
BYTES_A_THREAD = 2**20
BYTES_A_TASK = 2**22


def sharing(rows: int, size: int, threads: int, multiple: int) -> tuple[int, int]:
    """How many of these rows, which together take `size` bytes, make a task, and on how many threads."""
    threads = max(min(threads, size // BYTES_A_THREAD), 1)
    tasks = ceil_div(size, BYTES_A_TASK * threads) * threads
    return ceil_div(rows, tasks * multiple) * multiple, threads


def converted(machine: Machine, rows: Host, dtype: str, threads: int) -> Host:
    """A contiguous copy of `rows` (count, d) in that dtype."""
    out, (count, d) = np.empty(rows.shape, dtype), rows.shape
    step, threads = sharing(count, out.nbytes, threads, 64)
    read = reading_kernel(machine, rows.dtype, kind_of(out.dtype)).run

    def run(start: int) -> None:
        read(address(rows[start:]), *rows.strides, min(step, count - start), d, address(out[start:]))

    parallel_map(run, range(0, count, step), threads)
    return out
