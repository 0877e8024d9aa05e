"""Measures of association with a column of labels, each over the rows that have both values."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from xpdist._inputs.labels import HostArray
from xpdist._statistics.moments import spreads


class Labels(NamedTuple):
    """A column whose labels are numbered from 1, with 0 where one is missing."""

    codes: HostArray
    size: int
    """More than the greatest code."""


class CrossTable:
    """The cells of the contingency table of two columns that are not empty."""

    def __init__(self, first: Labels, second: Labels) -> None:
        keys = first.codes * second.size + second.codes
        if first.size * second.size <= 4 * len(keys):
            cells = np.flatnonzero(counts := np.bincount(keys))
            counts = counts[cells]
        else:
            cells, counts = np.unique(keys, return_counts=True)
        rows, columns = np.divmod(cells, second.size)
        known = np.flatnonzero(rows * columns)
        rows, columns, self.counts = rows[known], columns[known], counts[known]
        margins = [np.bincount(own, self.counts).astype(np.int64) for own in (rows, columns)]
        self.total, self.shape = int(self.counts.sum()), [np.count_nonzero(own) for own in margins]
        self.expected = margins[0][rows] * margins[1][columns]
        """The counts that independence would give, times the total, which makes them whole."""

    def _phi_squared(self) -> float:
        """Pearson's chi-squared over the total. An empty cell adds its expected share."""
        differences = (self.counts * self.total - self.expected).astype(np.float64)
        empty = self.total**2 - int(self.expected.sum())
        return (float(np.sum(differences * differences / self.expected)) + empty) / self.total**2

    def cramer(self) -> float:
        if min(self.shape) < 2:
            return math.nan
        return math.sqrt(min(self._phi_squared() / (min(self.shape) - 1), 1.0))

    def corrected_cramer(self) -> float:
        """With Bergsma's correction, which takes off what chance gives, so that ids tell nothing."""
        (rows, columns), freedom = (int(size) - 1 for size in self.shape), self.total - 1
        if min(rows, columns) < 1 or max(rows, columns) == freedom:
            return math.nan
        most = min(rows - rows**2 / freedom, columns - columns**2 / freedom)
        return _signed_root((self._phi_squared() - rows * columns / freedom) / most)

    def mutual_information(self) -> float:
        if not self.total:
            return math.nan
        return (
            max(float(np.sum(self.counts * np.log2(self.counts * self.total / self.expected))), 0)
            / self.total
        )


def correlation_ratio(values: HostArray, labels: Labels) -> float:
    """The root of the share of the variance that the labels explain, less what chance gives."""
    known = np.flatnonzero((values == values) & (labels.codes > 0))
    values, codes = values[known], labels.codes[known]
    sizes, found = np.bincount(codes), spreads(values[:, None])
    groups, deviation = np.count_nonzero(sizes), found.deviation()
    if not (1 < groups < len(values) and deviation > 0):
        return math.nan
    sums = np.bincount(codes, (values - found.centre - found.correction) / deviation)
    explained = float(np.sum(sums * sums / np.maximum(sizes, 1))) / len(values)
    return _signed_root(1 - (1 - explained) * (len(values) - 1) / (len(values) - groups))


def _signed_root(square: float) -> float:
    """An association that is weaker than chance stays negative, so that such columns can still be ranked."""
    return math.copysign(math.sqrt(min(abs(square), 1.0)), square)
