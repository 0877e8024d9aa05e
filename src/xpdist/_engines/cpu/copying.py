"""Converting rows on several threads."""

from __future__ import annotations

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.cpu.kernels.reading import reading_kernel
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address
from xpdist._llvm.parallel import parallel_map, sharing
from xpdist._llvm.values import lane_type_of


def converted(machine: Machine, rows: Array, dtype: str, threads: int) -> Array:
    """A contiguous copy of `rows` (count, d) in that dtype."""
    out, (count, d) = np.empty(rows.shape, dtype), rows.shape
    step, threads = sharing(count, out.nbytes, threads, 64)
    read = reading_kernel(machine, rows.dtype, lane_type_of(out.dtype)).run

    def run(start: int) -> None:
        read(address(rows[start:]), *rows.strides, min(step, count - start), d, address(out[start:]))

    parallel_map(run, range(0, count, step), threads)
    return out
