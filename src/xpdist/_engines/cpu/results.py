"""Making results, and handing kernels the addresses of the caller's arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, from_host, is_contiguous, to_numpy
from xpdist._engines.base import Repeated
from xpdist._engines.cpu.workload import Host
from xpdist._engines.job import Job
from xpdist._llvm.native import address

HUGE_PAGE = 2**21

Sizes = tuple[int, ...]
Fill = Callable[[int, int, int], int]
"""Computes, given the addresses of x, y and the result, and returns what its kernels do."""
Prepare = Callable[[Job, Host, Any, bool], tuple[Fill, Sizes]]
"""From x, and y or None, how to compute on operands laid out like them, and the shape of the result.

The last argument tells whether that is to be done only once.
"""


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


def filled(job: Job, prepare: Prepare, x: Array, y: Array | None, out: Array | None = None) -> Array:
    x, y = to_numpy(x), None if y is None else to_numpy(y)
    fill, shape = prepare(job, x, y, True)
    target = _allocator(job, shape)() if out is None else to_numpy(out)
    fill(address(x), address(x if y is None else y), address(target))
    return from_host(target, job.xp) if out is None else out


def handling(job: Job) -> tuple[Callable[[Array], int], Callable[[Host], Array] | None]:
    """The quickest way to an operand's address, and what makes a result the caller's unless it is already."""
    if job.xp is np:
        return address, None
    torch = sys.modules["torch"]
    return torch.Tensor.data_ptr, torch.from_numpy


def repeated(job: Job, prepare: Prepare, same: bool = False) -> Repeated:
    """`filled`, for operands with the shapes and dtypes of the first, and contiguous if those are."""
    place, wrap = handling(job)
    prepared: dict[Hashable, tuple[Fill, Callable[[], Host]]] = {}
    begun: list[bool] = []

    def run(x: Array, y: Array) -> Array:
        y = None if same else y
        if (found := prepared.get(None)) is None:
            # Most shapes that come once never come again.
            if not begun:
                begun.append(True)
                return filled(job, prepare, x, y)
            contiguous = is_contiguous(x) and (y is None or is_contiguous(y))
            x, y = to_numpy(x), None if y is None else to_numpy(y)
            key = None if contiguous and not prepared else (x.strides, y is None or y.strides)
            if (found := prepared.get(key)) is None:
                fill, shape = prepare(job, x, y, False)
                prepared.clear()
                prepared[key] = found = fill, _allocator(job, shape)
            first, second = address(x), address(x if y is None else y)
        else:
            first, second = place(x), place(x if y is None else y)
        out = found[1]()
        found[0](first, second, address(out))
        return out if wrap is None else wrap(out)

    return run
