"""The variances and covariances of features, gathered in float64 from a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Array,
    anywhere,
    detached,
    device_of,
    dtype_name,
    is_cheap_to_read,
    namespace,
    to_numpy,
)
from xpdist._inputs.labels import HostArray
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._inputs.windows import window_rows, windows

CACHED_BYTES = 2**19

# The relative error of a stored value. In the dtypes that arithmetic is done in, it allows for a few steps.
_ROUNDING = {"float64": 2.0**-51, "float32": 2.0**-22, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def flat_table(rows: Rows) -> Array:
    """The rows of every batch as one float64 table, with no gradient."""
    values = detached(rows.numbers("float64"))
    return values if values.ndim == 2 else rows.xp.reshape(values, (math.prod(rows.shape[:-1]), rows.width))


def cached_windows(rows: Rows) -> Iterator[Rows]:
    """Windows that stay in the cache, unless they would be too short for an efficient matrix product."""
    return windows(rows, CACHED_BYTES, max(64, rows.width // 4))


class Moments(NamedTuple):
    """The moments of each feature's finite values or, for a covariance, of the wholly finite rows."""

    size: HostArray
    mean: HostArray
    correction: HostArray
    """The digits of the mean that a float has no room for."""
    squares: HostArray
    """The summed squares, or products, of the differences from the mean."""
    rounding: Array
    """The relative error of the values as they were given, which is 0 for integers."""

    def variance(self) -> HostArray:
        """The sample variances or covariances. Callers refuse features with fewer than two values."""
        return self.squares / np.maximum(self.size - 1, 1)


def merged(a: Moments, b: Moments) -> Moments:
    """The moments of the rows of both, by the update of Chan, Golub and LeVeque."""
    with np.errstate(all="ignore"):
        # Taking the two parts of the means separately keeps their digits, and gives 0 for equal ones.
        step = np.where(a.size * b.size > 0, (b.mean - a.mean) + (b.correction - a.correction), 0.0)
        shift = step * b.size / np.maximum(a.size + b.size, 1)
        between = (np.outer if a.squares.ndim == 2 else np.multiply)(step * a.size, shift)
        mean, correction = np.where(a.size > 0, (a.mean, a.correction + shift), (b.mean, b.correction))
        squares = a.squares + b.squares + between
    return Moments(a.size + b.size, mean, correction, squares, np.maximum(a.rounding, b.rounding))


def moments(operands: Sequence[Rows], *, covariance: bool) -> Moments:
    rounding = np.max([_rounding(rows) for rows in operands], axis=0) if covariance else 0.0
    blocks: Iterable[Array] = (flat_table(part) for rows in operands for part in cached_windows(rows))
    if all(rows.count <= window_rows(rows, CACHED_BYTES) for rows in operands):
        blocks = [operands[0].xp.concat(list(map(flat_table, operands)))]
    with np.errstate(all="ignore"):
        return reduce(merged, (_of_block(block, covariance, rounding) for block in blocks))


def _rounding(rows: Rows) -> Array:
    if isinstance(rows, Table):
        return np.array([_ROUNDING.get(column.pool.dtype.name, 0.0) for column in rows.columns()])
    return np.full(rows.width, _ROUNDING.get(dtype_name(rows.storage.dtype), 0.0))


def _of_block(values: Array, covariance: bool, rounding: Array) -> Moments:
    xp = namespace(values)
    kept = xp.isfinite(values)
    complete = is_cheap_to_read(values) and not anywhere(~kept)
    if covariance and not complete:
        kept = xp.broadcast_to(xp.all(kept, axis=1, keepdims=True), kept.shape)
    # A product with these is quicker than NumPy's own sum, which takes short rows one at a time.
    ones = xp.ones((values.shape[0],), dtype=xp.float64, device=device_of(values))

    def masked(terms: Array) -> Array:
        return terms if complete else xp.where(kept, terms, 0.0)

    size = ones @ xp.astype(kept, xp.float64)
    mean = ones @ masked(values) / size
    # A second pass corrects the mean, after which a constant feature has no variance at all.
    correction = ones @ (centred := masked(values - mean)) / size
    centred = masked(centred - correction)
    squares = centred.mT @ centred if covariance else ones @ (centred * centred)
    return Moments(to_numpy(size), to_numpy(mean), to_numpy(correction), to_numpy(squares), rounding)
