"""Reading the `mask` and `exclude` arguments of a search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    dtype_name,
    in_transform,
    is_array,
    namespace,
    to_library,
    to_numpy,
)
from xpdist._base.spans import spans
from xpdist._engines.pairs import Filter
from xpdist._inputs.columns import Column, column_of, comparable
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary, exact_labels
from xpdist._inputs.plain import plain_array, stacked

# Labels are coded this many at a time, so that only their codes grow with the corpus.
CODED_AT_ONCE = 2**14


def read_filter(
    xp: Namespace, device: Device, shape: tuple[int, ...], mask: Any, exclude: Any, leave_self_out: bool
) -> Filter:
    """The filter of a search whose matrix would have `shape`. Its arrays keep their leading axes."""
    *lead, n, m = shape
    labels = None
    if mask is not None:
        mask = to_library(check_mask(mask, shape), xp, device, xp.bool)
    if exclude is not None:
        sides = []
        for position, (codes, count) in enumerate(zip(_codes(*label_pair(exclude)), (n, m), strict=True)):
            name, codes = f"exclude[{position}]", to_library(codes, xp, device, xp.int64)
            if codes.ndim == 0 or codes.shape[-1] != count:
                raise ValueError(
                    f"{name} must hold one label for each of {count} rows, not shape {tuple(codes.shape)}"
                )
            sides.append(_broadcastable(name, codes, (*lead, count)))
        labels = sides[0], sides[1]
    return Filter(mask, labels, 0 if leave_self_out else None)


def check_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    """`mask` with as many axes as `shape`, in its own library."""
    mask = plain_array(mask, "mask")
    if dtype_name(mask.dtype) != "bool" and math.prod(mask.shape):
        raise TypeError(
            f"mask must be booleans, true where a row may be returned, not {dtype_name(mask.dtype)}"
        )
    return _broadcastable("mask", mask, shape)


def label_pair(exclude: Any) -> list[Array]:
    if not isinstance(exclude, tuple) or len(exclude) != 2:
        raise TypeError(
            f"exclude must be a tuple (query_labels, corpus_labels), not {type(exclude).__name__}; "
            "to leave out given rows, use mask="
        )
    return [_labels(side, f"exclude[{position}]") for position, side in enumerate(exclude)]


def _labels(side: Any, name: str) -> Array:
    joined = plain_array(side, name) if is_array(side) else stacked(side, name)
    return exact_labels(side) if joined is None else joined


def _broadcastable(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """`array` with as many axes as `shape`."""
    own = (1,) * (len(shape) - array.ndim) + tuple(array.shape)
    if len(own) != len(shape) or any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
        raise ValueError(f"{name} has shape {tuple(array.shape)}, which does not broadcast to {shape}")
    return namespace(array).reshape(array, own)


def _codes(*labels: Array) -> Sequence[Array]:
    """Whole numbers that are equal exactly where the labels are. A missing label equals none."""
    if all(dtype_name(side.dtype).startswith(("bool", "int", "uint")) for side in labels):
        return labels
    # A label that no query has excludes nothing, so the queries' labels are the only ones to tell apart.
    queries, corpus = _label_column(to_numpy(labels[0]).ravel()), to_numpy(labels[1]).reshape(-1)
    vocabulary, codes, contents = Vocabulary(queries.distinct()), np.empty(corpus.size, np.int64), set()
    for span in spans(corpus.size, CODED_AT_ONCE):
        part = _label_column(corpus[span])
        codes[span] = _coded(part, vocabulary)
        contents |= set() if part.is_blank() else {part.content}
    if len(contents) == 1 and not queries.is_blank() and not comparable(queries.content, *contents):
        raise TypeError(
            f"exclude has {queries.content} for the queries but {contents.pop()} for the corpus, so none "
            "would be equal; convert one of them"
        )
    own = _coded(queries, vocabulary)
    own[own == NO_CODE] = NO_CODE - 1
    return own.reshape(tuple(labels[0].shape)), codes.reshape(tuple(labels[1].shape))


def _label_column(labels: HostArray) -> Column:
    column = column_of("exclude", labels)
    if column.content == "nested values":
        raise TypeError("exclude must hold one label for each row, not a list or record")
    return column


def _coded(column: Column, vocabulary: Vocabulary) -> HostArray:
    codes = vocabulary.codes(column.pool)
    return codes if column.codes is None else np.append(codes, NO_CODE)[column.codes]


def check_filled(xp: Namespace, indices: Array, first_query: int = 0) -> None:
    if in_transform():
        # Under vmap, only the tensor that holds all of the mapped results can be looked at.
        from xpdist._autograd.recording import inspected

        inspected(lambda plain: check_filled(xp, plain, first_query), indices)
        return
    (short,) = xp.nonzero(xp.reshape(indices[..., -1] < 0, (-1,)))
    if short.shape[0]:
        first, k = int(short[0]), indices.shape[-1]
        left = int(xp.count_nonzero(xp.reshape(indices, (-1, k))[first, :] >= 0))
        query = first_query + first % indices.shape[-2]
        raise ValueError(
            f"k={k} is more than the {left} rows that the filters leave for query {query}; "
            "lower k, or pass pad=True to fill with index -1 and NaN"
        )
