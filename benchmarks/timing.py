"""Timing calls so that none disturbs another."""

from __future__ import annotations

import time
from typing import Any

from benchmarks.bench import Bench
from benchmarks.case import Contender

ROUNDS = 2
SECONDS_A_ROUND = 0.2
# A peer that takes longer is run once.
SLOW_SECONDS = 2.0
# A peer that takes this many times as long as the fastest correct one gets no further round.
FAR_BEHIND = 3
# Shorter calls are timed in batches, as the clock itself takes a while to read.
BATCH_SECONDS = 2e-4


def settle(bench: Bench) -> None:
    """Waits until no thread is busy: OpenMP and BLAS workers spin for up to 200 ms after a call."""
    deadline = time.perf_counter() + bench.scale
    while time.perf_counter() < deadline and not bench.on_gpu:
        before = time.process_time()
        time.sleep(0.012)
        if time.process_time() - before < 0.002:
            return


def timed(contender: Contender, bench: Bench, calls: int = 1) -> tuple[float, Any]:
    """Seconds a call, and the result."""
    call = contender.call
    if contender.times_itself:
        return call()
    bench.synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    bench.synchronise()
    return (time.perf_counter() - start) / calls, result


def best_of_round(contender: Contender, bench: Bench) -> float:
    settle(bench)
    deadline = time.perf_counter() + SECONDS_A_ROUND * min(bench.scale, 1)
    best = timed(contender, bench)[0]
    while time.perf_counter() < deadline:
        calls = 1 if bench.on_gpu else max(int(BATCH_SECONDS / best), 1)
        best = min(best, timed(contender, bench, calls)[0])
    return best
