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
from xpdist._engines.pairs import Filter
from xpdist._inputs.columns import column_of
from xpdist._inputs.labels import NO_CODE, Vocabulary, exact_labels
from xpdist._inputs.plain import plain_array
from xpdist._run.call import as_batches


def read_filter(
    xp: Namespace, device: Device, shape: tuple[int, ...], mask: Any, exclude: Any, leave_self_out: bool
) -> Filter:
    """The filter of a search whose matrix would have `shape`."""
    *lead, n, m = shape
    labels = None
    if mask is not None:
        mask = as_batches(xp, to_library(check_mask(mask, shape), xp, device, xp.bool), tuple(lead))
    if exclude is not None:
        sides = []
        for position, (codes, count) in enumerate(zip(_codes(*label_pair(exclude)), (n, m), strict=True)):
            name, codes = f"exclude[{position}]", to_library(codes, xp, device, xp.int64)
            if codes.ndim == 0 or codes.shape[-1] != count:
                raise ValueError(
                    f"{name} must hold one label for each of {count} rows, not shape {tuple(codes.shape)}"
                )
            sides.append(as_batches(xp, _broadcastable(name, codes, (*lead, count)), tuple(lead), trailing=1))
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
    return [
        plain_array(side, f"exclude[{position}]") if is_array(side) else exact_labels(side)
        for position, side in enumerate(exclude)
    ]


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
    queries, corpus = columns = [column_of("exclude", to_numpy(side).ravel()) for side in labels]
    if "nested values" in (queries.content, corpus.content):
        raise TypeError("exclude must hold one label for each row, not a list or record")
    if not queries.can_match(corpus):
        raise TypeError(
            f"exclude has {queries.content} for the queries but {corpus.content} for the corpus, so none "
            "would be equal; convert one of them"
        )
    vocabulary, codes = Vocabulary(corpus.distinct()), []
    for side, column, unmatched in zip(labels, columns, (NO_CODE - 1, NO_CODE), strict=True):
        own = vocabulary.codes(column.pool)
        own = own if column.codes is None else np.append(own, NO_CODE)[column.codes]
        codes.append(np.where(own == NO_CODE, unmatched, own).reshape(tuple(side.shape)))
    return codes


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
