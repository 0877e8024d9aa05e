"""Search generated data with each family of measures, on a GPU if there is one, and check the results."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import xpdist as xd
from xpdist._base.arrays import Array, library, to_library, to_numpy
from xpdist._base.devices import find_gpu
from xpdist._base.options import usable_cores
from xpdist._cli.info import gpu_name

K = 10
CHECKED_QUERIES = 8
# Queries and corpus rows that take each engine a moment.
SIZES = {"gpu": (10_000, 100_000), "cpu": (1000, 50_000), "portable": (50, 10_000)}
LINE = "{:<17}{:<24}{:>12}{:>12}{:>18}  {}"


def _families(count: int) -> Iterator[tuple[str, str, Any, xd.Measure]]:
    """A name, what the rows are, the rows and the measure."""
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((count, 128), np.float32)
    yield "Minkowski, p=3", "128 floats", vectors, xd.measure("minkowski", p=3)
    yield "Cosine", "128 floats", vectors, xd.measure("cosine")
    packed = np.bitwise_and.reduce(rng.integers(256, size=(3, count, 128), dtype=np.uint8))
    yield "Tanimoto", "1,024 bits", xd.Bits(packed, 1024, bitorder="little"), xd.measure("tanimoto")
    table = np.hstack([vectors[:, :10], rng.integers(5, size=(count, 10)).astype(np.float32)])
    table[rng.random(table.shape) < 0.05] = np.nan
    yield "Gower", "10 numbers, 10 labels", table, xd.Gower(nominal=range(10, 20)).fit(table)


def _verdict(found: list[Array], queries: Any, corpus: Any, measure: xd.Measure) -> tuple[bool, float]:
    """Whether a sample of the lists is right, up to near ties, and the largest error of its values."""
    sample = np.linspace(0, len(queries) - 1, CHECKED_QUERIES).astype(int)
    values, indices = (part[sample] for part in found)
    matrix = xd.cdist(queries[sample], corpus, measure, engine="portable", dtype="float64")
    true = np.take_along_axis(matrix, indices, axis=1)
    nearest = np.allclose(true, np.sort(matrix, axis=1)[:, :K], rtol=1e-5, atol=1e-9)
    distinct = all(len(set(row)) == K for row in indices.tolist())
    error = float(np.max(np.abs(values - true) / np.maximum(true, 1)))
    return nearest and distinct and error <= 1e-5, error


def run(args: argparse.Namespace) -> int:
    gpu = find_gpu()
    xp, device = gpu or (np, "cpu")

    def placed(rows: Any) -> Any:
        return rows.like(placed(rows.packed)) if isinstance(rows, xd.Bits) else to_library(rows, xp, device)

    engine, reason, *_ = xd.explain(placed(np.ones((1, 1), np.float32)))
    n, m = SIZES[engine]
    hardware = gpu_name(xp, device) if gpu else f"{usable_cores()} CPU cores"
    print(f"The {K} nearest of {m:,} rows to each of {n:,} queries, with {library(xp)} on {hardware}.")
    if engine == "portable":
        print(f"The slower portable engine is running, as {reason}.")
    print("\n" + LINE.format("Measure", "Rows", "First call", "Next call", "Pairs a second", "Check"))
    failures = 0
    for name, described, rows, measure in _families(n + m):
        queries, corpus = rows[:n], rows[n:]
        operands, seconds = (placed(queries), placed(corpus)), []
        for _ in ("first", "next"):
            start = time.perf_counter()
            # Fetching the result waits for a GPU to finish.
            found = [to_numpy(part) for part in xd.knn(*operands, k=K, metric=measure)]
            seconds.append(time.perf_counter() - start)
        right, error = _verdict(found, queries, corpus, measure)
        failures += not right
        first, later = seconds
        times = f"{first * 1e3:,.0f} ms", f"{later * 1e3:,.1f} ms", f"{n * m / later / 1e6:,.0f} million"
        check = f"{'ok' if right else 'FAILED'}, error {error:.0e}"
        print(LINE.format(name, described, *times, check), flush=True)
    print(
        f"\nThe first call compiles the kernel. {CHECKED_QUERIES} lists of each search were checked against "
        "plain array code in float64."
    )
    return int(failures > 0)
