"""Replacing numbers by the interval that they fall in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from xpdist._analysis.associations import MOST_LABELS
from xpdist._base.arrays import Array, anywhere, detached, dtype_name, is_array, to_numpy
from xpdist._base.options import whole_number
from xpdist._base.pickling import picklable
from xpdist._base.spans import concatenated
from xpdist._inputs.labels import NO_CODE, HostArray
from xpdist._inputs.rows import ArrayRows
from xpdist._inputs.tables import Table
from xpdist._inputs.windows import window_spans
from xpdist._statistics.data import EXACT_INTEGERS, Data, coded, one_of, read_data, read_floats
from xpdist._statistics.moments import spreads
from xpdist._statistics.quantiles import Runs, SortedColumns, runs_of, split
from xpdist.prepare._entropy import entropy_edges, midway
from xpdist.prepare._transform import Fitted, column_transform, finite_bounds, origin_for_ranks

Method: TypeAlias = Literal["width", "frequency", "kmeans", "entropy"]

_MOST_ROUNDS, _CACHED_BYTES = 1000, 2**17


@picklable("prepare.binarize")
@dataclass(frozen=True, eq=False)
class Thresholds(Fitted):
    located = "thresholds"

    thresholds: HostArray

    def _apply(self, data: Data) -> Array:
        xp, values = data.xp, data.floats
        # Thresholds take the rows' own dtype, so that a float32 0.1 is not above a threshold of 0.1.
        thresholds = data.here(self.thresholds, data.dtype)
        if isinstance(data.rows, Table):
            dtypes = [own.pool.dtype if own.pool.dtype.kind == "f" else float for own in data.columns]
            with np.errstate(over="ignore"):
                thresholds = np.array(list(map(np.asarray, thresholds, dtypes)), float)
        above, unknown = xp.astype(values > thresholds, data.dtype), xp.isnan(values)
        if np.isnan(self.thresholds).any():
            unknown = unknown | xp.isnan(thresholds)
        return data.result(xp.where(unknown, xp.nan, above) if xp.any(unknown) else above)


@column_transform
def binarize(x: Data, threshold: Any = 0) -> Thresholds:
    """1 where a value is above the threshold, 0 where it is not, and NaN where it is missing.

    `threshold` is a number, one for each column in order or by name, or ``"mean"`` or ``"median"`` for
    each column's own. ``binarize.fit`` has `thresholds`.

    Examples
    --------
    >>> xd.prepare.binarize([1, 5, 9], "median")
    array([0., 0., 1.])
    """
    if isinstance(threshold, str):
        by_median = one_of("threshold", threshold, ("mean", "median")) == "median"
        with x.arithmetic():
            if by_median:
                found = x.xp.astype(SortedColumns(detached(x.shifted.floats)).quantiles([0.5])[0, :], x.dtype)
            else:
                # A plain mean may round to just below a constant column, all of which would then be above it.
                found = spreads(detached(x.shifted.numbers)).mean()
        return Thresholds(x.layout, to_numpy(found).astype(np.float64)).moved(x.origin)
    listed = _by_column(threshold, x)
    given = to_numpy(read_floats(listed, "threshold")).astype(np.float64)
    if given.shape not in ((), (x.width,)) or np.isnan(given).any():
        raise ValueError(
            f"threshold must be a number, or one for each of {x.width} columns, not {threshold!r}"
        )
    nearest = np.full(x.width, given)
    is_long = (abs(nearest) >= EXACT_INTEGERS) & (abs(nearest) <= 2.0**64)
    if not is_long.any() or x.precision == "float32":
        return Thresholds(x.layout, nearest)
    # Values are measured from the float nearest to such a threshold, so that the comparison is exact.
    origin = np.where(is_long, nearest, 0.0)
    exact = np.broadcast_to(np.array(to_numpy(listed) if is_array(listed) else listed, object), (1, x.width))
    return Thresholds(x.layout, read_data(exact).less(origin).floats[0]).moved(origin)


def _by_column(threshold: Any, data: Data) -> Any:
    """The values of a mapping, or of a pandas Series that names columns, in the order of the columns."""
    given, names = dict(threshold.items()) if hasattr(threshold, "items") else {}, data.layout.names
    if not isinstance(threshold, Mapping) and not (data.layout.named and given.keys() & set(names)):
        return threshold
    if lacking := [name for name in names if name not in given]:
        raise ValueError(f"threshold has no number for column {lacking[0]!r}; give one for each column")
    return [given[name] for name in names]


@picklable("prepare.discretize")
@dataclass(frozen=True, eq=False)
class Bins(Fitted):
    located = "edges"

    edges: list[HostArray]
    """The edges of each column, from its least value to its greatest. A column with no values has none."""

    def _apply(self, data: Data) -> Array:
        xp, values = data.xp, detached(data.floats)
        if not data.width:
            return data.result(values)
        # The inner edges of each column are padded with NaN to a power of two, for the binary search.
        room = 1 << (max([2, *map(len, self.edges)]) - 2).bit_length()
        table = np.full((data.width, room), np.nan)
        for own, edges in zip(table, self.edges, strict=True):
            own[: max(len(edges) - 2, 0)] = edges[1:-1]
        cuts, spans = data.here(table.ravel()), window_spans(ArrayRows(values, data.name), _CACHED_BYTES)
        firsts = xp.tile(data.here(np.arange(data.width) * room), (spans[0].stop,))

        def binned(block: Array) -> Array:
            """A binary search of all columns at once."""
            flat = xp.reshape(xp.astype(block, xp.float64, copy=False), (-1,))
            places = starts = firsts[: flat.shape[0]]
            for step in (room >> shift for shift in range(1, room.bit_length())):
                places = places + xp.astype(xp.take(cuts[step - 1 :], places) <= flat, xp.int64) * step
            bins, missing = xp.astype(places - starts, data.dtype), xp.isnan(flat)
            return xp.reshape(xp.where(missing, xp.nan, bins) if anywhere(missing) else bins, block.shape)

        bins = concatenated(xp, [binned(values[rows, :]) for rows in spans])
        blank = np.array([not len(edges) for edges in self.edges])
        return data.result(xp.where(data.here(blank), xp.nan, bins) if anywhere(blank) else bins)


@column_transform
def discretize(x: Data, bins: int | None = 5, method: Method = "width", *, target: Any = None) -> Bins:
    """The number of each value's bin, from 0, as a float that is NaN where the value is missing.

    A value on an edge is in the upper bin, and a later one beyond the ends is in the nearest. Bins that
    would have no width are left out, so a constant column gives zeros. ``discretize.fit`` has `edges`.

    Parameters
    ----------
    method
        ``"width"`` makes the bins equally wide and ``"frequency"`` equally full, as far as that is possible
        without parting equal values or leaving a bin empty. ``"kmeans"`` cuts midway between the centres that
        k-means reaches from those of equally wide bins. ``"entropy"`` cuts again and again wherever that most
        lowers the entropy of the `target`, until there are `bins` or no cut lowers it. With ``bins=None`` it
        makes the cuts that pass Fayyad and Irani's test of minimum description length.
    target
        For ``"entropy"``: a class for each row, or the name of a column of them, which passes through.

    Examples
    --------
    >>> xd.prepare.discretize([1, 2, 3, 100], bins=2, method="frequency")
    array([0., 0., 1., 1.])
    """
    if isinstance(bins, str):
        raise TypeError(f"bins must be a whole number, not {bins!r}; name a method as in method={bins!r}")
    if (one_of("method", method, get_args(Method)) == "entropy") != (target is not None):
        raise ValueError(
            "method='entropy' and target=, a class for each row, go together; pass both or neither"
        )
    if target is not None:
        return _supervised(
            x, None if bins is None else whole_number("bins", bins, 1, "a whole number"), target
        )
    bins = whole_number("bins", bins, 1, "a whole number")
    # Ties of less than a hundredth of a bin would hardly move an edge.
    origin = origin_for_ranks(x, x.count // (100 * bins)) if method == "frequency" else x.origin
    x = x.less(origin)
    with x.arithmetic(), np.errstate(all="ignore"):
        low, high = (end[:, None] for end in finite_bounds(x))
        edges = _equally_full(x, bins) if method == "frequency" else _equally_wide(low, high, bins)
        if method == "width":
            edges[:, 1:-1] = _on_decimals(edges, "f4" if dtype_name(x.numbers.dtype) == "float32" else "f8")
        elif method == "kmeans":
            ordered = SortedColumns(detached(x.floats))
            for place, count in enumerate(to_numpy(ordered.counts).astype(int).tolist()):
                edges[place] = np.resize(_k_means(x, ordered.values[place, :count], edges[place]), bins + 1)
    # Edges that are repeated or NaN would give bins with no width.
    distinct, _, offsets = runs_of(np.sort(edges, axis=1))
    return Bins(x.layout, split(distinct, offsets)).moved(origin)


def _supervised(x: Data, bins: int | None, target: Data) -> Bins:
    classes, labels = coded(target.columns[0])
    if not len(labels):
        raise ValueError("target has no values; give the class of each row")
    if labels.dtype.kind == "f" and len(labels) > MOST_LABELS and (labels % 1).any():
        raise ValueError(
            f"target holds {len(labels):,} distinct amounts, but entropy needs classes; discretize it first"
        )
    origin = origin_for_ranks(x)
    x, edges = x.less(origin), []
    with x.arithmetic():
        bounds, columns = zip(*finite_bounds(x), strict=True), to_numpy(detached(x.floats)).T
    for values, (low, high) in zip(columns, bounds, strict=True):
        known = np.flatnonzero((values == values) & (classes != NO_CODE))
        inner = entropy_edges(values[known].astype(np.float64), classes[known], bins)
        edges.append(np.r_[low, inner, high] if low < high else np.array([low] if low == high else []))
    return Bins(x.layout, edges).moved(origin)


def _equally_wide(low: HostArray, high: HostArray, bins: int) -> HostArray:
    """Unlike `linspace`, this divides last, so that an edge at 0.3 does not come out just above 0.3."""
    shares = np.arange(1, bins)
    inner = low + (high - low) * shares / bins
    if anywhere(overflows := ~np.isfinite(inner).all(axis=1, keepdims=True)):
        inner = np.where(overflows, low / bins * shares[::-1] + high / bins * shares, inner)
    return np.concatenate([low, inner, high], axis=1)


def _on_decimals(edges: HostArray, dtype: Any) -> HostArray:
    """The inner edges. One that misses a short decimal only by rounding becomes that decimal in `dtype`."""
    low, inner, high, limits = edges[:, :1], edges[:, 1:-1], edges[:, -1:], np.finfo(dtype)
    size = np.maximum(-low, high)
    power = 10.0 ** (limits.precision - np.ceil(np.log10(size)))
    decimals = (np.rint(inner * power) / power).astype(dtype)
    slack = np.minimum(4 * limits.eps * size, (high - low) / edges.shape[1] / 1000)
    return np.where(abs(decimals - inner) <= slack, decimals, inner)


def _equally_full(data: Data, bins: int) -> HostArray:
    """The quantiles of each column, unless those would part equal values or leave a bin empty."""
    ordered = SortedColumns(detached(data.floats))
    edges = to_numpy(ordered.quantiles(range(bins + 1), out_of=bins)).T.copy()
    counts = to_numpy(ordered.counts).astype(np.int64)
    # The last value that each inner edge is meant to leave in the bin below it.
    places = np.maximum((np.arange(1, bins) * (counts[:, None] - 1) - 1) // bins, 0)
    below = to_numpy(data.xp.take_along_axis(ordered.values, data.here(places), axis=1))
    tied = np.flatnonzero(((below >= edges[:, 1:-1]).any(axis=1) | (counts < bins)) & (counts > 0))
    if len(tied):
        # As many columns are cut together as stay in the cache.
        columns, step = to_numpy(ordered.values), _CACHED_BYTES // (4 * data.count) + 1
        for some in np.split(tied, range(step, len(tied), step)):
            edges[some] = _between_ties(runs_of(columns[some]), counts[some], bins)
    return edges


def _between_ties(runs: Runs, counts: HostArray, bins: int) -> HostArray:
    """Edges midway between the distinct values of columns that hold `counts` values, or NaN for a lost bin.

    A value that would overfill a bin weighs as one full bin, and the others share the remaining bins evenly.
    """
    firsts, sizes, longest = runs.offsets[:-1], np.diff(runs.offsets), counts.max()
    each, aside = np.arange(len(sizes)), np.arange(min(bins, sizes.max()))
    # One sort of keys that combine the column and the length puts each column's longest runs first.
    keys = np.sort(np.repeat((each + 1) * longest, sizes) - runs.lengths)
    top = longest - keys.take(firsts[:, None] + aside, mode="clip") % longest
    # For each number of the commonest values set aside, these are the rows that are left and their bins.
    rows, room = counts[:, None] - (top.cumsum(axis=1) - top), np.minimum(sizes, bins)[:, None] - aside
    best = np.argmin(np.where(room > 0, rows / np.maximum(room, 1), np.inf), axis=1)
    rows, room = np.repeat(rows[each, best], sizes), np.repeat(room[each, best], sizes)
    weights = np.minimum(runs.lengths * room, rows)
    # Each value goes to the bin in which the middle of its weight falls.
    ends = np.cumsum(weights)
    bin_of = ((ends - np.repeat(ends[firsts] - weights[firsts], sizes) - weights / 2) / rows).astype(np.int64)
    cuts = np.flatnonzero(bin_of[1:] > bin_of[:-1])
    edges = np.full((len(sizes), bins + 1), np.nan)
    edges[:, 0], edges[:, -1] = runs.values[firsts], runs.values[firsts + sizes - 1]
    below, above = runs.values.take([cuts, cuts + 1]).astype(np.float64)
    edges[np.searchsorted(firsts, cuts, side="right") - 1, bin_of[cuts + 1]] = midway(below, above)
    return edges


def _k_means(data: Data, column: Array, edges: HostArray) -> HostArray:
    """Lloyd's algorithm on a sorted column, where a cluster is a slice whose sum comes from prefix sums."""
    xp, low, count = data.xp, float(edges[0]), column.shape[0]
    if not low < edges[-1]:
        return edges
    values = xp.astype(column, xp.float64) - low
    running = xp.cumulative_sum(values, include_initial=True)
    centres = (edges[1:] + edges[:-1]) / 2 - low
    for _ in range(_MOST_ROUNDS):
        cuts = np.r_[0, to_numpy(xp.searchsorted(values, data.here((centres[1:] + centres[:-1]) / 2))), count]
        cuts = np.unique(cuts)
        moved = np.diff(to_numpy(xp.take(running, data.here(cuts)))) / np.diff(cuts)
        if len(moved) < len(edges) - 1:
            # An empty cluster starts again at the value that is furthest from its own centre.
            ends = to_numpy(xp.take(values, data.here(np.r_[cuts[:-1], cuts[1:] - 1]))).reshape(2, -1)
            if (distances := np.where(ends[0] < ends[1], abs(ends - moved), 0)).any():
                moved = np.sort(np.append(moved, ends.flat[distances.argmax()]))
        if np.array_equal(moved, centres):
            break
        centres = moved
    return np.r_[low, low + (centres[1:] + centres[:-1]) / 2, edges[-1]]
