"""The variances and covariances of features, gathered in float64 from a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from xpdist._arrays import Array, detached, is_cuda, to_numpy
from xpdist._inputs.rows import Rows

CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 2**19, 2**27


def block_step(rows: Rows) -> int:
    """How many rows to work on at a time, so that the arrays made of them stay small."""
    room = GPU_BLOCK_BYTES if is_cuda(rows.xp, rows.device) else CPU_BLOCK_BYTES
    return max(room // max(rows.row_bytes, 1), 64)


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


def spread(operands: Sequence[Rows], *, covariance: bool) -> tuple[Array, Array]:
    """The sample variances or covariance matrix, and how many values each feature has, in NumPy."""
    xp, width = operands[0].xp, operands[0].width
    count = total = drift = xp.zeros((width,), dtype=xp.float64, device=operands[0].device)
    squares = count[:, None] * count if covariance else count
    with np.errstate(all="ignore"):
        for values, finite in _blocks(operands, covariance):
            count = count + xp.astype(xp.count_nonzero(finite, axis=0), xp.float64)
            total = total + xp.sum(xp.where(finite, values, 0.0), axis=0)
        # A second pass corrects the mean, after which a constant feature has no variance at all.
        mean = total / count
        for values, finite in _blocks(operands, covariance):
            drift = drift + xp.sum(xp.where(finite, values - mean, 0.0), axis=0)
        for values, finite in _blocks(operands, covariance):
            gaps = xp.where(finite, (values - mean) - drift / count, 0.0)
            squares = squares + (gaps.mT @ gaps if covariance else xp.sum(gaps * gaps, axis=0))
        return to_numpy(squares / (count - 1)), to_numpy(count)
