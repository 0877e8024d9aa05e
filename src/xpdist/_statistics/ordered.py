"""Statistics of sorted columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from xpdist._base.arrays import Array, anywhere, device_of, namespace
from xpdist._statistics.averages import means
from xpdist._statistics.shortcuts import sorted_columns, sums


class Ordered:
    """The floats of each column in ascending order. Results are float64."""

    def __init__(self, x: Array) -> None:
        self.xp = xp = namespace(x)
        self.device = device_of(x)
        if not x.shape[0]:
            x = xp.full((1, x.shape[1]), xp.nan, dtype=x.dtype, device=self.device)
        self.values = sorted_columns(x)
        self.complete = not anywhere(xp.isnan(self.values[:, -1]))

    @cached_property
    def counts(self) -> Array:
        xp, (width, length) = self.xp, self.values.shape
        if self.complete:
            return xp.full((width,), float(length), dtype=xp.float64, device=self.device)
        return xp.astype(xp.count_nonzero(self.values == self.values, axis=1), xp.float64)

    def _around(self, shares: Sequence[float], out_of: int) -> tuple[Array, Array, Array]:
        """For each share and column, the two nearest values, and how far from the first it lies."""
        xp = self.xp
        if self.complete and xp is np:
            # The places are those of every column, and so few that Python finds them sooner.
            exact = [share * (self.values.shape[1] - 1) / out_of for share in shares]
            both = self.values.T[[*map(math.floor, exact), *map(math.ceil, exact)]].astype(np.float64)
            return both[: len(exact)], both[len(exact) :], np.array([place % 1 for place in exact])[:, None]
        last = xp.where(self.counts > 0, self.counts - 1, 0.0)
        places = last[:, None] * xp.asarray(list(shares), dtype=xp.float64, device=self.device)
        # On a GPU, torch would multiply by the reciprocal of a plain number.
        places = places / xp.full_like(places, out_of)
        low, high = (
            xp.astype(xp.take_along_axis(self.values, xp.astype(whole, xp.int64), axis=1), xp.float64).mT
            for whole in (xp.floor(places), xp.ceil(places))
        )
        return low, high, (places - xp.floor(places)).mT

    def quantiles(self, shares: Sequence[float], out_of: int = 1) -> Array:
        """Shape (shares, columns), interpolated linearly between the two nearest values.

        Whole `shares` that are `out_of` a whole number land exactly on a value where their ratio does.
        """
        xp, (low, high, part) = self.xp, self._around(shares, out_of)
        gap, nearer = high - low, part < 0.5
        between = xp.where(nearer, low, high) + gap * xp.where(nearer, part, part - 1)
        if not anywhere(useless := ~xp.isfinite(gap)):
            return between
        # The gap is of no use next to an infinity, or if it overflows.
        return xp.where(useless, xp.where(low == high, low, low * (1 - part) + high * part), between)

    def trimmed_means(self, share: float) -> Array:
        xp, length = self.xp, self.values.shape[1]
        if self.complete:
            cut = int(share * length)
            return means(self.values[:, cut : length - cut].mT)
        cuts = xp.floor(share * self.counts)
        places = xp.arange(length, dtype=xp.float64, device=self.device)
        kept = (places >= cuts[:, None]) & (places < (self.counts - cuts)[:, None])
        return sums(xp.where(kept, self.values, 0.0).mT) / (self.counts - 2 * cuts)

    def fences(self, whisker: float) -> tuple[Array, Array]:
        """The bounds beyond which a value is an outlier."""
        quartiles = self.quantiles([0.25, 0.75])
        first, third = quartiles[0, :], quartiles[1, :]
        reach = self.xp.where(first == third, 0.0, whisker * (third - first)) if whisker else 0.0
        return first - reach, third + reach
