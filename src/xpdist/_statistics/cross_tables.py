"""Measures of association with a column of labels, each over the rows that have both values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from xpdist._inputs.labels import HostArray
from xpdist._statistics.correlations import Standardised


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


def correlation_ratios(x: HostArray, labels: Labels) -> HostArray:
    """The root of the share of each column's variance that the labels explain, less what chance gives.

    `x` holds floats of shape (columns, rows).
    """
    if not labels.codes.all():
        x, labels = x[:, labels.codes > 0], labels._replace(codes=labels.codes[labels.codes > 0])
    columns, (sizes, sums) = Standardised(x), np.zeros((2, len(x), labels.size))
    firsts = np.arange(len(x))[:, None] * labels.size
    for rows in columns.row_blocks(at_least=labels.size):
        values, known = columns.block(rows, columns.has_gaps)
        keys = (firsts + labels.codes[rows]).ravel()
        sums += np.bincount(keys, values.ravel(), sums.size).reshape(sums.shape)
        if columns.has_gaps:
            sizes += np.bincount(keys, known.ravel(), sums.size).reshape(sums.shape)
        else:
            sizes += np.bincount(labels.codes[rows], minlength=labels.size)
    count, groups = sizes.sum(axis=1), np.count_nonzero(sizes, axis=1)
    explained = np.sum(sums * sums / np.maximum(sizes, 1), axis=1) / count
    found = _signed_root(1 - (1 - explained) * (count - 1) / (count - groups))
    return np.where(columns.varies & (groups > 1) & (groups < count), found, np.nan)


def _signed_root(square: Any) -> Any:
    """An association that is weaker than chance stays negative, so that such columns can still be ranked."""
    return np.copysign(np.sqrt(np.minimum(abs(square), 1.0)), square)
