"""Float64 distances to judge results by, from other code than xpdist's wherever there is some."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import xpdist as xd

SCIPY_NAMES = {"manhattan": "cityblock"} | {
    name: name for name in ("euclidean", "sqeuclidean", "chebyshev", "minkowski", "cosine")
}
BLOCK_ROWS = 4096


def distances(x: Any, y: Any, metric: Any, params: dict[str, Any]) -> np.ndarray:
    """Of a few rows `x` to many rows `y`. A measure that learns from data must be fitted already."""
    if isinstance(y, xd.Bits) and metric == "tanimoto":
        block = _tanimoto
    elif isinstance(y, np.ndarray) and metric == "dot":
        block = _negated_dot
    elif isinstance(y, np.ndarray) and isinstance(metric, str) and metric in SCIPY_NAMES:
        from scipy.spatial.distance import cdist

        def block(few: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return cdist(rows.astype(float), few.astype(float), SCIPY_NAMES[metric], **params).T
    else:
        return xd.cdist(x, y, metric, dtype="float64", engine="portable", **params)
    with ThreadPoolExecutor() as pool:
        starts = range(0, len(y), BLOCK_ROWS)
        return np.hstack(list(pool.map(lambda start: block(x, y[start : start + BLOCK_ROWS]), starts)))


def _negated_dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return -(x.astype(float) @ y.astype(float).T)


def _tanimoto(x: xd.Bits, y: xd.Bits) -> np.ndarray:
    few, rows = (bits.packed.view(np.uint64) if bits.n_bits % 64 == 0 else bits.packed for bits in (x, y))
    both = np.array([np.bitwise_count(rows & row).sum(axis=1) for row in few])
    either = np.bitwise_count(few).sum(axis=1)[:, None] + np.bitwise_count(rows).sum(axis=1) - both
    return np.divide(either - both, either, out=np.ones(both.shape), where=either > 0)
