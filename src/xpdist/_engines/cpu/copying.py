"""Copies that NumPy would make on one thread, or an entry at a time: converted rows, bits, `squareform`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import Kernel, address
from xpdist._engines.cpu.jit.values import F32, F64, integers
from xpdist._engines.cpu.kernels.bits import packing_kernel, unpacking_kernel
from xpdist._engines.cpu.kernels.reading import REALS, reading_kernel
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
    read = reading_kernel(machine, rows.dtype, REALS[out.itemsize]).run

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            read(address(rows[start:]), *rows.strides, min(step, count - start), d, address(out[start:]))

    share(work, range(0, count, step), threads)
    return out


def _by_bands(kernel: Kernel, rows: int, n: int, item_bytes: int, threads: int) -> Callable[[int, int], int]:
    """Runs the kernel on the addresses of condensed matrices and of square ones with that many rows."""
    run, size = kernel.run, rows * n * item_bytes
    if size < 2 * BYTES_A_THREAD:
        return lambda condensed, square: run(condensed, square, n, 0, rows)
    step, threads = _sharing(rows, size, threads, BAND)

    def shared(condensed: int, square: int) -> int:
        def work(starts: Iterator[int]) -> int:
            return sum(run(condensed, square, n, start, min(start + step, rows)) for start in starts)

        return sum(share(work, range(0, rows, step), threads))

    return shared


def squaring(
    machine: Machine, lead: tuple[int, ...], n: int, dtype: np.dtype[Any], threads: int
) -> Callable[[Host], Host]:
    """Makes symmetric matrices with a zero diagonal from contiguous condensed ones."""
    kernel, shape = squaring_kernel(machine, integers(8 * dtype.itemsize)), (*lead, n, n)
    run = _by_bands(kernel, math.prod(lead) * n, n, dtype.itemsize, threads)

    def squared(condensed: Host) -> Host:
        square = np.empty(shape, dtype)
        run(address(condensed), address(square))
        return square

    return squared


def condensing(
    machine: Machine, lead: tuple[int, ...], n: int, dtype: np.dtype[Any], threads: int
) -> Callable[[Host], Host | None]:
    """Takes the entries above the diagonals of contiguous matrices, or None if those below differ."""
    kernel, shape = condensing_kernel(machine, integers(8 * dtype.itemsize)), (*lead, math.comb(n, 2))
    run = _by_bands(kernel, math.prod(lead) * n, n, dtype.itemsize, threads)

    def condensed_if_symmetric(square: Host) -> Host | None:
        condensed = np.empty(shape, dtype)
        return None if run(address(condensed), address(square)) else condensed

    return condensed_if_symmetric


def _by_rows(kernel: Kernel, values: Host, bits: Host, threads: int) -> None:
    d = values.shape[-1]
    count, ends = values.size // d, (address(values), address(bits))
    step, threads = _sharing(count, values.nbytes, threads, 1)

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            places = ends[0] + start * d * values.itemsize, ends[1] + start * bits.shape[-1]
            kernel.run(*places, d, min(step, count - start))

    share(work, range(0, count, step), threads)


def packed_bits(machine: Machine, values: Host, big: bool, threads: int) -> Host:
    """From contiguous booleans, integers or floats of the kernels' own types."""
    bits = np.empty((*values.shape[:-1], ceil_div(values.shape[-1], 8)), np.uint8)
    kind = {4: F32, 8: F64}[values.itemsize] if values.dtype.kind == "f" else integers(8 * values.itemsize)
    _by_rows(packing_kernel(machine, kind, big), values, bits, threads)
    return bits


def unpacked_bits(machine: Machine, bits: Host, n_bits: int, big: bool, threads: int) -> Host:
    values = np.empty((*bits.shape[:-1], n_bits), bool)
    _by_rows(unpacking_kernel(machine, big), values, bits, threads)
    return values
