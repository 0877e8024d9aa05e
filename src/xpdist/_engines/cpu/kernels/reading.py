"""Converts rows of any real dtype and any strides to the contiguous floats that the other kernels read."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpdist._base.arrays import compact_name
from xpdist._engines.cpu.kernels.converting import converting
from xpdist._engines.cpu.kernels.transpose import NO_TRIANGLE, transpose_kernel
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import LaneType

# Column-major input is converted in runs of this many rows, which are then transposed.
RUN = 256


def is_readable(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and dtype.itemsize <= 8 and (dtype.kind in "biuf" or bool(compact_name(dtype)))


@cached
def _lines_kernel(machine: Machine, dtype: np.dtype[Any], real: LaneType) -> Kernel:
    """Converts `count` lines that are `length` long. The source's steps are in bytes."""
    builder, lanes = Builder(machine, "lines"), machine.vector_bytes // real.size
    source, (line_step, step, count, length) = builder.pointer(), builder.integers(4)
    target, kind = builder.pointer(real), converting(dtype, real)
    with builder.loop(0, count) as number:
        line, copy = source + number * line_step, target + number * length
        following = source + (number + 1).at_most(count - 1) * line_step
        with builder.when(step.equals(kind.size)):
            for place, mask in builder.vectors(0, length, lanes):
                # Lines may be far apart, and too short for the hardware prefetcher to follow.
                (following.cast(kind) + place).prefetch()
                copy.store(place, line.cast(kind).load(place, lanes, mask), mask)
        with builder.when(step.differs(kind.size)), builder.loop(0, length) as place:
            copy[place] = (line + place * step).cast(kind)[0]
    return builder.finish()


@cached
def reading_kernel(machine: Machine, dtype: np.dtype[Any], real: LaneType) -> Kernel:
    """Converts `count` rows of `d` features into `target`. The source's two steps are in bytes."""
    builder, lanes = Builder(machine, "reading"), machine.vector_bytes // real.size
    source, (row_step, step, count, d) = builder.pointer(), builder.integers(4)
    target, lines = builder.pointer(real), _lines_kernel(machine, dtype, real)
    by_columns = row_step.equals(dtype.itemsize) & step.differs(dtype.itemsize) & (d > 1)
    with builder.when(~by_columns):
        inner = d.equals(1).select(row_step, step)
        flat = row_step.equals(d * inner)
        builder.call(lines, source, row_step, inner, flat.select(1, count), flat.select(count * d, d), target)
        builder.early_return(count)
    runs, transpose = builder.stack(real, lanes * RUN), transpose_kernel(machine, real)
    with builder.loop(0, d, lanes) as left, builder.loop(0, count, RUN) as top:
        extent = (d - left).at_most(lanes), (count - top).at_most(RUN)
        builder.call(lines, source + (left * step + top * row_step), step, row_step, *extent, runs)
        builder.call(transpose, runs, extent[1], target + (top * d + left), d, *extent, NO_TRIANGLE)
    return builder.finish(count)
