"""Times every plan of random CPU searches, and checks or fits the prices of the CPU engine's cost model.

    python -m benchmarks.tuning times.jsonl --shapes 600 --threads 1    # adds timings, and checks
    python -m benchmarks.tuning times.jsonl --fit                       # prints new prices for cpu/tuning.py

The regret of a search is the time of the plan that the model chooses over that of the quickest plan. One
thread is timed by its own CPU clock, which a busy machine disturbs less. More threads need a quiet machine.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import minimize

import xpdist as xd
from benchmarks import data
from xpdist._engines import cpu
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.engine import CpuEngine
from xpdist._engines.cpu.search import cost, planner
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem
from xpdist._engines.pairs import Corpus
from xpdist._run.search import Search

METRICS = {"euclidean": 8, "cosine": 5, "manhattan": 3, "dot": 1, "canberra": 1, "jaccard": 2}
# The grade of reuse at which a corpus has repaid whatever it keeps.
ENDLESS_REUSE = 2**60
# A plan that is this many times slower than the quickest so far is timed only once.
HOPELESS = 2
SHARPNESS, REGRET_WEIGHT = 25, 3


class Shape(NamedTuple):
    metric: str
    dtype: str
    n: int
    m: int
    d: int
    k: int
    """For a radius search, about how many hits a query has."""
    radius: bool = False
    same: bool = False
    indexed: bool = False
    threads: int = 1


class Timing(NamedTuple):
    plan: SearchPlan
    seconds: float
    prepares: bool
    """Whether this includes preparing what the corpus then keeps."""


def drawn_shapes(seed: int, threads: int) -> Iterator[Shape]:
    rng = random.Random(seed)

    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        metric = rng.choices(list(METRICS), list(METRICS.values()))[0]
        n, m, d = between(1, 1e5), between(16, 1e6), between(2, rng.choice([10, 256, 256, 4096, 4096]))
        radius, same, indexed = (rng.random() < odds for odds in (0.2, 0.15, 0.2))
        n, k = m if same else n, min(between(1, 2000 if rng.random() < 0.3 else 50), m // 2)
        if 1e4 < n * m * (d + 16) < 6e9 and (n + m) * d < 3e7 and n * k < 2e6:
            dtype, d = "float64" if rng.random() < 0.2 else "float32", d * 8 if metric == "jaccard" else d
            yield Shape(metric, dtype, n, m, d, k, radius, same, indexed and not same, threads)


def engine_call(shape: Shape) -> tuple:
    """The job, pairs and reduction that a public search of that shape gives the engine."""
    if shape.metric == "jaccard":
        rng = np.random.default_rng(0)
        x, y = (rng.integers(0, 256, (count, shape.d // 8), np.uint8) for count in (shape.n, shape.m))
        # Fingerprints differ in how many bits they set.
        for rows in (x, y):
            for every in (1, 2, 3):
                rows[::every] &= rng.integers(0, 256, rows[::every].shape, np.uint8)
        x, y = (xd.Bits(rows, shape.d, bitorder="big") for rows in (x, y))
    else:
        x, y = (
            data.normal(count, shape.d, shape.dtype, seed) for seed, count in enumerate((shape.n, shape.m))
        )
    rows, options = (y,) if shape.same else (x, y), {"metric": shape.metric, "threads": shape.threads}
    calls, run = [], CpuEngine.run
    if shape.radius:
        radius = float(np.quantile(xd.cdist(x[:64], y, shape.metric), shape.k / shape.m))
    with mock.patch.object(CpuEngine, "run", lambda self, *call: calls.append(call) or run(self, *call)):
        xd.within(*rows, radius=radius, **options) if shape.radius else xd.knn(*rows, k=shape.k, **options)
    return next(call for call in calls if call[2].name != "store")


def timings(shape: Shape) -> Iterator[Timing]:
    engine, (job, pairs, reduction) = cpu.load(), engine_call(shape)
    clock = time.thread_time if shape.threads == 1 else time.perf_counter
    quickest = math.inf

    def timed(plan: SearchPlan, corpus: Corpus | None) -> float:
        forced, given = (
            dataclasses.replace(job, forced=tuple(plan._asdict().items())),
            pairs._replace(corpus=corpus),
        )
        if corpus is not None:
            corpus.reads = tuning.MOST_REUSE
        start = clock()
        engine.run(forced, given, reduction)
        return clock() - start

    search = search_of(shape, ENDLESS_REUSE)
    plans = sorted(planner.search_estimates(search), key=lambda plan: cost.seconds(search, plan))
    for plan in plans:
        if cost.seconds(search, plan) > 3 * HOPELESS * quickest + 0.001:
            return
        corpus = Corpus(pairs.y, keep=True) if shape.indexed else None
        timed(plan, corpus)
        times = [timed(plan, corpus)]
        while sum(times) < 0.002 or (times[0] < HOPELESS * quickest and len(times) < 3):
            times.append(timed(plan, corpus))
        quickest = min(quickest, *times)
        yield Timing(plan, min(times), prepares=False)
        if plan.keeps_prepared:
            yield Timing(plan, timed(plan, Corpus(pairs.y, keep=True)), prepares=True)


@functools.cache
def search_of(shape: Shape, reuse: int) -> Search:
    """As the planner sees the shape, when it is asked for every plan."""
    problem = cpu.load().describe(*engine_call(shape._replace(n=2, m=2, k=1)))
    d, setting = problem.d, None if shape.radius else shape.k
    shapes = {"x_shape": (1, shape.n, d), "y_shape": (1, shape.m, d)}
    return SearchProblem.of(
        problem._replace(**shapes, setting=setting, reuse=reuse * shape.indexed, forced=(("", 0),))
    )


def read(path: Path) -> list[tuple[Shape, list[Timing]]]:
    records = map(json.loads, path.read_text().splitlines())
    return [
        (Shape(*shape), [Timing(SearchPlan(*plan), *rest) for plan, *rest in times])
        for shape, times in records
    ]


def fitted(measured: list[tuple[Shape, list[Timing]]]) -> tuning.SearchCosts:
    """The prices that make both the errors of the estimates and the regret small."""
    # The model is linear, so with one price of 1 and the others 0 it returns a count.
    units = [tuning.SearchCosts(*unit) for unit in np.eye(len(tuning.SEARCH_COSTS)).tolist()]
    rows = []
    for number, (shape, times) in enumerate(measured):
        quickest = min(timing.seconds for timing in times)
        for plan, seconds, prepares in times:
            search, hits = search_of(shape, 1 if prepares else ENDLESS_REUSE), shape.k * shape.radius
            serial, shared = np.transpose([cost.nanoseconds(search, plan, hits, unit) for unit in units])
            counts = serial + shared / cost.threads_of(search, plan, shared @ tuning.SEARCH_COSTS)
            competes = not prepares and planner.is_prudent(search, plan)
            rows.append((number, counts, seconds * 1e9, seconds / quickest, competes))
    numbers, counts, times, ratios, competes = map(np.array, zip(*rows, strict=True))
    # Plans count for less the further they are from winning.
    weights = np.maximum(1 / ratios, 0.2)

    def loss(log_prices: np.ndarray) -> float:
        estimates = counts @ np.exp(log_prices)
        error = np.average(np.hypot(np.log(estimates / times), 0.05), weights=weights)
        # A smooth choice gives each plan a chance that falls quickly as its estimate rises.
        odds = competes * (estimates * ratios / times) ** -SHARPNESS
        regret = np.bincount(numbers, odds * np.log(ratios)) / (np.bincount(numbers, odds) + 1e-300)
        return error + REGRET_WEIGHT * regret.mean()

    prices = np.exp(minimize(loss, np.log(tuning.SEARCH_COSTS), method="L-BFGS-B").x)
    return tuning.SearchCosts(*(float(f"{price:.3g}") for price in prices))


def regrets(
    measured: list[tuple[Shape, list[Timing]]],
) -> Iterator[tuple[float, Shape, SearchPlan, SearchPlan]]:
    """For each shape, the regret, the plan that is chosen and the plan that was quickest."""
    for shape, times in measured:
        search = search_of(shape, tuning.MOST_REUSE * shape.n)
        seconds = {plan: seconds for plan, seconds, prepares in times if not prepares}
        allowed = [plan for plan in seconds if planner.is_prudent(search, plan)]
        hits, best = shape.k * shape.radius, min(seconds, key=seconds.get)
        chosen = min(allowed, key=lambda plan: cost.seconds(search, plan, hits), default=best)
        yield seconds[chosen] / seconds[best], shape, chosen, best


def report(measured: list[tuple[Shape, list[Timing]]], worst: int = 5) -> None:
    found = sorted(regrets(measured))
    ratios = np.array([regret for regret, *_ in found])
    median, ninetieth, last = np.quantile(ratios, [0.5, 0.9, 0.99])
    print(f"Regret over {len(found)} searches: geometric mean {np.exp(np.log(ratios).mean()):.3f},", end=" ")
    print(f"median {median:.2f}, 90% below {ninetieth:.2f}, 99% below {last:.2f}. The worst:")
    for regret, shape, chosen, best in found[: -worst - 1 : -1]:
        print(f"{regret:5.2f} {tuple(shape)}\n      chosen {tuple(chosen)}, quickest {tuple(best)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("times", type=Path, help="the file of timings")
    parser.add_argument("--shapes", type=int, default=0, help="how many more searches to time")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fit", action="store_true", help="print the prices that fit best, and their regret")
    args = parser.parse_args()
    for _, shape in zip(range(args.shapes), drawn_shapes(args.seed, args.threads), strict=False):
        with args.times.open("a") as file:
            print(json.dumps([shape, list(timings(shape))]), file=file)
    measured = read(args.times)
    if args.fit:
        tuning.SEARCH_COSTS = fitted(measured)
        print(*(f"{name} = {price:g}" for name, price in tuning.SEARCH_COSTS._asdict().items()), sep="\n")
    report(measured)


if __name__ == "__main__":
    main()
