"""Groups of rows that are equal or nearly so."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from xpdist._arrays import Array, to_library, to_numpy
from xpdist._calls.arguments import Metric, read_metric
from xpdist._calls.index import Index
from xpdist._inputs.labels import HostArray, factorize
from xpdist._inputs.reading import read
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.tables import as_table
from xpdist._knowing.data import coded, picked
from xpdist._measures.base import real_parameter
from xpdist._options import split_options

# A group of m rows has m² matches, so only those of a block of rows are held at a time.
_PAIRS_AT_A_TIME = 2**24


def duplicates(data: Any, radius: float = 0, metric: Metric = None, **params: Any) -> list[Array]:
    """The indices of each group of two or more rows that are linked by distances of at most `radius`.

    A row joins a group if it is that near any member, so the ends of a chain may be further apart.
    Indices ascend within a group, and groups by their first. `metric` and `params` are as in `cdist`.

    With no `metric`, equal rows are always a group: values of any type are compared exactly, and a missing
    one equals another. Otherwise a distance of NaN links nothing, so rows with missing values need
    ``"gower"`` or ``"nan_euclidean"``.

    Examples
    --------
    >>> xd.duplicates([[0, 0], [5, 5], [0, 0.1], [9, 9], [5, 5]], radius=0.2)
    [array([0, 2]), array([1, 4])]
    """
    rows = read(data, "data")
    if len(rows.shape) != 2:
        raise ValueError(f"data must have shape (rows, features), not {rows.shape}")
    options, params = split_options(params)
    count, plain = rows.count, metric is None and not params
    if plain and not real_parameter("radius", radius) >= 0:
        raise ValueError(f"radius must be at least 0, not {radius!r}")
    by_value = plain and not rows.sparse
    first = _first_equal(rows) if by_value else np.arange(count)
    if radius or not by_value:
        index = Index(
            rows.source, read_metric(metric, params, [rows], similarity=False), copy=False, **options
        )
        step = max(_PAIRS_AT_A_TIME // max(count, 1), 512)
        for start in range(0, max(count, 1), step):
            stop = min(start + step, count)
            found = index.within(rows.window(slice(start, stop)).source, radius=radius)
            queries = np.repeat(np.arange(start, stop), np.diff(to_numpy(found.offsets)))
            first = _linked(first, queries, to_numpy(found.indices))
    members = np.flatnonzero(np.bincount(first, minlength=count)[first] > 1)
    # Numbers that carry their own place sort several times as fast as a stable argsort does.
    members = np.sort(first[members] * count + members) % max(count, 1)
    bounds = np.flatnonzero(np.diff(first[members], prepend=-1, append=-1)).tolist()
    placed = to_library(members, rows.xp, rows.device, rows.xp.int64)
    return [placed[start:stop] for start, stop in itertools.pairwise(bounds)]


def _first_equal(rows: Rows) -> HostArray:
    """The first row that each row equals. A row that is already unlike all others is not read further."""
    table = as_table(ArrayRows(rows.storage, rows.name) if isinstance(rows, BitRows) else rows)
    first, tied = np.arange(rows.count), np.arange(rows.count)
    groups, kinds = np.zeros_like(tied), 1
    for column in table.columns():
        if not len(tied) and column.content != "nested values":
            continue
        codes, labels = coded(column if len(tied) == rows.count else picked(column, tied))
        groups, kinds = groups * (len(labels) + 1) + codes + 1, kinds * (len(labels) + 1)
        # Few rows can stand alone while there are fewer kinds than rows.
        if kinds > len(tied):
            groups, labels = factorize(groups)
            shared, kinds = np.bincount(groups)[groups] > 1, len(labels)
            tied, groups = tied[shared], groups[shared]
    leaders = np.full(kinds, rows.count)
    np.minimum.at(leaders, groups, tied)
    first[tied] = leaders[groups]
    return first


def _linked(first: HostArray, left: HostArray, right: HostArray) -> HostArray:
    """The first row of each row's group, after joining the groups of each `left` and `right`."""
    while True:
        left, right = first[left], first[right]
        if not (apart := left != right).any():
            return first
        left, right = left[apart], right[apart]
        np.minimum.at(first, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(further := first[first], first):
            first = further
