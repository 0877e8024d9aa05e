"""The variances and covariances of features, gathered in float64 from a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xpdist._arrays import Array, detached, to_numpy
from xpdist._inputs.rows import Rows
from xpdist._inputs.windows import window_rows

CACHED_BYTES = 2**19


def block_step(rows: Rows) -> int:
    """How many rows to work on at a time, so that the arrays made of them stay small."""
    return max(window_rows(rows, CACHED_BYTES), 64)


def flat_block(rows: Rows, start: int, count: int) -> Array:
    """Some rows of every batch as one float64 table, with no gradient."""
    values = detached(rows.window(slice(start, min(start + count, rows.count))).numbers("float64"))
    return rows.xp.reshape(values, (math.prod(values.shape[:-1]), rows.width))


def _blocks(operands: Sequence[Rows], whole_rows: bool) -> Iterator[tuple[Array, Array]]:
    """Each block, and which of its values count: the finite ones, or those of wholly finite rows."""
    for rows in operands:
        xp, step = rows.xp, block_step(rows)
        for start in range(0, rows.count, step):
            values = flat_block(rows, start, step)
            finite = xp.isfinite(values)
            if whole_rows:
                finite = xp.broadcast_to(xp.all(finite, axis=1, keepdims=True), finite.shape)
            yield values, finite


class Moments(NamedTuple):
    """Of each feature, in NumPy. The mean is ``mean + correction``, and `squares` are summed about it."""

    count: Array
    mean: Array
    correction: Array
    squares: Array


def moments(operands: Sequence[Rows], *, covariance: bool) -> Moments:
    xp, width = operands[0].xp, operands[0].width
    count = total = drift = xp.zeros((width,), dtype=xp.float64, device=operands[0].device)
    squares = count[:, None] * count if covariance else count
    with np.errstate(all="ignore"):
        for values, finite in _blocks(operands, covariance):
            count = count + xp.sum(xp.astype(finite, xp.float64), axis=0)
            total = total + xp.sum(xp.where(finite, values, 0.0), axis=0)
        # A second pass corrects the mean, after which a constant feature has no variance at all.
        mean = total / count
        for values, finite in _blocks(operands, covariance):
            drift = drift + xp.sum(xp.where(finite, values - mean, 0.0), axis=0)
        for values, finite in _blocks(operands, covariance):
            gaps = xp.where(finite, (values - mean) - drift / count, 0.0)
            squares = squares + (gaps.mT @ gaps if covariance else xp.sum(gaps * gaps, axis=0))
        return Moments(*map(to_numpy, (count, mean, drift / count, squares)))


def spread(parts: Sequence[Moments]) -> tuple[Array, Array]:
    """The sample variances or covariance matrix of all `parts`, and how many values each feature has."""
    counts, means, corrections = (
        np.stack(field) for field in zip(*(part[:3] for part in parts), strict=True)
    )
    count, largest = counts.sum(axis=0), np.argmax(counts, axis=0, keepdims=True)
    with np.errstate(all="ignore"):
        # Measured from the mean of one part, the means keep their digits, and equal ones give exactly 0.
        gaps = sum(terms - np.take_along_axis(terms, largest, axis=0) for terms in (means, corrections))
        gaps = np.where(counts > 0, gaps, 0.0)
        gaps -= (counts * gaps).sum(axis=0) / count
        inside = sum(part.squares for part in parts)
        between = (counts * gaps).T @ gaps if np.ndim(inside) == 2 else (counts * gaps * gaps).sum(axis=0)
        return (inside + between) / (count - 1), count
