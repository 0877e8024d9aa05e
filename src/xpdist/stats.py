"""Statistics of each column of an array or a frame, skipping missing values.

Rows of shape (n, d) give d results, and a single column of shape (n,) gives one. Results are in the input's
library, on its device. A column with no values gives NaN, and an infinity counts as a value.

`columns` chooses some columns, by name or in an array by position. With `as_frame` the result is a data frame
of the input's library with those columns, and with one row unless the statistic has several.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, detached, to_numpy
from xpdist._base.hosting import hosted
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import Column
from xpdist._inputs.labels import NO_CODE, HostArray
from xpdist._inputs.new_frames import Style
from xpdist._measures.base import real_parameter
from xpdist._statistics.data import Data, frequencies, read_floats
from xpdist._statistics.moments import Spread, extremes, means, skews, spreads
from xpdist._statistics.naming import Chosen, Columns
from xpdist._statistics.quantiles import SortedColumns, runs_of, sort_columns, split

__all__ = [
    "FiveNumbers",
    "entropy",
    "five_number",
    "geometric_mean",
    "grouped_median",
    "harmonic_mean",
    "iqr",
    "mean",
    "mean_absolute_deviation",
    "median",
    "midrange",
    "modes",
    "outliers",
    "quantile",
    "skewness",
    "span",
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


@hosted()
def mean(
    x: Any, *, weights: Any = None, trim: float = 0.0, columns: Columns = None, as_frame: bool = False
) -> Any:
    """The mean, with one of `weights` for each row, or after cutting the share `trim` from each end.

    Examples
    --------
    >>> xd.stats.mean([[1, 10], [3, None], [8, 20]])
    array([ 4., 15.])
    >>> print(xd.stats.mean([1, 2, 3, 4, 100], trim=0.2))
    3.0
    """
    data = (chosen := Chosen(x, columns, as_frame)).data
    if not 0 <= (share := real_parameter("trim", trim)) < 0.5:
        raise ValueError(f"trim is the share cut from each end, from 0 to below 0.5, not {trim!r}")
    if share and weights is not None:
        raise ValueError(f"weights cannot be combined with trim={trim!r}; give one of the two")
    with data.arithmetic():
        if share:
            return chosen.result(SortedColumns(data.floats).trimmed_means(share))
        return chosen.result(means(data.numbers, None if weights is None else _weights(weights, data)))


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


@hosted()
def geometric_mean(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The n-th root of the product of n values, none of which may be negative."""
    chosen = Chosen(x, columns, as_frame)
    with chosen.data.arithmetic():
        return chosen.result(
            chosen.data.xp.exp(means(chosen.data.xp.log(_amounts(chosen.data, "geometric"))))
        )


