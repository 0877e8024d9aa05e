"""Generated rows. Each function gives (queries, corpus), the same on every run."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import xpdist as xd
from benchmarks.bench import Bench

Pair = tuple[np.ndarray, np.ndarray]
BLOCK_ROWS = 2**14


@functools.lru_cache(maxsize=2)
def normal(count: int, width: int, dtype: str, seed: int) -> np.ndarray:
    rows = np.empty((count, width), dtype)

    def fill(start: int) -> None:
        np.random.default_rng([seed, start]).standard_normal(
            dtype=dtype, out=rows[start : start + BLOCK_ROWS]
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, count, BLOCK_ROWS)))
    return rows


def gaussian(bench: Bench, n: int, m: int, width: int, dtype: str = "float32") -> Pair:
    """The next case may be given the same arrays, so they must not be changed."""
    return normal(bench.rows(n), width, dtype, 0), normal(bench.rows(m), width, dtype, 1)


def clusters(
    bench: Bench, n: int, m: int, width: int, count: int, spread: float, ordered: bool = False
) -> Pair:
    """Around `count` Gaussian centres. If `ordered`, each cluster's rows are consecutive."""
    rng = np.random.default_rng(2)
    centres = rng.standard_normal((count, width), np.float32)

    def around(noise: np.ndarray) -> np.ndarray:
        labels = rng.integers(count, size=len(noise))
        return centres[np.sort(labels) if ordered else labels] + spread * noise

    x, y = gaussian(bench, n, m, width)
    return around(x), around(y)


def bits(bench: Bench, n: int, m: int, n_bits: int = 2048) -> tuple[xd.Bits, xd.Bits]:
    """Every bit is set with even odds, which leaves nothing to prune by bit counts."""
    rng = np.random.default_rng(3)
    x, y = (rng.integers(256, size=(bench.rows(count), n_bits // 8), dtype=np.uint8) for count in (n, m))
    return xd.Bits(x, n_bits, bitorder="big"), xd.Bits(y, n_bits, bitorder="big")


NOMINAL_COLUMNS = range(10, 20)


def mixed(bench: Bench, n: int, m: int, missing: float = 0) -> Pair:
    """Ten numeric columns and then ten of labels, with that share of the values NaN."""
    rng = np.random.default_rng(4)

    def table(count: int) -> np.ndarray:
        rows = np.hstack([rng.random((count, 10)), rng.integers(5, size=(count, 10))]).astype(np.float32)
        rows[rng.random(rows.shape) < missing] = np.nan
        return rows

    return table(bench.rows(n)), table(bench.rows(m))
