"""Groups of rows that are equal or nearly so."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, to_library
from xpdist._base.hosting import hosted
from xpdist._base.options import current_options, split_options
from xpdist._inputs.labels import NO_CODE, HostArray, as_floats
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.tables import side_by_side
from xpdist._inputs.unfolded import SparseFingerprints
from xpdist._measures.base import Binding, Measure, Setting, real_parameter
from xpdist._measures.gower import Gower
from xpdist._measures.gower.formula import distance_with_gaps
from xpdist._measures.nominal import Nominal
from xpdist._run.arguments import Metric, learnt, read_metric
from xpdist._statistics.data import coded
from xpdist._statistics.quantiles import split
from xpdist.cluster._copies import columns_of, first_equal
from xpdist.cluster._dbscan import density_components
from xpdist.cluster._searches import Bound
from xpdist.cluster._space import Space, read_matrix

# These measures depend only on differences, so any value can stand in for two that are both missing.
_OF_DIFFERENCES = ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "nan_euclidean")


@hosted()
def duplicates(data: Any, radius: float = 0, metric: Metric = None, **params: Any) -> list[Array]:
    """The indices of each group of two or more rows that are linked by distances of at most `radius`.

    A row joins a group if it is that near any member, so the ends of a chain may be further apart.
    Indices ascend within a group, and groups by their first. `metric` and `params` are as in `cdist`,
    except that booleans count as 0 and 1 by default.

    With no `metric`, equal rows are always a group, and values of any type are compared exactly.
    Two missing values are equal, and one that faces a value is a full mismatch: a term of 1 in ``"gower"``
    and ``"hamming"``, and an infinite distance in ``"nan_euclidean"`` and Minkowski's distances. With any
    other measure, a row whose distances are NaN is linked only to its copies.

    Examples
    --------
    >>> xd.duplicates([[0, 0], [5, 5], [0, 0.1], [9, 9], [5, 5]], radius=0.2)
    [array([0, 2]), array([1, 4])]
    """
    rows = read_matrix(data, "data")
    options, params = split_options(params)
    count, plain = rows.count, metric is None and not params
    if plain and not real_parameter("radius", radius) >= 0:
        raise ValueError(f"radius must be at least 0, not {radius!r}")
    if plain and not radius:
        first = first_equal(columns_of(rows), count)
    else:
        if metric is None and "p" not in params and not isinstance(rows, BitRows | SparseFingerprints):
            metric = "euclidean"
        measure = read_metric(metric, params, [rows], similarity=False)
        space = Space(rows, learnt(measure, [rows], current_options(options)), options)
        first = _first_near(space, Bound(real_parameter("radius", radius)))
    members = np.flatnonzero(np.bincount(first, minlength=count)[first] > 1)
    # Sorting keys that combine the group and the row is several times as fast as a stable argsort.
    members = np.sort(first[members] * count + members) % max(count, 1)
    offsets = np.flatnonzero(np.diff(first[members], prepend=-1, append=-1))
    return split(to_library(members, rows.xp, rows.device, rows.xp.int64), offsets)


class _GowerWithGaps(Measure):
    """A fitted Gower measure that compares missing values where it would skip them."""

    info, sealed = Gower.info, True

    def __init__(self, gower: Gower) -> None:
        self.gower = gower

    def check(self, rows: Rows) -> None:
        self.gower.check(rows)

    def bind(self, setting: Setting) -> Binding:
        binding = self.gower.bind(setting)
        return replace(binding, formula=replace(binding.formula, definition=distance_with_gaps))


def _first_near(space: Space, bound: Bound) -> HostArray:
    """The first row of each row's group. Only the first of equal rows takes part in the search."""
    rows, measure, pattern = _comparing_gaps(space.rows, space.measure)
    filled = Space(rows, measure, space.options)
    copies = space.copies(bound.holds_for_copies(filled))
    groups = None if pattern is None else pattern[copies.first]
    roots, _ = density_components(filled.take(copies.first), bound, copies.counts, 1, groups)
    return copies.first[roots[copies.inverse]]


def _comparing_gaps(rows: Rows, measure: Measure) -> tuple[Rows, Measure, HostArray | None]:
    """Rows and a measure under which missing values are equal, and any key that linked rows must share."""
    xp, pattern = rows.xp, None
    if isinstance(measure, Gower):
        return rows, _GowerWithGaps(measure), pattern
    if rows.sparse or rows.binary:
        return rows, measure, pattern
    if isinstance(measure, Nominal):
        codes = [coded(column)[0] - NO_CODE for column in columns_of(rows)]
        values = side_by_side([as_floats(np, own, rows.count) for own in codes], rows.count, rows.precision)
        rows = ArrayRows(to_library(values, xp, rows.device), rows.name)
    elif measure.info.name in _OF_DIFFERENCES:
        values = rows.numbers(rows.precision)
        if xp.any(gaps := xp.isnan(values)):
            pattern = first_equal(columns_of(ArrayRows(gaps, rows.name)), rows.count)
            rows = ArrayRows(xp.where(gaps, 0.0, values), rows.name)
    return rows, measure, pattern