@hosted()
def harmonic_mean(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The reciprocal of the mean of the reciprocals. No value may be negative, and a 0 gives 0."""
    chosen = Chosen(x, columns, as_frame)
    with chosen.data.arithmetic():
        return chosen.result(1 / means(1 / _amounts(chosen.data, "harmonic")))


def _amounts(data: Data, kind: str) -> Array:
    """The values in float64. Raises for a negative one."""
    least = to_numpy(extremes(detached(data.numbers))[0])
    if (negative := np.flatnonzero(least < 0)).size:
        raise ValueError(
            f"{data.title(data.layout.names[negative[0]])} holds {least[negative[0]]:g}, but negative values "
            f"have no {kind} mean; leave the column out, or use mean"
        )
    values = data.xp.astype(data.numbers, data.xp.float64, copy=False)
    # The reciprocals of 0.0 and -0.0 would add up to NaN.
    return data.xp.abs(values) if (least == 0).any() else values


@hosted()
def median(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The middle value, or the mean of the two middle ones."""
    data = (chosen := Chosen(x, columns, as_frame)).data
    with data.arithmetic():
        return chosen.result(SortedColumns(data.floats).quantiles([0.5])[0, :])


@hosted("counts")
def grouped_median(edges: Any, counts: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The median of values known only by class, taking those of a class as evenly spread over it.

    Class i runs from ``edges[i]`` to ``edges[i + 1]`` and holds ``counts[i]`` values. `counts` may have a
    column for each of several distributions. A median between two classes lies midway between them.

    Examples
    --------
    >>> print(xd.stats.grouped_median([0, 10, 20], [1, 4]))
    13.75
    """
    data = (chosen := Chosen(counts, columns, as_frame, "counts")).data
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
        return chosen.result(found)


@hosted()
def modes(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """All the most frequent values in order, or a list of them for each column. They may be labels.

    In a frame, missing values fill up the columns that have fewer modes than others.

    Examples
    --------
    >>> xd.stats.modes([3, 1, 3, 2, 1])
    array([1, 3])
    """
    data = (chosen := Chosen(x, columns, as_frame)).data
    if chosen.style is not None:
        return _modes_frame(chosen, chosen.style)
    found = _commonest_numbers(data) if data.is_numeric_array else list(map(_commonest_labels, data.columns))
    return found[0] if data.vector else found


def _commonest_labels(column: Column) -> HostArray:
    labels, counts = frequencies(column)
    return labels[counts == counts.max(initial=1)]


def _modes_frame(chosen: Chosen, style: Style) -> Any:
    found = list(map(_commonest_labels, chosen.data.columns))
    rows = np.arange(max(map(len, found), default=0))
    padded = [
        replace(column, pool=own, codes=np.where(rows < len(own), rows, NO_CODE))
        for column, own in zip(chosen.data.columns, found, strict=True)
    ]
    return Style(style.library).frame(chosen.names, padded)


def _commonest_numbers(data: Data) -> list[Array]:
    xp, columns = data.xp, detached(data.numbers)
    with data.arithmetic():
        ordered = sort_columns(xp.astype(columns, xp.uint8) if columns.dtype == xp.bool else columns)
    values, lengths, offsets = runs_of(to_numpy(ordered))
    longest = np.maximum.reduceat(np.append(lengths, 0), offsets)[:-1]
    chosen = np.flatnonzero(lengths == np.repeat(longest, np.diff(offsets)))
    return split(data.here(values[chosen], columns.dtype), np.searchsorted(chosen, offsets))


@hosted()
def midrange(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The mean of the least and the greatest value."""
    data = (chosen := Chosen(x, columns, as_frame)).data
    with data.arithmetic():
        low, high = (data.xp.astype(end, data.dtype, copy=False) for end in extremes(data.numbers))
        return chosen.result(low * 0.5 + high * 0.5)


@hosted()
def span(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The range: the greatest value less the least."""
    data = (chosen := Chosen(x, columns, as_frame)).data.shifted
    with data.arithmetic():
        low, high = (data.xp.astype(end, data.xp.float64) for end in extremes(data.numbers))
        return chosen.result(high - low)


@hosted()
def quantile(x: Any, q: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The quantiles at the shares `q`, by NumPy's default rule. The axes of `q` come first.

    Examples
    --------
    >>> xd.stats.quantile([1, 2, 3, 4], [0.25, 0.5])
    array([1.75, 2.5 ])
    """
    chosen, shares = Chosen(x, columns, as_frame), to_numpy(read_floats(q, "q"))
    data = chosen.data
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"q must be from 0 to 1, not {q!r}; divide a percentile by 100")
    with data.arithmetic():
        found = SortedColumns(data.floats).quantiles(shares.ravel().tolist())
        return chosen.result(data.xp.reshape(found, (*shares.shape, data.width)), shares.ravel())


@hosted()
def iqr(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The interquartile range: the third quartile less the first."""
    data = (chosen := Chosen(x, columns, as_frame)).data.shifted
    with data.arithmetic():
        quartiles = SortedColumns(data.floats).quantiles([0.25, 0.75])
        return chosen.result(quartiles[1, :] - quartiles[0, :])


@hosted()
def five_number(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The minimum, the three quartiles and the maximum."""
    data = (chosen := Chosen(x, columns, as_frame)).data
    with data.arithmetic():
        found = SortedColumns(data.floats).quantiles([0, 0.25, 0.5, 0.75, 1])
        if as_frame:
            return chosen.result(found, list(FiveNumbers._fields))
        return FiveNumbers(*(data.result(found[place, :]) for place in range(5)))


@hosted()
def outliers(x: Any, *, whisker: float = 1.5, columns: Columns = None, as_frame: bool = False) -> Any:
    """Booleans of the shape of `x`, true for a value more than `whisker` IQRs beyond the quartiles.

    Examples
    --------
    >>> xd.stats.outliers([1, 2, 3, 4, 100])
    array([False, False, False, False,  True])
    """
    data = (chosen := Chosen(x, columns, as_frame)).data.shifted
    if not 0 <= (factor := real_parameter("whisker", whisker)) < math.inf:
        raise ValueError(f"whisker must be a finite number of IQRs, at least 0, not {whisker!r}")
    with data.arithmetic():
        values = detached(data.floats)
        quartiles = SortedColumns(values).quantiles([0.25, 0.75])
        first, third = quartiles[0, :], quartiles[1, :]
        margin = data.xp.where(first == third, 0.0, factor * (third - first)) if factor else 0.0
        beyond = (values < first - margin) | (values > third + margin)
    return data.shaped(beyond) if chosen.style is None else chosen.frame(beyond, chosen.style.labels)


@hosted()
def variance(x: Any, *, ddof: int = 0, columns: Columns = None, as_frame: bool = False) -> Any:
    """The population's variance or, with ``ddof=1``, the sample's."""
    return _spread(Chosen(x, columns, as_frame), Spread.variance, ddof)


@hosted()
def std(x: Any, *, ddof: int = 0, columns: Columns = None, as_frame: bool = False) -> Any:
    """The population's standard deviation or, with ``ddof=1``, the sample's."""
    return _spread(Chosen(x, columns, as_frame), Spread.deviation, ddof)


@hosted()
def mean_absolute_deviation(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The mean distance of the values from their mean."""
    return _spread(Chosen(x, columns, as_frame), Spread.deviation, 0, absolute=True)


@hosted()
def skewness(x: Any, *, ddof: int = 0, columns: Columns = None, as_frame: bool = False) -> Any:
    """The third standardised moment, as in SciPy, or with ``ddof=1`` adjusted for a sample, as in pandas.

    A constant column gives NaN.

    Examples
    --------
    >>> print(xd.stats.skewness([0, 0, 0, 0, 5]))
    1.5
    """
    data = (chosen := Chosen(x, columns, as_frame)).data.shifted
    if whole_number("ddof", ddof, 0, "0 for a population and 1 for a sample") > 1:
        raise ValueError(f"ddof must be 0 for a population and 1 for a sample, not {ddof!r}")
    with data.arithmetic():
        xp, (found, n) = data.xp, skews(data.numbers)
        return chosen.result(
            xp.where(n > 2, found * xp.sqrt(n * (n - 1)) / (n - 2), xp.nan) if ddof else found
        )


@hosted()
def entropy(x: Any, *, columns: Columns = None, as_frame: bool = False) -> Any:
    """The entropy in bits of the frequencies of a column's labels. Each distinct number is a label.

    Examples
    --------
    >>> print(xd.stats.entropy(["a", "a", "b", "c"]))
    1.5
    """
    data = (chosen := Chosen(x, columns, as_frame)).data
    found = np.full(data.width, np.nan)
    for place, column in enumerate(data.columns):
        counts = frequencies(column)[1]
        if len(shares := counts[counts > 0] / max(counts.sum(), 1)):
            found[place] = 0.0 - np.sum(shares * np.log2(shares))
    return chosen.result(data.here(found))


def _spread(
    chosen: Chosen, statistic: Callable[[Spread, int], Array], ddof: int, absolute: bool = False
) -> Any:
    data = chosen.data.shifted
    ddof = whole_number("ddof", ddof, 0, "a whole number, 0 for a population and 1 for a sample")
    with data.arithmetic():
        return chosen.result(statistic(spreads(data.numbers, absolute), ddof))
