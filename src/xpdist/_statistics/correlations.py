"""Correlations between columns, each over the rows that have both values.

The functions take float64 arrays on the host, of shape (columns, rows), with NaN where a value is missing.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xpdist._base.spans import spans
from xpdist._inputs.labels import HostArray
from xpdist._statistics.moments import spreads

_BLOCK_VALUES, _CACHED_VALUES, _LEAST_ROWS = 2**17, 2**15, 512
# Below this share of its sum of squares, a variance has lost too many digits to the subtraction of a mean.
_CANCELLED = 1e-3


def pearson(x: HostArray, y: HostArray | None = None) -> HostArray:
    """Of each column of `x` with each of `y` or of itself. NaN if either is constant or has an infinity."""
    first = Standardised(x)
    second = first if y is None else Standardised(y)
    products = np.zeros((len(x), len(second.x)))
    has_gaps = first.has_gaps or second.has_gaps
    counts, sums, squares, other_sums, other_squares = np.zeros((5, *products.shape) if has_gaps else 5)
    for rows in first.row_blocks(at_least=_LEAST_ROWS):
        a, a_known = first.block(rows, has_gaps)
        b, b_known = (a, a_known) if y is None else second.block(rows, has_gaps)
        products += a @ b.T
        if has_gaps:
            counts += a_known @ b_known.T
            sums += a @ b_known.T
            squares += (a * a) @ b_known.T
            if y is not None:
                other_sums += a_known @ b.T
                other_squares += a_known @ (b * b).T
    if has_gaps:
        other_sums, other_squares = (sums.T, squares.T) if y is None else (other_sums, other_squares)
        spread, other = squares - sums * sums / counts, other_squares - other_sums * other_sums / counts
        found = (products - sums * other_sums / counts) / np.sqrt(spread * other)
        doubtful = ~((spread > _CANCELLED * squares) & (other > _CANCELLED * other_squares))
        doubtful |= first.is_infinite[:, None] | second.is_infinite
        found[doubtful] = np.nan
        doubtful &= (counts > 1) & ~first.is_constant[:, None] & ~second.is_constant
        for place in np.flatnonzero(doubtful.any(axis=1)):
            others = np.flatnonzero(doubtful[place])
            for some in spans(len(others), _BLOCK_VALUES // x.shape[1] + 1):
                found[place, others[some]] = _two_pass(x[place], second.x[others[some]])
    else:
        found = products / x.shape[1]
        found[~first.varies], found[:, ~second.varies] = np.nan, np.nan
    return _finished(found, symmetric=y is None)


class Standardised:
    """Columns with mean 0 and variance 1, which are made a block of rows at a time."""

    def __init__(self, x: HostArray) -> None:
        found = spreads(x.T)
        self.x, self.centre, self.correction = x, found.centre[:, None], found.correction[:, None]
        deviation = found.deviation()
        self.varies, self.is_constant = deviation > 0, deviation == 0
        self.is_infinite = np.isnan(deviation) & (found.size > 0)
        self.deviation = np.where(self.varies, deviation, 1.0)[:, None]
        self.has_gaps = bool((found.size < x.shape[1]).any() or self.is_infinite.any())

    def row_blocks(self, at_least: int) -> Iterator[slice]:
        return spans(self.x.shape[1], max(_BLOCK_VALUES // max(len(self.x), 1), at_least))

    def block(self, rows: slice, has_gaps: bool) -> tuple[HostArray, HostArray]:
        """The values with 0 in the gaps and, if there are gaps, 1 for each value that is known."""
        values = self.x[:, rows] - self.centre
        values -= self.correction
        values /= self.deviation
        if not has_gaps:
            return values, values
        known = self.x[:, rows] == self.x[:, rows]
        return np.where(known, values, 0.0), known.astype(np.float64)


def _two_pass(column: HostArray, others: HostArray) -> HostArray:
    """Of one column with some others, each pair centred on the means of the rows that it shares."""
    both = (column == column) & (others == others)
    sides = [Standardised(np.where(both, own, np.nan)) for own in (column, others)]
    a, b = (np.where(both, side.block(slice(None), False)[0], 0.0) for side in sides)
    return np.where(sides[0].varies & sides[1].varies, np.vecdot(a, b) / both.sum(axis=1), np.nan)


def _finished(found: HostArray, symmetric: bool) -> HostArray:
    """Without what rounding adds: values beyond 1, a diagonal below it, and two values for one pair."""
    if symmetric:
        found = (found + found.T) / 2
        np.fill_diagonal(found, np.sign(found.diagonal()))
    return np.clip(found, -1, 1, out=found)


class Ranking:
    """The order of each column, and where in it the values that equal each row's begin and end."""

    def __init__(self, x: HostArray) -> None:
        width, count = x.shape
        self.known = x == x
        self.order, self.starts, self.stops = np.empty((3, width, count), np.int64)
        for some in spans(width, _CACHED_VALUES // max(count, 1) + 1):
            # NumPy's fastest sort is only for values without NaN, so gaps first become the greatest value.
            values = x[some] if np.isinf(x[some]).any() else np.fmin(x[some], np.inf)
            order = self.order[some] = np.argsort(values, axis=1)
            firsts = np.arange(len(order))[:, None] * count
            flat = (order + firsts).ravel()
            ordered = values.take(flat).reshape(order.shape)
            is_first = np.ones(order.shape, bool)
            np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_first[:, 1:])
            starts = np.flatnonzero(is_first)
            lengths = np.diff(starts, append=order.size)
            starts %= max(count, 1)
            for ends, own in ((self.starts, starts), (self.stops, starts + lengths)):
                ends[some].ravel()[flat] = np.repeat(own, lengths)

    def ranks(self) -> HostArray:
        """From 1/2 up, where equal values share the mean of theirs. NaN where a value is missing."""
        return np.where(self.known, (self.starts + self.stops) / 2, np.nan)

    def correlations(self, place: int, others: HostArray) -> HostArray:
        """Of one column with some others, by their ranks among the rows that each pair shares.

        Such a rank is the number of the other column's known values that come earlier in this one's order.
        """
        count, known = self.known.shape[1], self.known[others]
        both = known & self.known[place]
        running, shared = (
            np.zeros((len(others), count + 1), np.int64),
            np.count_nonzero(both, axis=1)[:, None],
        )
        np.cumsum(known.take(self.order[place], axis=1), axis=1, out=running[:, 1:])
        first = running.take(self.starts[place], axis=1) + running.take(self.stops[place], axis=1)
        np.cumsum(self.known[place].take(self.order[others]), axis=1, out=running[:, 1:])
        rows = np.arange(len(others))[:, None] * (count + 1)
        second = running.take(self.starts[others] + rows) + running.take(self.stops[others] + rows)
        a, b = (((twice - shared) * both).astype(np.float64) for twice in (first, second))
        return np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))


def spearman(x: HostArray, y: HostArray | None = None) -> HostArray:
    """As `pearson`, of the ranks."""
    ranking = Ranking(x if y is None else np.concatenate([x, y]))
    ranks, has_gaps = ranking.ranks(), ~ranking.known.all(axis=1)
    ranks[has_gaps] = 0
    first = 0 if y is None else len(x)
    found = pearson(ranks) if y is None else pearson(ranks[:first], ranks[first:])
    for place in range(first, len(ranks)) if has_gaps.any() else ():
        others = np.flatnonzero((has_gaps | has_gaps[place])[: place + 1 if y is None else first])
        for some in spans(len(others), _CACHED_VALUES // max(x.shape[1], 1) + 1) if len(others) else ():
            found[others[some], place - first] = ranking.correlations(place, others[some])
        if y is None:
            found[place, others] = found[others, place]
    return _finished(found, symmetric=y is None)
