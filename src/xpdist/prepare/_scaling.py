"""Shifting and scaling each column."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from xpdist._base.arrays import Array, anywhere, detached, to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import Data, one_of
from xpdist._statistics.moments import extremes, spreads
from xpdist.prepare._transform import Fitted, broadcast_rows, column_transform, finite_bounds

_ROUNDING = {"float32": 2.0**-23, "float64": 2.0**-52}


@picklable("prepare.scaling")
@dataclass(frozen=True, eq=False)
class Scaling(Fitted):
    """Gives ``(x - origin) / scale``. A constant column has a scale of 1, which keeps later differences."""

    located = "origin"

    origin: HostArray
    scale: HostArray
    remainder: HostArray | None = field(default=None, repr=False)
    """The digits of the origin that a float has no room for."""

    def _apply(self, data: Data) -> Array:
        precision, size = data.precision, np.fmax(abs(self.origin), self.scale)
        if precision == "float32" and anywhere((size > 1e30) | (self.scale < 1e-30)):
            precision = "float64"
        nearest, scale = (np.asarray(part, dtype=precision) for part in (self.origin, self.scale))
        rest = self.origin - nearest + (0.0 if self.remainder is None else self.remainder)
        values = data.xp.astype(data.floats, getattr(data.xp, precision), copy=False)
        result = broadcast_rows(values, "sub", data.here(nearest), in_place=False)
        # Subtracting the rest costs a pass over the rows, and shows only in columns that are far from 0.
        if anywhere(abs(rest) > _ROUNDING[precision] * scale):
            result = broadcast_rows(result, "sub", data.here(rest.astype(precision)), in_place=True)
        return data.result(broadcast_rows(result, "truediv", data.here(scale), in_place=True))


@column_transform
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
        centre, correction, deviation = map(to_numpy, (found.centre, found.correction, found.deviation()))
        if anywhere(np.isinf(centre) | np.isnan(deviation)):
            finite_bounds(x)
    origin, scale = centre + correction, np.where(deviation == 0, 1.0, deviation)
    return Scaling(x.layout, origin, scale, centre - origin + correction).moved(x.origin)


@column_transform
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
    return Scaling(x.layout, low, np.where(span == 0, 1.0, span)).moved(x.origin)
