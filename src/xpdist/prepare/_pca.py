"""Principal component analysis."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from xpdist._base.arrays import Array, anywhere, detached, namespace, to_numpy
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._base.spans import concatenated
from xpdist._inputs.labels import HostArray
from xpdist._statistics.averages import blocks, means
from xpdist._statistics.data import Data
from xpdist._statistics.shortcuts import combined
from xpdist.prepare._transform import Fitted, finite_bounds, transform

_SLIGHT = 1e-4


@picklable("prepare.pca")
@dataclass(frozen=True, eq=False)
class Components(Fitted):
    located = "mean"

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

        def projected(block: Array) -> Array:
            # float64 keeps the digits that an offset, or TF32, would take from a float32 product.
            if block.dtype == xp.float64:
                return _centred(block, mean) @ axes
            return xp.astype(xp.astype(block, xp.float64) @ axes - mean @ axes, data.dtype)

        return concatenated(xp, [projected(x[rows, :]) for rows in blocks(x)])


def _centred(x: Array, centre: Array) -> Array:
    """In float64, with one copy of the rows."""
    gaps = namespace(x).astype(x, centre.dtype, copy=False)
    return combined(gaps, "subtract", centre, overwrite=x.dtype != centre.dtype)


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
    xp, values = x.xp, detached(x.shifted.floats)
    with x.arithmetic():
        if anywhere(xp.isnan(values)):
            finite_bounds(x)
            values = xp.take(values, xp.nonzero(~xp.any(xp.isnan(values), axis=1))[0], axis=0)
        if anywhere(~xp.isfinite(centre := means(values))):
            finite_bounds(x)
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
        values, centre = (values, centre) if unit == 1 else (values / unit, means(values / unit))
        mean, squares, axes = _decomposed(values, centre, k, by_share)
    kept = len(axes)
    signs = np.sign(axes[np.arange(kept), abs(axes).argmax(axis=1)])
    with np.errstate(over="ignore"):
        variance = squares[:kept] / (count - 1) * unit * unit
    found = Components(x.layout, mean * unit, axes * signs[:, None], variance, _shares(squares)[:kept])
    return found.moved(x.origin)


def _shares(squares: HostArray) -> HostArray:
    return squares / (squares.sum() or 1)


def _kept(squares: HostArray, k: float | None, by_share: bool) -> int:
    if by_share and k:
        return min(int(np.searchsorted(np.cumsum(_shares(squares)), k, side="right")) + 1, len(squares))
    return int(k or len(squares))


def _decomposed(
    x: Array, centre: Array, k: float | None, by_share: bool
) -> tuple[HostArray, HostArray, HostArray]:
    """The mean, the sum of squares along each axis, greatest first, and as rows the axes that are kept."""
    xp, (count, width) = namespace(x), x.shape
    tall = count >= 10 * width
    if tall or k:
        # Products of the shorter side are far quicker to decompose, but lose the digits of slight components.
        drift, held = _scatter(x, centre) if count >= width else _gaps(x, centre)
        sizes, vectors = xp.linalg.eigh(held if count >= width else held @ held.mT)
        squares = np.maximum(to_numpy(sizes)[::-1], 0)
        kept = _kept(squares, k, by_share)
        if tall or squares[kept - 1] > _SLIGHT * squares[0]:
            axes = vectors[:, -kept:].mT
            if count < width:
                axes = axes @ held
                axes = axes / xp.linalg.vector_norm(axes, axis=1, keepdims=True)
            return to_numpy(centre + drift), squares, to_numpy(axes)[::-1]
    drift, gaps = _gaps(x, centre)
    _, singular, axes = xp.linalg.svd(gaps, full_matrices=False)
    squares = to_numpy(singular) ** 2
    return to_numpy(centre + drift), squares, to_numpy(axes)[: _kept(squares, k, by_share)]


def _gaps(x: Array, centre: Array) -> tuple[Array, Array]:
    """How far the mean is from `centre`, and the rows less both."""
    gaps = _centred(x, centre)
    drift = means(gaps)
    gaps -= drift
    return drift, gaps


def _scatter(x: Array, centre: Array) -> tuple[Array, Array]:
    """How far the mean is from `centre`, and the sums of the columns' products about it."""
    xp, count = namespace(x), x.shape[0]
    drift = scatter = xp.zeros_like(centre)
    # Products of float32 values have digits to spare for an offset, unless it dwarfs their spread.
    few = x[:: count // 16 + 1, :]
    as_they_are = x.dtype == xp.float32 and not anywhere(xp.abs(centre) > 100 * means(xp.abs(few - centre)))
    for rows in blocks(x, at_least=4 * x.shape[1] + 64):
        gaps = xp.astype(x[rows, :], xp.float64) if as_they_are else _centred(x[rows, :], centre)
        drift = drift if as_they_are else drift + means(gaps) * (gaps.shape[0] / count)
        scatter = scatter + gaps.mT @ gaps
        # Freed now, its memory serves the next block.
        del gaps
    rest = centre if as_they_are else drift
    return drift, scatter - count * rest[:, None] * rest
