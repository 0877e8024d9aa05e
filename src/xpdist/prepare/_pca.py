"""Principal component analysis."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from xpdist._arrays import Array, detached, namespace, to_numpy
from xpdist._inputs.labels import HostArray
from xpdist._knowing.averages import means, windows
from xpdist._knowing.data import Data
from xpdist._knowing.shortcuts import anywhere, sums
from xpdist._options import whole_number
from xpdist.prepare._transform import Fitted, finite_bounds, transform


@dataclass(frozen=True, eq=False)
class Components(Fitted):
    mean: HostArray
    components: HostArray
    """One unit vector a row, with its largest entry positive."""
    variance: HostArray
    """The sample variance along each."""
    share: HostArray
    """Of the variance of all the columns together."""

    def _apply(self, data: Data) -> Array:
        xp, x = data.xp, data.floats
        mean, axes = data.here(self.mean), data.here(self.components.T)
        # float64 keeps the digits that an offset, or TF32, would take from a float32 product.
        blocks = (_centred(x[rows, :], mean) @ axes for rows in windows(x))
        return xp.concat([xp.astype(block, data.dtype, copy=False) for block in blocks], axis=0)


def _centred(x: Array, centre: Array) -> Array:
    """In float64, with one copy of the rows."""
    if x.dtype == centre.dtype:
        return x - centre
    gaps = namespace(x).astype(x, centre.dtype)
    gaps -= centre
    return gaps


@transform()
def pca(x: Data, k: float | None = None) -> Components:
    """The rows' coordinates along their `k` principal components, with scikit-learn's signs.

    The columns are centred but not scaled. A row with a missing value is not learnt from, and gives NaN.
    ``pca.fit`` has `mean`, `components`, `variance` and `share`.

    Parameters
    ----------
    k
        How many components to keep, by default all. A float up to 1.0 is the share of the variance to keep.

    Examples
    --------
    >>> xd.prepare.pca([[0, 0], [3, 4], [6, 8]], k=1).round(6) + 0
    array([[-5.],
           [ 0.],
           [ 5.]])
    """
    by_share = isinstance(k, float | np.floating) and 0 < k <= 1
    if k is not None and not by_share:
        k = whole_number("k", k, 1, "a share between 0 and 1, or a whole number of components")
    xp, values = x.xp, detached(x.floats)
    with x.arithmetic():
        if anywhere(~xp.isfinite(sums(values))):
            finite_bounds(x)
            values = xp.take(values, xp.nonzero(~xp.any(xp.isnan(values), axis=1))[0], axis=0)
        count, most = values.shape[0], min(values.shape)
        if count < 2 or not most:
            raise ValueError(
                f"pca needs a column and two rows with no missing value, but x has shape {x.rows.shape} and "
                f"{count} such rows; xd.impute fills missing values"
            )
        if k is not None and k > most:
            raise ValueError(f"k={k} is more than the {most} components of {count} rows of {x.width} columns")
        # A few rows tell whether squares would be out of range.
        size = float(xp.max(xp.abs(values[:: count // 16 + 1, :])))
        unit = 1.0 if not size or 1e-100 < size < 1e100 else 2.0 ** math.floor(math.log2(size))
        mean, squares, axes = _decomposed(x, values if unit == 1 else values / unit)
    share = squares / (squares.sum() or 1)
    kept = (
        min(int(np.searchsorted(np.cumsum(share), k, side="right")) + 1, most)
        if by_share and k
        else int(k or most)
    )
    axes = axes[:kept]
    signs = np.sign(axes[np.arange(kept), abs(axes).argmax(axis=1)])
    with np.errstate(over="ignore"):
        variance = squares[:kept] / (count - 1) * unit * unit
    return Components(x.layout, mean * unit, axes * signs[:, None], variance, share[:kept])


def _decomposed(data: Data, x: Array) -> tuple[HostArray, HostArray, HostArray]:
    """The mean, and the sum of squares along each axis, greatest first, with those axes as rows."""
    xp, (count, width) = data.xp, x.shape
    centre = xp.astype(means(x), xp.float64)
    if count < 10 * width:
        gaps = _centred(x, centre)
        drift = xp.mean(gaps, axis=0)
        _, singular, axes = xp.linalg.svd(gaps - drift, full_matrices=False)
        return to_numpy(centre + drift), to_numpy(singular) ** 2, to_numpy(axes)
    total, scatter = xp.zeros_like(centre), centre[:, None] * 0.0
    for rows in windows(x, at_least=4 * width + 64):
        gaps = _centred(x[rows, :], centre)
        total, scatter = total + sums(gaps), scatter + gaps.mT @ gaps
        # Freed now, its memory serves the next block.
        del gaps
    drift = total / count
    squares, axes = xp.linalg.eigh(scatter - total[:, None] * drift)
    return to_numpy(centre + drift), np.maximum(to_numpy(squares)[::-1], 0), to_numpy(axes).T[::-1]
