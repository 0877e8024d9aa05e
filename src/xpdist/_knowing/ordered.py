"""Statistics of sorted columns."""

from __future__ import annotations

from collections.abc import Sequence

from xpdist._arrays import Array, device_of, namespace
from xpdist._knowing.shortcuts import anywhere, sorted_columns, sums


class Ordered:
    """The floats of each column in ascending order. Results are float64."""

    def __init__(self, x: Array) -> None:
        self.xp = xp = namespace(x)
        self.device = device_of(x)
        if not x.shape[0]:
            x = xp.full((1, x.shape[1]), xp.nan, dtype=x.dtype, device=self.device)
        self.values = sorted_columns(x)
        self.counts = xp.full((x.shape[1],), float(x.shape[0]), dtype=xp.float64, device=self.device)
        self.complete = not anywhere(xp.isnan(self.values[:, -1]))
        if not self.complete:
            self.counts = xp.astype(xp.count_nonzero(self.values == self.values, axis=1), xp.float64)

    def _at(self, places: Array) -> Array:
        xp = self.xp
        return xp.astype(xp.take_along_axis(self.values, xp.astype(places, xp.int64), axis=1), xp.float64)

    def quantiles(self, shares: Sequence[float]) -> Array:
        """Shape (shares, columns), interpolated linearly between the two nearest values."""
        xp = self.xp
        last = xp.where(self.counts > 0, self.counts - 1, 0.0)
        places = last[:, None] * xp.asarray(shares, dtype=xp.float64, device=self.device)
        low, high, part = self._at(xp.floor(places)), self._at(xp.ceil(places)), places - xp.floor(places)
        gap = high - low
        between = xp.where(part < 0.5, low + gap * part, high - gap * (1 - part))
        # The gap is of no use next to an infinity, or if it overflows.
        far = xp.where(low == high, low, low * (1 - part) + high * part)
        return xp.where(xp.isfinite(gap), between, far).mT

    def trimmed_means(self, share: float) -> Array:
        xp, length = self.xp, self.values.shape[1]
        if self.complete:
            cut = int(share * length)
            return sums(self.values[:, cut : length - cut].mT) / (length - 2 * cut)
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
