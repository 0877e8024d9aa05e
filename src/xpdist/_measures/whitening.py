"""Whitening: a linear map after which the Euclidean distance between rows is their Mahalanobis distance."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from xpdist._base.arrays import Array, Namespace, contiguous, detached, to_library, tracks_gradient
from xpdist._base.spans import concatenated
from xpdist._inputs.rows import Rows
from xpdist._measures.base import Setting
from xpdist._measures.moments import cached_windows, flat_table

SLICES = 3
SAMPLE_ROWS = 64


def factorised(VI: Array) -> tuple[Array, Array]:
    """Powers of two s and a matrix L of modest entries, so that g VI gᵀ is the squared length of (s g) L."""
    scales = np.ldexp(1.0, np.frexp(np.abs(np.diagonal(VI)))[1] // 2)
    balanced = VI / scales / scales[:, None]
    # Only the symmetric part of a matrix reaches its quadratic form.
    balanced = (balanced + balanced.T) / 2
    try:
        return scales, np.linalg.cholesky(balanced)
    except np.linalg.LinAlgError:
        sizes, axes = np.linalg.eigh(balanced)
    # A singular matrix that was computed in float32 is negative by about this much.
    if sizes[0] < -1e-6 * sizes[-1]:
        raise ValueError(
            "VI has a negative eigenvalue, so some squared distances would be negative; "
            "pass the inverse of a covariance matrix, or leave VI out to have it learned"
        )
    return scales, axes * np.sqrt(np.maximum(sizes, 0))


def _slices(xp: Namespace, columns: Array) -> list[Array]:
    """Parts that add up to `columns`, each with so few bits that a product of two such matrices is exact."""
    bits = (53 - columns.shape[-2].bit_length()) // 2 - 2
    shifter = xp.max(xp.abs(columns), axis=-2, keepdims=True) * 2.0 ** (53 - bits)
    parts = [(columns + shifter) - shifter]
    for _ in range(SLICES - 1):
        columns, shifter = columns - parts[-1], shifter * 2.0 ** (1 - bits)
        parts.append((columns + shifter) - shifter)
    return parts


def _offset(corpus: Rows) -> Array | float:
    """A value near the rows in each feature that lies far from 0, and 0 in the others."""
    xp, sample = corpus.xp, flat_table(corpus.window(slice(0, min(corpus.count, SAMPLE_ROWS))))
    if not sample.shape[0]:
        return 0.0
    ordered = xp.sort(sample, axis=0)
    low, middle, high = (ordered[quarter * (sample.shape[0] - 1) // 4, :] for quarter in (1, 2, 3))
    # An offset that is not needed would only make the last digit depend on the other rows of the call.
    return xp.where(xp.abs(middle) > 16 * (high - low), middle, 0.0)


def whitener(setting: Setting, scales: Array, factor: Array) -> Callable[[Rows], Array]:
    """The function that whitens rows, in float64, with the result of `factorised`."""
    xp, offset = setting.xp, _offset(setting.operands[-1])
    scales, factor = (to_library(array, xp, setting.device) for array in (scales, factor))
    right, dtype = _slices(xp, factor), setting.dtype

    def whitened(rows: Rows) -> Array:
        values = (xp.astype(rows.numbers(dtype), xp.float64, copy=False) - offset) * scales
        # A rounded product depends on a row's place in the matrix, so equal rows would differ.
        left = [part.mT for part in _slices(xp, contiguous(detached(values).mT))]
        terms = (left[i] @ right[order - i] for order in reversed(range(SLICES)) for i in range(order + 1))
        places = functools.reduce(operator.add, terms)
        return places + (values - detached(values)) @ factor if tracks_gradient(values) else places

    return lambda rows: contiguous(concatenated(xp, list(map(whitened, cached_windows(rows))), axis=-2))
