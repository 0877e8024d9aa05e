"""Making results, and handing kernels the addresses of the caller's arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from xpdist._arrays import Array, from_host, to_numpy
from xpdist._engines.base import Repeated
from xpdist._engines.cpu.jit.native import address
from xpdist._engines.cpu.workload import Host
from xpdist._engines.job import Job

HUGE_PAGE = 2**21

Sizes = tuple[int, ...]
Fill = Callable[[int, int, int], object]
"""Computes, given the addresses of x, y and the result."""


def _allocator(job: Job, shape: Sizes) -> Callable[[], Host]:
    """A large result lies wholly on huge pages, or its ends would take hundreds of page faults."""
    count, spare, dtype = math.prod(shape), HUGE_PAGE // job.item_bytes, np.dtype(job.dtype)
    if count < 8 * spare or job.max_memory < 64 * HUGE_PAGE:
        return partial(np.empty, shape, dtype)

    def aligned() -> Host:
        memory = np.empty(count + 2 * spare, dtype)
        first = -address(memory) % HUGE_PAGE // job.item_bytes
        return memory[first : first + count].reshape(shape)

    return aligned


def filled(job: Job, fill: Fill, shape: Sizes, x: Array, y: Array | None, out: Array | None = None) -> Array:
    x = to_numpy(x)
    y, target = x if y is None else to_numpy(y), _allocator(job, shape)() if out is None else to_numpy(out)
    fill(address(x), address(y), address(target))
    return from_host(target, job.xp) if out is None else out


def repeated(job: Job, prepare: Callable[[Array, Array], tuple[Fill, Sizes]], same: bool = False) -> Repeated:
    """`filled`, for operands that always have the shapes of the first, from which `prepare` works."""
    prepared: list[tuple[Fill, Callable[[], Host]]] = []
    torch = None if job.xp is np else sys.modules["torch"]
    place, wrap = (address, None) if torch is None else (torch.Tensor.data_ptr, torch.from_numpy)

    def run(x: Array, y: Array) -> Array:
        if not prepared:
            fill, shape = prepare(x, y)
            prepared.append((fill, _allocator(job, shape)))
        (fill, allocate), first = prepared[0], place(x)
        out = allocate()
        fill(first, first if same or y is None else place(y), address(out))
        return out if wrap is None else wrap(out)

    return run
