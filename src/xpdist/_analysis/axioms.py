"""Testing whether a matrix of distances is that of a metric."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpdist._api.matrices import cdist
from xpdist._base.arrays import Array, detached, device_of, namespace, plain_arithmetic, to_numpy
from xpdist._base.hosting import hosted
from xpdist._base.pickling import picklable
from xpdist._measures.base import real_parameter
from xpdist._measures.custom import custom
from xpdist._statistics.data import read_square

_LARGEST_DIFFERENCE = custom(lambda xp, a, b: xp.where(a - b > -math.inf, a - b, -math.inf), fold="max")


@picklable("check_metric")
@dataclass(frozen=True)
class MetricCheck:
    """The result of `check_metric`, which is true if all three properties hold."""

    positivity: bool
    """Whether no distance is negative, and each row is at 0 from itself."""
    symmetry: bool
    triangle: bool
    triple: tuple[int, int, int] | None
    """The (i, j, k) for which ``d[i, k]`` exceeds ``d[i, j] + d[j, k]`` by the most, if there is any."""
    violations: tuple[str, ...]
    """The worst case of each property that fails, in words."""
    missing: int
    """How many entries are NaN, and so were not tested."""

    def __bool__(self) -> bool:
        return not self.violations

    def __str__(self) -> str:
        verdict = "not a metric: " + "; ".join(self.violations) if self.violations else "a metric"
        return verdict + f" ({self.missing:,} missing entries were not tested)" * bool(self.missing)


@hosted()
def check_metric(d: Any, *, tolerance: float | None = None) -> MetricCheck:
    """Tests a square or condensed matrix for positivity, symmetry and the triangle inequality.

    Two rows may be at distance 0, as equal rows are. All n³ triples are tested.

    Parameters
    ----------
    tolerance
        The relative error of an entry that is put down to rounding. By default 1e-5 in float32 and 1e-12
        in float64. Entries may also be off by that much absolutely, or less if all are below 1.

    Examples
    --------
    >>> check = xd.check_metric(xd.pdist([[0], [1], [2]], "sqeuclidean"))
    >>> print(check)
    not a metric: d[0, 2] = 4 exceeds d[0, 1] + d[1, 2] = 1 + 1
    >>> check.triple
    (0, 1, 2)
    """
    d = detached(read_square(d))
    xp = namespace(d)
    if tolerance is None:
        tolerance = 1e-5 if d.dtype == xp.float32 else 1e-12
    if not 0 <= (share := real_parameter("tolerance", tolerance)) < 1:
        raise ValueError(f"tolerance must be a relative error from 0 to below 1, not {tolerance!r}")
    if not d.shape[0]:
        return MetricCheck(True, True, True, None, (), 0)

    def entry(i: int, j: int) -> str:
        return f"d[{i}, {j}] = {float(d[i, j]):.7g}"

    with plain_arithmetic(xp, device_of(d)):
        slack = share * min(float(xp.max(xp.where(xp.isfinite(d), xp.abs(d), 0.0))), 1)
        least, violations = d * (1 - share), []
        if negative := _worst(-d, slack):
            violations.append(f"{entry(*negative)} is negative")
        if apart := _worst(xp.linalg.diagonal(d)[None, :], slack):
            violations.append(f"{entry(apart[1], apart[1])} is not 0")
        if uneven := _worst(xp.where(d > d.mT, xp.where(d > 0, least, d) - d.mT, 0.0), slack):
            violations.append(f"{entry(*uneven)} but {entry(*uneven[::-1])}")
        triple = None
        # The greatest d[i, k] - d[j, k] over k is itself a distance between rows, which the engines compute.
        if pair := _worst(cdist(least, d, _LARGEST_DIFFERENCE, dtype=d.dtype) - d, slack):
            i, j = pair
            k = int(np.nanargmax(to_numpy(least[i, :] - d[j, :])))
            triple = i, j, k
            legs = f"{float(d[i, j]):.7g} + {float(d[j, k]):.7g}"
            violations.append(f"{entry(i, k)} exceeds d[{i}, {j}] + d[{j}, {k}] = {legs}")
        missing = int(xp.count_nonzero(xp.isnan(d)))
    return MetricCheck(not (negative or apart), not uneven, not pair, triple, tuple(violations), missing)


def _worst(excess: Array, slack: float) -> tuple[int, int] | None:
    """Where `excess` is greatest, if it is anywhere above `slack`."""
    xp = namespace(excess)
    i, j = divmod(int(xp.argmax(xp.where(excess > slack, excess, 0.0))), excess.shape[1])
    return (i, j) if excess[i, j] > slack else None
