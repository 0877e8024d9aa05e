"""Copies that several threads share: converting rows, and `squareform`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.cpu.kernels.matrix.squareform import BAND, condensing_kernel, squaring_kernel
from xpdist._engines.cpu.kernels.reading import reading_kernel
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import address
from xpdist._llvm.parallel import BYTES_A_THREAD, copy_in_parts
from xpdist._llvm.values import integers, lane_type_of


def converted(machine: Machine, rows: Array, dtype: str, threads: int) -> Array:
    """A contiguous copy of `rows` (count, d) in that dtype."""
    out, (count, d) = np.empty(rows.shape, dtype), rows.shape
    read = reading_kernel(machine, rows.dtype, lane_type_of(out.dtype)).run

    def run(start: int, stop: int) -> None:
        read(address(rows[start:]), *rows.strides, stop - start, d, address(out[start:]))

    copy_in_parts(run, count, out.nbytes, threads, 64)
    return out


def squareform(
    machine: Machine, lead: tuple[int, ...], n: int, dtype: np.dtype[Any], threads: int, square: bool
) -> Callable[[Array], Array | None]:
    """Makes contiguous condensed matrices `square`, or else condenses them, or gives None if asymmetric."""
    run = (squaring_kernel if square else condensing_kernel)(machine, integers(8 * dtype.itemsize)).run
    rows, shape = math.prod(lead) * n, (*lead, n, n) if square else (*lead, math.comb(n, 2))
    size = rows * n * dtype.itemsize

    def convert(source: Array) -> Array | None:
        out = np.empty(shape, dtype)
        places = (address(source), address(out)) if square else (address(out), address(source))
        if size < 2 * BYTES_A_THREAD:
            return None if run(*places, n, 0, rows) else out
        return None if any(copy_in_parts(partial(run, *places, n), rows, size, threads, BAND)) else out

    return convert
