"""Packing rows into bits, and unpacking them."""

from __future__ import annotations

import numpy as np

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.copying import sharing
from xpdist._engines.cpu.workload import Host
from xpdist._inputs.packing_kernels import packing_kernel, unpacking_kernel
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, address
from xpdist._llvm.parallel import parallel_map
from xpdist._llvm.values import kind_of


def _by_rows(kernel: Kernel, values: Host, bits: Host, threads: int) -> None:
    d = values.shape[-1]
    count, ends = values.size // d, (address(values), address(bits))
    step, threads = sharing(count, values.nbytes, threads, 1)

    def run(start: int) -> None:
        places = ends[0] + start * d * values.itemsize, ends[1] + start * bits.shape[-1]
        kernel.run(*places, d, min(step, count - start))

    parallel_map(run, range(0, count, step), threads)


def packed_bits(machine: Machine, values: Host, big: bool, threads: int) -> Host:
    """From contiguous booleans, integers or floats of the kernels' own types."""
    bits = np.empty((*values.shape[:-1], ceil_div(values.shape[-1], 8)), np.uint8)
    _by_rows(packing_kernel(machine, kind_of(values.dtype), big), values, bits, threads)
    return bits


def unpacked_bits(machine: Machine, bits: Host, n_bits: int, big: bool, threads: int) -> Host:
    values = np.empty((*bits.shape[:-1], n_bits), bool)
    _by_rows(unpacking_kernel(machine, big), values, bits, threads)
    return values
