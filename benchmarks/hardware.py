"""The least time in which this hardware could do a case, from peak rates that are measured on it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.bench import Bench
from benchmarks.case import Demand
from benchmarks.timing import settle

LARGEST_READ = 2**29
# Enough independent chains to hide an instruction's latency, and few enough for sixteen registers.
CHAINS = 12


def least_seconds(demand: Demand, bench: Bench) -> dict[str, float]:
    """For each limit on its own."""
    settle(bench)
    if bench.on_gpu:
        bandwidth, peak = _gpu_bandwidth(bench.scale), _gpu_peak(demand.dtype, bench.scale)
    else:
        # What fits in a cache is read at that cache's speed. Rounding down errs towards the faster one.
        size = min(2 ** int(math.log2(max(demand.moved_bytes, 2**16))), LARGEST_READ)
        bandwidth, peak = _cpu_bandwidth(size, bench.threads), _cpu_peak(demand.dtype, bench.threads)
    return {"memory": demand.moved_bytes / bandwidth, "arithmetic": demand.multiply_adds / peak}


def _best_seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    # A rate that came out too low would flatter every case, so there are many tries.
    return min(once() for _ in range(25))


def _on_threads(threads: int, work: Callable[[int], object]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return _best_seconds(lambda: list(pool.map(work, range(threads))))


def _chained_kernel(dtype: str, reads: bool) -> tuple[Callable[..., int], int]:
    """A loop of nothing but multiply-adds, or additions from memory, and its numbers a step."""
    from xpdist._llvm.builder import Builder
    from xpdist._llvm.machine import host
    from xpdist._llvm.values import F32, F64, Variable

    builder, real = Builder(host(), "limit"), F32 if dtype == "float32" else F64
    numbers, (count, rounds) = builder.pointer(real), builder.integers(2)
    lanes = builder.machine.vector_bytes // real.size
    factor, totals = numbers.load(0, lanes), [Variable(numbers.load(c * lanes, lanes)) for c in range(CHAINS)]
    with builder.loop(0, rounds), builder.loop(0, count, CHAINS * lanes) as first:
        for chain, total in enumerate(totals):
            if reads:
                total.value = total.value + numbers.load(first + chain * lanes, lanes)
            else:
                total.value = (
                    factor.fma(factor, total.value) if builder.machine.has_fma else total.value * factor
                )
    for chain, total in enumerate(totals):
        numbers.store(chain * lanes, total.value)
    return builder.finish().run, CHAINS * lanes


def _zeros(count: int, dtype: str) -> np.ndarray:
    """Written, so that they have pages of their own, and starting on a cache line."""
    memory = np.full(count + 16, 0, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :]


@functools.cache
def _cpu_peak(dtype: str, threads: int) -> float:
    run, step = _chained_kernel(dtype, reads=False)
    count, parts = step * 2**22, [_zeros(step, dtype) for _ in range(threads)]
    return threads * count / _on_threads(threads, lambda part: run(parts[part].ctypes.data, count, 1))


@functools.cache
def _cpu_bandwidth(size: int, threads: int) -> float:
    run, step = _chained_kernel("float32", reads=True)
    count, rounds = max(size // 4 // threads // step, 1) * step, 2 * LARGEST_READ // size
    parts = [_zeros(count, "float32") for _ in range(threads)]
    seconds = _on_threads(threads, lambda part: run(parts[part].ctypes.data, count, rounds))
    return 4 * count * rounds * threads / seconds


@functools.cache
def _gpu_bandwidth(scale: float) -> float:
    import torch

    memory = torch.empty(math.ceil(2**30 * min(scale, 1)), device="cuda")
    return memory.nbytes / _best_seconds(lambda: (memory.zero_(), torch.cuda.synchronize()))


@functools.cache
def _gpu_peak(dtype: str, scale: float) -> float:
    """That of a large matrix product on tensor cores, in half precision unless the work is in float64."""
    import torch

    side = math.ceil(8192 * min(scale, 1))
    square = torch.randn(side, side, device="cuda", dtype=torch.float64 if dtype == "float64" else torch.half)
    return side**3 / _best_seconds(lambda: (square @ square, torch.cuda.synchronize()))
