"""Principal component analysis."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, anywhere, detached, namespace, to_numpy
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._base.spans import concatenated
from xpdist._inputs.labels import HostArray
from xpdist._inputs.rows import ArrayRows
from xpdist._inputs.windows import window_spans
from xpdist._statistics.data import Data
from xpdist._statistics.moments import CACHED_BYTES, spreads
from xpdist.prepare._transform import Fitted, broadcast_rows, column_transform, finite_bounds

# Below this share of the largest variance, a component has lost too many digits in a Gram matrix.
_SMALL_VARIANCE = 1e-4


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

    def _names(self, given: list[Hashable]) -> list[list[Hashable]]:
        return [[f"pc{place + 1}" for place in range(len(self.components))], *([] for _ in given[1:])]

    def _apply(self, data: Data) -> Array:
        xp, mean, axes = data.xp, data.here(self.mean), data.here(self.components.T)
        # float64 keeps the digits that an offset, or TF32, would take from a float32 product.
        if data.floats.dtype == xp.float32:
            parts = (block @ axes - mean @ axes for block in _centred_blocks(data.floats, None))
        else:
            parts = (block @ axes for block in _centred_blocks(data.floats, mean))
        return concatenated(xp, [xp.astype(part, data.dtype, copy=False) for part in parts])


def _centred_blocks(x: Array, centre: Array, at_least: int = 1) -> Iterator[Array]:
    """The rows in float64, less any `centre`, as many at a time as stay in the cache."""
    for span in window_spans(ArrayRows(x, "x"), CACHED_BYTES, at_least):
        block = namespace(x).astype(x[span, :], namespace(x).float64, copy=False)
        is_copy = x.dtype != block.dtype
        yield block if centre is None else broadcast_rows(block, "sub", centre, in_place=is_copy)


@column_transform
def pca(x: Data, k: float | None = None) -> Components:
    """The rows' coordinates along their `k` principal components, with scikit-learn's signs.

    The columns are centred but not scaled. A row with a missing value is not learnt from, and gives NaN.
    ``pca.fit`` has `mean`, `components`, `variance` and `share`. In a frame the columns are `pc1`, `pc2`, ...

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
        found = spreads(values)
        if anywhere((found.size < x.count) | ~xp.isfinite(found.centre)):
            finite_bounds(x)
            values = xp.take(values, xp.nonzero(~xp.any(xp.isnan(values), axis=1))[0], axis=0)
            found = spreads(values)
        count, most = values.shape[0], min(values.shape)
        if count < 2 or not most:
            raise ValueError(
                f"pca needs a column and two rows with no missing value, but x has shape {x.rows.shape} and "
                f"{count} such rows; xd.impute fills missing values"
            )
        if k is not None and k > most:
            raise ValueError(f"k={k} is more than the {most} components of {count} rows of {x.width} columns")
        size = float(xp.max(xp.maximum(xp.abs(found.centre), found.deviation())))
        unit = 1.0 if not size or 1e-100 < size < 1e100 else 2.0 ** math.floor(math.log2(size))
        scaled = values if unit == 1 else values / unit
        centre, correction = found.centre / unit, found.correction / unit
        # Products of float32 values have digits to spare for an offset, unless it dwarfs their spread.
        if values.dtype == xp.float32 and not anywhere(xp.abs(found.centre) > 100 * found.deviation()):
            centre, correction = None, centre + correction
        squares, axes = _decomposed(scaled, centre, correction, k, by_share)
        mean, kept = to_numpy(found.mean()), len(axes)
    signs = np.sign(axes[np.arange(kept), abs(axes).argmax(axis=1)])
    with np.errstate(over="ignore"):
        variance = squares[:kept] / (count - 1) * unit * unit
    shares = squares[:kept] / (squares.sum() or 1)
    return Components(x.layout, mean, axes * signs[:, None], variance, shares).moved(x.origin)


def _decomposed(x: Array, centre: Array, correction: Array, k: Any, by_share: bool) -> tuple[Array, Array]:
    """The sum of squares along each principal axis, greatest first, and as rows the axes that are kept."""
    xp, (count, width) = namespace(x), x.shape

    def how_many(squares: HostArray) -> int:
        shares = np.cumsum(squares / (squares.sum() or 1))
        return int(shares[:-1].searchsorted(k, side="right") + 1 if by_share else k or len(squares))

    def centred() -> Array:
        return broadcast_rows(next(_centred_blocks(x, centre, count)), "sub", correction, in_place=True)

    # The Gram matrix of the shorter side is far quicker to decompose than the rows themselves.
    if (tall := count >= 10 * width) or k:
        if count >= width:
            gram = sum(block.mT @ block for block in _centred_blocks(x, centre, at_least=4 * width + 64))
            gram = gram - count * correction[:, None] * correction
        else:
            gram = (rows := centred()) @ rows.mT
        sizes, vectors = xp.linalg.eigh(gram)
        kept = how_many(squares := np.maximum(to_numpy(sizes)[::-1], 0))
        if tall or squares[kept - 1] > _SMALL_VARIANCE * squares[0]:
            axes = to_numpy(vectors[:, -kept:].mT if count >= width else vectors[:, -kept:].mT @ rows)[::-1]
            return squares, axes / np.linalg.norm(axes, axis=1, keepdims=True)
    _, singular, axes = map(to_numpy, xp.linalg.svd(centred(), full_matrices=False))
    return singular**2, axes[: how_many(singular**2)]
