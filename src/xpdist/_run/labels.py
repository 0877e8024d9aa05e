"""Reading the labels of `exclude` and `groups`, and turning them into integer codes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, dtype_name, is_array, readable_values, to_numpy
from xpdist._base.spans import spans
from xpdist._inputs.columns import Column, column_of, comparable
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary, exact_labels
from xpdist._inputs.plain import plain_array, stacked

# Labels are coded this many at a time, as coding takes far more memory than the codes do.
CODED_AT_ONCE = 2**12

Coder = Callable[[Array], Array]
"""Turns some of the corpus's labels into integer codes."""


def label_pair(name: str, given: Any, counts: tuple[int, int], *, one_operand: bool) -> tuple[Array, Array]:
    """The labels of the queries and of the corpus, which are one object if they were given as one."""
    if not isinstance(given, tuple) and one_operand:
        labels = _labels(given, name, counts[0])
        return labels, labels
    if not isinstance(given, tuple) or len(given) != 2:
        way_out = "; to leave out given rows, use mask=" if name == "exclude" else ""
        found = f"a tuple of {len(given)}" if isinstance(given, tuple) else type(given).__name__
        raise TypeError(
            f"{name} must be a tuple (query_labels, corpus_labels), or for rows among themselves a list or "
            f"array of their labels, not {found}{way_out}"
        )
    queries = _labels(given[0], f"{name}[0]", counts[0])
    is_same = given[0] is given[1] and counts[0] == counts[1]
    return queries, queries if is_same else _labels(given[1], f"{name}[1]", counts[1])


def _labels(side: Any, name: str, count: int) -> Array:
    joined = plain_array(side, name) if is_array(side) else stacked(side, name)
    labels = exact_labels(side) if joined is None else joined
    if labels.ndim == 0 or labels.shape[-1] != count:
        raise ValueError(
            f"{name} must hold one label for each of {count} rows, not shape {tuple(labels.shape)}"
        )
    return labels


def coded_queries(name: str, queries: Array, corpus: Array) -> tuple[Array, Coder | None]:
    """The queries' codes, and a coder unless both sides are integers, which are their own codes.

    Codes are equal where labels are. A missing label equals none, and its code is below that of any other.
    """
    if _is_own_code(queries, corpus) and _is_own_code(corpus, queries):
        return queries, None
    # A label that no query has matches nothing, so the queries' labels are the only ones to tell apart.
    asked, contents = _label_column(name, to_numpy(queries).ravel()), set()
    for _, part in _columns(name, to_numpy(corpus)):
        contents |= set() if part.is_blank() else {part.content}
        if asked.is_blank() or len(contents) > 1 or any(comparable(asked.content, each) for each in contents):
            break
    else:
        if contents:
            raise TypeError(
                f"{name} has {asked.content} for the queries but {contents.pop()} for the corpus, so none "
                "would be equal; convert one of them"
            )
    vocabulary = Vocabulary(asked.distinct())

    def code(labels: Array) -> HostArray:
        codes = np.empty(tuple(labels.shape), np.int64)
        for span, part in _columns(name, to_numpy(labels)):
            codes.reshape(-1)[span] = _coded(part, vocabulary)
        return codes

    own = _coded(asked, vocabulary)
    return np.where(own == NO_CODE, NO_CODE - 1, own).reshape(tuple(queries.shape)), code


def _is_own_code(labels: Array, others: Array) -> bool:
    kind = dtype_name(labels.dtype)
    if kind in ("uint64", "ulonglong") and dtype_name(others.dtype) != kind:
        # As int64, a large one would equal a negative label.
        return (seen := readable_values(labels)) is None or seen.max(initial=0) < 2**63
    return kind.startswith(("bool", "int", "uint", "longlong"))


def _columns(name: str, labels: HostArray) -> Iterator[tuple[slice, Column]]:
    flat = labels.reshape(-1)
    return ((span, _label_column(name, flat[span])) for span in spans(flat.size, CODED_AT_ONCE))


def _label_column(name: str, labels: HostArray) -> Column:
    column = column_of(name, labels)
    if column.content == "nested values":
        raise TypeError(f"{name} must hold one label for each row, not a list or record")
    return column


def _coded(column: Column, vocabulary: Vocabulary) -> HostArray:
    codes = vocabulary.codes(column.pool)
    return codes if column.codes is None else np.append(codes, NO_CODE)[column.codes]
