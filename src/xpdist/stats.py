"""Statistics of each column of an array or a frame, skipping missing values.

Rows of shape (n, d) give d results, and a single column of shape (n,) gives one. Results are in the input's
library, on its device. A column with no values gives NaN, and an infinity counts as a value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, detached, to_numpy
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._measures.base import real_parameter
from xpdist._statistics.data import Data, coded, label_counts, read_data, read_floats
from xpdist._statistics.moments import Spread, extremes, means, spreads
from xpdist._statistics.quantiles import SortedColumns, runs_of, sort_columns, split

__all__ = [
    "FiveNumbers",
    "five_number",
    "grouped_median",
    "iqr",
    "mean",
    "mean_absolute_deviation",
    "median",
    "midrange",
    "modes",
    "outliers",
    "quantile",
    "std",
    "variance",
]


@picklable("stats.five_numbers")
class FiveNumbers(NamedTuple):
    """The result of `five_number`."""

    minimum: Array
    q1: Array
    median: Array
    q3: Array
    maximum: Array


def mean(x: Any, *, weights: Any = None, trim: float = 0.0) -> Array:
    """The mean, with one of `weights` for each row, or after cutting the share `trim` from each end.

    Examples
    --------
    >>> xd.stats.mean([[1, 10], [3, None], [8, 20]])
    array([ 4., 15.])
    >>> print(xd.stats.mean([1, 2, 3, 4, 100], trim=0.2))
    3.0
    """
    data = read_data(x)
    if not 0 <= (share := real_parameter("trim", trim)) < 0.5:
        raise ValueError(f"trim is the share cut from each end, from 0 to below 0.5, not {trim!r}")
    if share and weights is not None:
        raise ValueError(f"weights cannot be combined with trim={trim!r}; give one of the two")
    with data.arithmetic():
        if share:
            return data.result(SortedColumns(data.floats).trimmed_means(share))
        return data.result(means(data.numbers, None if weights is None else _weights(weights, data)))


def _weights(weights: Any, data: Data) -> Array:
    xp, given = data.xp, data.here(read_floats(weights, "weights"))
    if tuple(given.shape) != (data.count,):
        raise ValueError(
            f"weights must hold one number for each of {data.count} rows, not shape {tuple(given.shape)}"
        )
    if data.count:
        low, high = (float(detached(end(given))) for end in (xp.min, xp.max))
        if not (low >= 0 and 0 < high < math.inf):
            raise ValueError(
                f"weights must be finite, not negative and not all 0, but they run from {low} to {high}"
            )
        # Only the ratios of weights matter, so their size must not take the products out of range.
        given = given if 1e-6 < high < 1e6 else given / high
    return given


def median(x: Any) -> Array:
    """The middle value, or the mean of the two middle ones."""
    data = read_data(x)
    with data.arithmetic():
        return data.result(SortedColumns(data.floats).quantiles([0.5])[0, :])


def grouped_median(edges: Any, counts: Any) -> Array:
    """The median of values known only by class, taking those of a class as evenly spread over it.

    Class i runs from ``edges[i]`` to ``edges[i + 1]`` and holds ``counts[i]`` values. `counts` may have a
    column for each of several distributions. A median between two classes lies midway between them.

    Examples
    --------
    >>> print(xd.stats.grouped_median([0, 10, 20], [1, 4]))
    13.75
    """
    data = read_data(counts, "counts")
    xp, ends = data.xp, data.here(read_floats(edges, "edges"), data.xp.float64)
    if tuple(ends.shape) != (data.count + 1,) or not data.count:
        raise ValueError(
            f"edges must hold both ends of at least one class, one more than the {data.count} counts, "
            f"not shape {tuple(ends.shape)}"
        )
    with data.arithmetic():
        if not xp.all(ends[1:] > ends[:-1]):
            raise ValueError(f"edges must increase, but are {to_numpy(ends)}")
        sizes = xp.astype(data.numbers, xp.float64)
        sizes = xp.where(xp.isnan(sizes), 0.0, sizes)
        if xp.any((sizes < 0) | xp.isinf(sizes)):
            raise ValueError(
                f"counts must be finite and not negative, but are {to_numpy(data.shaped(sizes))}"
            )
        running = xp.cumulative_sum(sizes, axis=0)
        half, found = running[-1, :] / 2, 0.0
        for before in (running < half, running <= half):
            place = xp.clip(xp.count_nonzero(before, axis=0), None, data.count - 1)
            size, upto = (xp.take_along_axis(part, place[None, :], axis=0)[0, :] for part in (sizes, running))
            low, high = xp.take(ends, place), xp.take(ends, place + 1)
            found = found + (low + (half - (upto - size)) / size * (high - low)) / 2
        return data.result(found)


def modes(x: Any) -> Array | list[Array]:
    """All the most frequent values in order, or a list of them for each column. They may be labels.

    Examples
    --------
    >>> xd.stats.modes([3, 1, 3, 2, 1])
    array([1, 3])
    """
    data = read_data(x)
    if data.is_numeric_array:
        found = _commonest_numbers(data)
    else:
        counted = ((label_counts(codes, labels), labels) for codes, labels in map(coded, data.columns))
        found = [labels[counts == counts.max(initial=1)] for counts, labels in counted]
    return found[0] if data.vector else found


def _commonest_numbers(data: Data) -> list[Array]:
    xp, columns = data.xp, detached(data.numbers)
    with data.arithmetic():
        ordered = sort_columns(xp.astype(columns, xp.uint8) if columns.dtype == xp.bool else columns)
    values, lengths, offsets = runs_of(to_numpy(ordered))
    longest = np.maximum.reduceat(np.append(lengths, 0), offsets)[:-1]
    chosen = np.flatnonzero(lengths == np.repeat(longest, np.diff(offsets)))
    return split(data.here(values[chosen], columns.dtype), np.searchsorted(chosen, offsets))


def midrange(x: Any) -> Array:
    """The mean of the least and the greatest value."""
    data = read_data(x)
    with data.arithmetic():
        low, high = (data.xp.astype(end, data.dtype, copy=False) for end in extremes(data.numbers))
        return data.result(low * 0.5 + high * 0.5)


def quantile(x: Any, q: Any) -> Array:
    """The quantiles at the shares `q`, by NumPy's default rule. The axes of `q` come first.

    Examples
    --------
    >>> xd.stats.quantile([1, 2, 3, 4], [0.25, 0.5])
    array([1.75, 2.5 ])
    """
    data, shares = read_data(x), to_numpy(read_floats(q, "q"))
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"q must be from 0 to 1, not {q!r}; divide a percentile by 100")
    with data.arithmetic():
        found = SortedColumns(data.floats).quantiles(shares.ravel().tolist())
        return data.result(data.xp.reshape(found, (*shares.shape, data.width)))


def iqr(x: Any) -> Array:
    """The interquartile range: the third quartile less the first."""
    data = read_data(x).shifted
    with data.arithmetic():
        quartiles = SortedColumns(data.floats).quantiles([0.25, 0.75])
        return data.result(quartiles[1, :] - quartiles[0, :])


def five_number(x: Any) -> FiveNumbers:
    """The minimum, the three quartiles and the maximum."""
    data = read_data(x)
    with data.arithmetic():
        found = SortedColumns(data.floats).quantiles([0, 0.25, 0.5, 0.75, 1])
        return FiveNumbers(*(data.result(found[place, :]) for place in range(5)))


def outliers(x: Any, *, whisker: float = 1.5) -> Array:
    """Booleans of the shape of `x`, true for a value more than `whisker` IQRs beyond the quartiles.

    Examples
    --------
    >>> xd.stats.outliers([1, 2, 3, 4, 100])
    array([False, False, False, False,  True])
    """
    data = read_data(x).shifted
    if not 0 <= (factor := real_parameter("whisker", whisker)) < math.inf:
        raise ValueError(f"whisker must be a finite number of IQRs, at least 0, not {whisker!r}")
    with data.arithmetic():
        values = detached(data.floats)
        quartiles = SortedColumns(values).quantiles([0.25, 0.75])
        first, third = quartiles[0, :], quartiles[1, :]
        margin = data.xp.where(first == third, 0.0, factor * (third - first)) if factor else 0.0
        return data.shaped((values < first - margin) | (values > third + margin))


def variance(x: Any, *, ddof: int = 0) -> Array:
    """The population's variance or, with ``ddof=1``, the sample's."""
    return _spread(x, Spread.variance, ddof)


def std(x: Any, *, ddof: int = 0) -> Array:
    """The population's standard deviation or, with ``ddof=1``, the sample's."""
    return _spread(x, Spread.deviation, ddof)


def mean_absolute_deviation(x: Any) -> Array:
    """The mean distance of the values from their mean."""
    return _spread(x, Spread.deviation, 0, absolute=True)


def _spread(x: Any, statistic: Callable[[Spread, int], Array], ddof: int, absolute: bool = False) -> Array:
    data = read_data(x).shifted
    ddof = whole_number("ddof", ddof, 0, "a whole number, 0 for a population and 1 for a sample")
    with data.arithmetic():
        return data.result(statistic(spreads(data.numbers, absolute), ddof))
