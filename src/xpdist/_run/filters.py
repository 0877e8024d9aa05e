"""Reading the `mask` and `exclude` arguments of a search."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    device_of,
    dtype_name,
    in_transform,
    is_array,
    namespace,
    to_library,
    to_numpy,
)
from xpdist._base.spans import spans
from xpdist._engines.pairs import Filter, Shape
from xpdist._inputs.columns import Column, column_of, comparable
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary, exact_labels
from xpdist._inputs.plain import plain_array, stacked
from xpdist._run.batches import repeated_bytes

# Labels are coded this many at a time, as coding takes far more memory than the codes do.
CODED_AT_ONCE = 2**12


Coder = Callable[[Array], Array]
"""Turns some of the corpus's labels into int64 codes."""


def read_filter(
    xp: Namespace, device: Device, shape: tuple[int, ...], mask: Any, exclude: Any, leave_self_out: bool
) -> tuple[Filter, Coder | None]:
    """The filter of a search whose matrix would have `shape`. Its arrays keep their leading axes.

    If there is a coder, the corpus's labels are still the user's own, to be coded a block at a time.
    """
    (*lead, n, m), diagonal = shape, 0 if leave_self_out else None
    if mask is not None:
        mask = to_library(check_mask(mask, shape), xp, device, xp.bool)
    if exclude is None:
        return Filter(mask, None, diagonal), None
    sides = label_pair(exclude)
    for position, count in enumerate((n, m)):
        name, labels = f"exclude[{position}]", sides[position]
        if labels.ndim == 0 or labels.shape[-1] != count:
            raise ValueError(
                f"{name} must hold one label for each of {count} rows, not shape {tuple(labels.shape)}"
            )
        sides[position] = _broadcastable(name, labels, (*lead, count))

    def placed(codes: Array) -> Array:
        return to_library(codes, xp, device, xp.int64)

    queries, corpus = sides
    if all(dtype_name(side.dtype).startswith(("bool", "int", "uint")) for side in sides):
        is_ready = namespace(corpus) is xp and corpus.dtype == xp.int64 and device_of(corpus) == device
        return Filter(mask, (placed(queries), corpus), diagonal), None if is_ready else placed
    codes, code = _coder(to_numpy(queries), corpus := to_numpy(corpus))
    return Filter(mask, (placed(codes), corpus), diagonal), lambda labels: placed(code(labels))


def filter_bytes(allow: Filter, coder: Coder | None, block: Shape, room: int) -> int:
    """The share of `room` that coding a filter's labels takes, or broadcasting it to a `block` of batches."""
    most = 8 * math.prod(allow.labels[1].shape) if coder and allow.labels else 0
    for array in allow.arrays if len(block) > 1 else ():
        own, size = array.shape[: len(block)], 8 * math.prod(array.shape[len(block) :])
        most = max(most, repeated_bytes(own, block, size, room))
    return most


def coded(allow: Filter, coder: Coder | None) -> Filter:
    if coder is None or allow.labels is None:
        return allow
    return allow._replace(labels=(allow.labels[0], coder(allow.labels[1])))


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


def _coder(queries: HostArray, corpus: HostArray) -> tuple[HostArray, Coder]:
    """The queries' codes, and a coder. Codes are equal where labels are, and a missing label equals none."""
    # A label that no query has excludes nothing, so the queries' labels are the only ones to tell apart.
    asked, contents = _label_column(queries.ravel()), set()
    for _, part in _columns(corpus):
        contents |= set() if part.is_blank() else {part.content}
        if asked.is_blank() or len(contents) > 1 or any(comparable(asked.content, each) for each in contents):
            break
    else:
        if contents:
            raise TypeError(
                f"exclude has {asked.content} for the queries but {contents.pop()} for the corpus, so none "
                "would be equal; convert one of them"
            )
    vocabulary = Vocabulary(asked.distinct())

    def code(labels: HostArray) -> HostArray:
        codes = np.empty(labels.size, np.int64)
        for span, part in _columns(labels):
            codes[span] = _coded(part, vocabulary)
        return codes.reshape(labels.shape)

    own = _coded(asked, vocabulary)
    return np.where(own == NO_CODE, NO_CODE - 1, own).reshape(queries.shape), code


def _columns(labels: HostArray) -> Iterator[tuple[slice, Column]]:
    flat = labels.reshape(-1)
    return ((span, _label_column(flat[span])) for span in spans(flat.size, CODED_AT_ONCE))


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
