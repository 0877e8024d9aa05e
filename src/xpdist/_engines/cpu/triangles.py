"""`squareform`, a band of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.cpu.kernels.matrix.squareform import BAND, condensing_kernel, squaring_kernel
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, address
from xpdist._llvm.parallel import BYTES_A_THREAD, parallel_map, sharing
from xpdist._llvm.values import integers


def _by_bands(kernel: Kernel, rows: int, n: int, item_bytes: int, threads: int) -> Callable[[int, int], int]:
    """Runs the kernel on the addresses of condensed matrices and of square ones with that many rows."""
    run, size = kernel.run, rows * n * item_bytes
    if size < 2 * BYTES_A_THREAD:
        return lambda condensed, square: run(condensed, square, n, 0, rows)
    step, threads = sharing(rows, size, threads, BAND)

    def shared(condensed: int, square: int) -> int:
        def band(start: int) -> int:
            return run(condensed, square, n, start, min(start + step, rows))

        return sum(parallel_map(band, range(0, rows, step), threads))

    return shared


def squaring(
    machine: Machine, lead: tuple[int, ...], n: int, dtype: np.dtype[Any], threads: int
) -> Callable[[Array], Array]:
    """Makes symmetric matrices with a zero diagonal from contiguous condensed ones."""
    kernel, shape = squaring_kernel(machine, integers(8 * dtype.itemsize)), (*lead, n, n)
    run = _by_bands(kernel, math.prod(lead) * n, n, dtype.itemsize, threads)

    def squared(condensed: Array) -> Array:
        square = np.empty(shape, dtype)
        run(address(condensed), address(square))
        return square

    return squared


def condensing(
    machine: Machine, lead: tuple[int, ...], n: int, dtype: np.dtype[Any], threads: int
) -> Callable[[Array], Array | None]:
    """Takes the entries above the diagonals of contiguous matrices, or None if those below differ."""
    kernel, shape = condensing_kernel(machine, integers(8 * dtype.itemsize)), (*lead, math.comb(n, 2))
    run = _by_bands(kernel, math.prod(lead) * n, n, dtype.itemsize, threads)

    def condensed_if_symmetric(square: Array) -> Array | None:
        condensed = np.empty(shape, dtype)
        return None if run(address(condensed), address(square)) else condensed

    return condensed_if_symmetric
