"""Finding the rows that are exactly equal, so that an algorithm can work on one of each."""

from __future__ import annotations

import numpy as np

from xpdist._inputs.columns import Column, listed
from xpdist._inputs.labels import HostArray, factorize
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.tables import as_table
from xpdist._statistics.data import coded
from xpdist._statistics.quantiles import split


def columns_of(rows: Rows) -> list[Column]:
    """Columns in which rows agree exactly if they are equal. A sparse row is one label, made of its bytes."""
    if not rows.sparse:
        return as_table(ArrayRows(rows.storage, rows.name) if isinstance(rows, BitRows) else rows).columns()
    matrix = rows.joined().storage
    matrix.eliminate_zeros()
    each = zip(split(matrix.indices, matrix.indptr), split(matrix.data, matrix.indptr), strict=True)
    return [listed(0, [indices.tobytes() + values.tobytes() for indices, values in each])]


def first_equal(columns: list[Column], count: int) -> HostArray:
    """The first row that each row equals. A row that is already unlike all others is not read further."""
    first, tied = np.arange(count), np.arange(count)
    groups, kinds = np.zeros_like(tied), 1
    for column in columns:
        if not len(tied) and column.content != "nested values":
            continue
        codes, labels = coded(column if len(tied) == count else column.window(tied))
        groups, kinds = groups * (len(labels) + 1) + codes + 1, kinds * (len(labels) + 1)
        # Rows that are alone in their group are dropped, once there can be more groups than rows.
        if kinds > len(tied):
            groups, labels = factorize(groups)
            shared, kinds = np.bincount(groups)[groups] > 1, len(labels)
            tied, groups = tied[shared], groups[shared]
    leaders = np.full(kinds, count)
    np.minimum.at(leaders, groups, tied)
    first[tied] = leaders[groups]
    return first
