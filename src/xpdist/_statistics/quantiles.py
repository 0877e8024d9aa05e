"""Statistics of sorted columns: quantiles, trimmed means, and distinct values with their counts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Array,
    device_of,
    dtype_name,
    is_host,
    namespace,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._inputs.labels import HostArray
from xpdist._statistics.moments import means


def sort_columns(x: Array) -> Array:
    """An array of shape (columns, rows) in which each column ascends, with NaN last."""
    xp, device = namespace(x), device_of(x)
    # On CUDA, torch cannot sort unsigned integers of more than a byte.
    is_unsigned = dtype_name(x.dtype) in ("uint16", "uint32", "uint64")
    if not (is_host(xp, device) or is_unsigned) or tracks_gradient(x):
        if xp.isdtype(x.dtype, "real floating"):
            # On CUDA, torch sorts by bit pattern, which puts first the NaN with a sign that 0 / 0 gives.
            x = xp.where(xp.isnan(x), xp.nan, x)
        return xp.sort(x.mT, axis=1, stable=False)
    rows = to_numpy(x)
    columns = np.empty(rows.shape[::-1], dtype=rows.dtype)
    # Transposing a piece at a time keeps what is read in the cache.
    column_major = rows.shape[1] == 1 or abs(rows.strides[0]) < abs(rows.strides[1])
    step = max(len(rows) if column_major else 2**15 // max(len(columns), 1), 256)
    for start in range(0, len(rows), step):
        columns[:, start : start + step] = rows[start : start + step].T
    # Bytes have no vectorised sort, but their stable one is a quick radix sort.
    columns.sort(axis=1, kind="stable" if columns.itemsize == 1 else None)
    return to_library(columns, xp, device)


class Runs(NamedTuple):
    """A run-length encoding of sorted columns. Those of column i are at ``offsets[i]:offsets[i + 1]``."""

    values: HostArray
    lengths: HostArray
    offsets: HostArray


def runs_of(ordered: HostArray) -> Runs:
    """The runs of equal values in a result of `sort_columns`, leaving out NaN."""
    is_first = np.ones(ordered.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_first[:, 1:])
    starts = np.flatnonzero(is_first)
    values, lengths = ordered.take(starts), np.diff(starts, append=ordered.size)
    if not (kept := values == values).all():
        values, lengths, starts = values[kept], lengths[kept], starts[kept]
    return Runs(values, lengths, np.searchsorted(starts, np.arange(len(ordered) + 1) * ordered.shape[1]))


def split(values: Array, offsets: HostArray) -> list[Array]:
    """The parts of `values` between neighbouring `offsets`, several times as fast as `np.split`."""
    return [values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]


class SortedColumns:
    """The floats of each column in ascending order. Results are float64."""

    def __init__(self, x: Array) -> None:
        self.xp = xp = namespace(x)
        self.device = device_of(x)
        if not x.shape[0]:
            x = xp.full((1, x.shape[1]), xp.nan, dtype=x.dtype, device=self.device)
        self.values = sort_columns(x)
        self.complete = not xp.any(xp.isnan(self.values[:, -1]))

    @cached_property
    def counts(self) -> Array:
        xp, (width, length) = self.xp, self.values.shape
        if self.complete:
            return xp.full((width,), float(length), dtype=xp.float64, device=self.device)
        return xp.astype(xp.count_nonzero(self.values == self.values, axis=1), xp.float64)

    def _around(self, shares: Sequence[float], out_of: int) -> tuple[Array, Array, Array]:
        """For each share and column, the two nearest values, and how far from the first the quantile lies."""
        xp = self.xp
        if self.complete and xp is np:
            # All columns have the same positions, which are so few that Python finds them sooner.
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
        """An array of shape (shares, columns), interpolated linearly between the two nearest values.

        Whole `shares` that are `out_of` a whole number land exactly on a value where their ratio does.
        """
        xp, (low, high, part) = self.xp, self._around(shares, out_of)
        difference, nearer = high - low, part < 0.5
        between = xp.where(nearer, low, high) + difference * xp.where(nearer, part, part - 1)
        if not xp.any(useless := ~xp.isfinite(difference)):
            return between
        # The difference is of no use next to an infinity, or if it overflows.
        return xp.where(useless, xp.where(low == high, low, low * (1 - part) + high * part), between)

    def trimmed_means(self, share: float) -> Array:
        xp, length = self.xp, self.values.shape[1]
        if self.complete:
            return means(self.values[:, int(share * length) : length - int(share * length)].mT)
        cuts = xp.floor(share * self.counts)[:, None]
        places = xp.arange(length, dtype=xp.float64, device=self.device)
        kept = (places >= cuts) & (places < self.counts[:, None] - cuts)
        return means(xp.where(kept, self.values, xp.nan).mT)
