"""Shifting and scaling each column."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from xpdist._base.arrays import Array, anywhere, detached, to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._statistics.averages import spreads
from xpdist._statistics.data import Data, one_of
from xpdist._statistics.shortcuts import combined, extremes
from xpdist.prepare._transform import Fitted, finite_bounds, transform

_ROUNDING = {"float32": 2.0**-23, "float64": 2.0**-52}


@picklable("prepare.scaling")
@dataclass(frozen=True, eq=False)
class Scaling(Fitted):
    """Gives ``(x - origin) / scale``."""

    located = "origin"

    origin: HostArray
    scale: HostArray
    remainder: HostArray | None = field(default=None, repr=False)
    """The digits of the origin that a float has no room for."""

    def _apply(self, data: Data) -> Array:
        xp, precision = data.xp, data.precision
        if precision == "float32" and not self._suits_float32():
            precision = "float64"
        nearest, scale = (np.asarray(part, dtype=precision) for part in (self.origin, self.scale))
        rest = self.remainder
        if nearest.itemsize < self.origin.itemsize:
            rest = self.origin - nearest + (0.0 if rest is None else rest)
        result = combined(
            xp.astype(data.floats, getattr(xp, precision), copy=False), "subtract", data.here(nearest)
        )
        # It costs a pass over the rows, and shows only in columns that are far from 0.
        if rest is not None and anywhere(abs(rest) > _ROUNDING[precision] * scale):
            result = combined(result, "subtract", data.here(rest.astype(precision)), overwrite=True)
        return data.result(combined(result, "divide", data.here(scale), overwrite=True))

    def _suits_float32(self) -> bool:
        largest = max(np.fmax.reduce(part, initial=0) for part in (abs(self.origin), self.scale))
        return bool(largest < 1e30 and np.fmin.reduce(self.scale, initial=1) > 1e-30)


def _usable(scale: HostArray) -> HostArray:
    """With 1 for a constant column, which then gives zeros but keeps the differences of later rows."""
    return np.where(flat, 1.0, scale) if anywhere(flat := scale == 0) else scale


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
        found = spreads(detached(x.shifted.numbers), absolute)
        centre, drift, deviation = map(to_numpy, (found.centre, found.drift, found.deviation()))
        if anywhere(np.isinf(centre) | np.isnan(deviation)):
            finite_bounds(x)
    origin = centre + drift
    return Scaling(x.layout, origin, _usable(deviation), centre - origin + drift).moved(x.origin)


@transform()
def minmax(x: Data) -> Scaling:
    """Each column from 0 at its least value to 1 at its greatest. Later rows may fall outside.

    A constant column gives zeros, and a missing value stays NaN. ``minmax.fit`` has `origin` and `scale`.
    """
    with x.arithmetic():
        ends = extremes(detached(x.shifted.numbers))
        low, high = (to_numpy(x.xp.astype(end, x.dtype, copy=False)) for end in ends)
        with np.errstate(all="ignore"):
            span = np.subtract(high, low, dtype=np.float64)
        if anywhere(~np.isfinite(span)):
            finite_bounds(x)
            if np.isinf(span).any():
                raise ValueError("x has a column whose range is too wide for a float64; divide it by 2 first")
    return Scaling(x.layout, low, _usable(span)).moved(x.origin)
