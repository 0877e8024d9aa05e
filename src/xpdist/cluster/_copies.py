"""Finding the rows that are exactly equal, so that an algorithm can work on one of each."""

from __future__ import annotations

import math

import numpy as np

from xpdist._base.arrays import contiguous, to_numpy
from xpdist._inputs.columns import Column, column_of, listed
from xpdist._inputs.labels import HostArray, factorize
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.tables import as_table
from xpdist._statistics.data import coded
from xpdist._statistics.quantiles import split


def columns_of(rows: Rows) -> list[Column]:
    """Columns in which rows agree exactly if they are equal. A sparse row is one label, made of its bytes."""
    if isinstance(rows, BitRows):
        packed = contiguous(to_numpy(rows.storage))
        words = packed.view(f"u{math.gcd(packed.shape[1], 8)}")
        # Most words of a sparse fingerprint are 0, so a hash goes first, which sets most rows apart.
        factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) | 1
        hashes = np.einsum("ij,j->i", words, factors)
        return [column_of(0, hashes), *as_table(ArrayRows(words, rows.name)).columns()]
    if not rows.sparse:
        return as_table(rows).columns()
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
