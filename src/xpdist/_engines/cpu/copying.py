"""Copies that NumPy would make on one thread, or an entry at a time: converted rows, and `squareform`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import Kernel, address
from xpdist._engines.cpu.jit.values import integers
from xpdist._engines.cpu.kernels.panels import EVERYTHING, transpose_kernel
from xpdist._engines.cpu.kernels.triangles import BAND, condensing_kernel, squaring_kernel
from xpdist._engines.cpu.pool import share
from xpdist._engines.cpu.workload import Host
from xpdist._engines.tiles import ceil_div

LEAST_CONVERTED = 2**17
BYTES_A_THREAD = 2**20
BYTES_A_TASK = 2**22


def _sharing(rows: int, size: int, threads: int, multiple: int) -> tuple[int, int]:
    """How many of these rows, which together take `size` bytes, make a task, and on how many threads."""
    threads = max(min(threads, size // BYTES_A_THREAD), 1)
    tasks = ceil_div(size, BYTES_A_TASK * threads) * threads
    return ceil_div(rows, tasks * multiple) * multiple, threads


def converted(machine: Machine, rows: Host, dtype: str, threads: int) -> Host:
    """A contiguous copy of `rows` (count, d) in that dtype."""
    out, (count, d) = np.empty(rows.shape, dtype), rows.shape
    step, threads = _sharing(count, out.nbytes, threads, 64)
    by_columns = rows.dtype == dtype and rows.strides[0] == out.itemsize and rows.flags.aligned and d >= 8

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            source, target = rows[start : start + step], out[start : start + step]
            if by_columns:
                ends = address(source), rows.strides[1] // out.itemsize, address(target), d
                transpose_kernel(machine, integers(8 * out.itemsize)).run(*ends, d, len(source), EVERYTHING)
            else:
                with np.errstate(all="ignore"):
                    np.copyto(target, source, casting="unsafe")

    share(work, range(0, count, step), threads)
    return out


def _by_bands(kernel: Kernel, condensed: Host, square: Host, threads: int) -> int:
    n = square.shape[-1]
    rows = square.size // n
    arguments = address(condensed), address(square), n
    if square.nbytes < 2 * BYTES_A_THREAD:
        return kernel.run(*arguments, 0, rows)
    step, threads = _sharing(rows, square.nbytes, threads, BAND)

    def work(starts: Iterator[int]) -> int:
        return sum(kernel.run(*arguments, start, min(start + step, rows)) for start in starts)

    return sum(share(work, range(0, rows, step), threads))


def squared(machine: Machine, condensed: Host, n: int, threads: int) -> Host:
    """Symmetric matrices with a zero diagonal, from contiguous condensed ones."""
    square = np.empty((*condensed.shape[:-1], n, n), condensed.dtype)
    _by_bands(squaring_kernel(machine, integers(8 * square.itemsize)), condensed, square, threads)
    return square


def condensed_if_symmetric(machine: Machine, square: Host, threads: int) -> Host | None:
    """The entries above the diagonals of contiguous matrices, or None if those below have other bits."""
    condensed = np.empty((*square.shape[:-2], math.comb(square.shape[-1], 2)), square.dtype)
    differs = _by_bands(condensing_kernel(machine, integers(8 * square.itemsize)), condensed, square, threads)
    return None if differs else condensed
