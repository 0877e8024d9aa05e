"""Shifting and scaling each column."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from xpdist._arrays import Array, detached, to_numpy
from xpdist._inputs.labels import HostArray
from xpdist._knowing.averages import spreads
from xpdist._knowing.data import Data, one_of
from xpdist.prepare._transform import Fitted, finite_bounds, transform


@dataclass(frozen=True, eq=False)
class Scaling(Fitted):
    """Gives ``(x - origin) / scale``."""

    origin: HostArray
    scale: HostArray
    remainder: HostArray | float = field(default=0.0, repr=False)
    """The digits of the origin that a float has no room for."""

    def _apply(self, data: Data) -> Array:
        xp, precision = data.xp, data.precision
        if precision == "float32" and ((abs(self.origin) + self.scale > 1e30) | (self.scale < 1e-30)).any():
            precision = "float64"
        nearest, scale = (np.asarray(part, dtype=precision) for part in (self.origin, self.scale))
        rest = np.asarray(self.origin - nearest + self.remainder, dtype=precision)
        result = xp.astype(data.floats, getattr(xp, precision), copy=False) - data.here(nearest)
        if rest.any():
            result -= data.here(rest)
        result /= data.here(scale)
        return data.result(result)


def _usable(scale: HostArray) -> HostArray:
    """With 1 for a constant column, which then gives zeros but keeps the differences of later rows."""
    return np.where(scale == 0, 1.0, scale)


@transform()
def zscore(x: Data, spread: Literal["std", "mean_absolute"] = "std") -> Scaling:
    """Each column less its mean, over the population's standard deviation or mean absolute deviation.

    A constant column gives zeros, and a missing value stays NaN. ``zscore.fit`` has `origin` and `scale`.

    Examples
    --------
    >>> xd.prepare.zscore([[1, 7], [3, 7]])
    array([[-1.,  0.],
           [ 1.,  0.]])
    """
    absolute = one_of("spread", spread, ("std", "mean_absolute")) == "mean_absolute"
    with x.arithmetic():
        centre, drift, deviation, _ = map(to_numpy, spreads(detached(x.numbers), absolute))
        if not np.isfinite(centre).all():
            finite_bounds(x)
    origin = centre + drift
    return Scaling(x.layout, origin, _usable(deviation), centre - origin + drift)


@transform()
def minmax(x: Data) -> Scaling:
    """Each column from 0 at its least value to 1 at its greatest. Later rows may fall outside.

    A constant column gives zeros, and a missing value stays NaN. ``minmax.fit`` has `origin` and `scale`.
    """
    with x.arithmetic():
        low, high = finite_bounds(x)
        if np.isinf(high - low).any():
            raise ValueError("x has a column whose range is too wide for a float64; divide it by 2 first")
        return Scaling(x.layout, low, _usable(high - low))
