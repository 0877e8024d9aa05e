"""Finding labels and levels in arrays of numbers, in any library and without waiting for a GPU.

One sorted array serves all the columns, so the number of operations does not grow with them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    Precision,
    contiguous,
    device_of,
    dtype_name,
    is_cheap_to_read,
    namespace,
    to_library,
    to_numpy,
)
from xpdist._inputs.labels import HostArray, as_floats
from xpdist._inputs.offsets import LONG_INTEGERS
from xpdist._measures.gower.schema import Schema


def are_own_codes(labels: HostArray, dtype: Precision) -> bool:
    """Whether `dtype` holds each label, and the whole numbers next to it."""
    floats = labels.astype(dtype)
    return not ((np.abs(floats - labels) > 0) | (np.abs(floats) > 1 / np.finfo(dtype).eps)).any()


def own_codes(values: Array, dtype: Precision) -> Array:
    """`values` in `dtype`, beside labels that `are_own_codes`. What it would round becomes infinity."""
    xp = namespace(values)
    floats = xp.astype(values, getattr(xp, dtype))
    return xp.where(xp.abs(xp.astype(floats, values.dtype) - values) > 0, math.inf, floats)


def known_labels(parts: Iterable[Array]) -> Array:
    """The values of all `parts` in ascending order, and at least one. They repeat only on a GPU."""
    found = []
    for part in parts:
        xp = namespace(part)
        found.append(np.unique(to_numpy(part)) if is_cheap_to_read(part) else xp.reshape(part, (-1,)))
    xp = namespace(found[0])
    labels = xp.concat([*found, xp.zeros(1, dtype=found[0].dtype, device=device_of(found[0]))])
    # Libraries differ in where a search expects NaN.
    labels = xp.where(labels == labels, labels, xp.zeros_like(labels))
    return np.unique(labels) if xp is np else xp.sort(labels, stable=False)


def label_codes(known: Array, values: Array) -> Array:
    """Floats that are equal where `values` are. NaN stays, and what is not `known` becomes infinity."""
    home, device = namespace(values), device_of(values)
    xp, values = namespace(known), to_library(values, namespace(known), device_of(known))
    sought, exact = _converted(values, known.dtype)
    places, found = _search(known, sought)
    codes = xp.where(found & exact, as_floats(xp, places, known.shape[0]), math.inf)
    return to_library(xp.where(values == values, codes, math.nan), home, device)


def level_ranks(schema: Schema, values: Array) -> Array:
    """The ranks of the `ranked` columns. NaN stays, and what is not a level becomes infinity."""
    xp, dtype = namespace(values), dtype_name(values.dtype)
    if runs := schema.constants.kept("runs", lambda: _runs(schema)):
        floats = xp.astype(values, xp.float32 if dtype == "float32" else xp.float64, copy=False)
        first, last = (schema.constants.beside(floats, ends, dtype_name(floats.dtype)) for ends in runs)
        nearest = xp.minimum(xp.maximum(xp.floor(floats), first), last)
        return xp.where(xp.abs(floats - nearest) > 0, math.inf, floats - first)
    known, ranks, starts = schema.constants.sent(
        xp, device_of(values), ("levels", dtype), lambda: _level_table(schema, np.dtype(dtype))
    )
    places, found = _search(known, values)
    taken = xp.reshape(xp.take(ranks, xp.reshape(places + starts, (-1,))), values.shape)
    return xp.where(values == values, xp.where(found, taken, math.inf), math.nan)


def _runs(schema: Schema) -> list[tuple[float, ...]]:
    """If the levels of every column count up in ones, so that no search is needed, their firsts and lasts."""
    ends = []
    for place in schema.ranked:
        levels = schema.counted[place].levels
        assert levels is not None
        labels = levels.labels
        if (
            labels.dtype.kind not in "if"
            or labels[0] % 1
            or max(abs(labels)) > 2**23
            or any(np.diff(labels) != 1)
        ):
            return []
        ends.append((float(labels[0]), float(labels[-1])))
    return list(zip(*ends, strict=True))


def _level_table(schema: Schema, dtype: np.dtype[np.generic]) -> list[HostArray]:
    """The levels that `dtype` can hold, the rank of each in each column, and where each column's start."""
    columns = []
    for place in schema.ranked:
        levels = schema.counted[place].levels
        assert levels is not None
        given = enumerate(levels.labels.tolist() if levels.labels.dtype.kind not in "mM" else [])
        columns.append({dtype.type(level): rank for rank, level in given if _holds(dtype, level)})
    known = np.unique(np.array([0, *(level for column in columns for level in column)], dtype=dtype))
    ranks = np.array([[column.get(level, math.inf) for level in known] for column in columns], dtype=float)
    return [known, ranks.ravel(), np.arange(len(columns)) * len(known)]


def _holds(dtype: np.dtype[Any], level: Any) -> bool:
    if not hasattr(level, "as_integer_ratio"):
        return False
    if dtype.kind == "f":
        return isinstance(level, float) or float(dtype.type(level)) == level
    return level % 1 == 0 and np.iinfo(dtype.name).min <= level <= np.iinfo(dtype.name).max


def _search(known: Array, values: Array) -> tuple[Array, Array]:
    xp = namespace(known)
    flat = contiguous(xp.reshape(values, (-1,)))
    places = xp.searchsorted(known, flat) % known.shape[0]
    return xp.reshape(places, values.shape), xp.reshape(xp.take(known, places) == flat, values.shape)


def _converted(values: Array, dtype: object) -> tuple[Array, Array | bool]:
    """`values` in `dtype`, and whether that left each as it was."""
    if values.dtype == dtype:
        return values, True
    xp = namespace(values)
    converted = xp.astype(values, dtype)
    exact = (xp.astype(converted, values.dtype) == values) & ((converted < 0) == (values < 0))
    for floats, whole in ((values, converted), (converted, values)):
        if dtype_name(whole.dtype) in LONG_INTEGERS and dtype_name(floats.dtype) not in LONG_INTEGERS:
            # Converting a float beyond the greatest integer may give that integer, and so come back equal.
            exact = exact & (floats < float(xp.iinfo(whole.dtype).max))
    return converted, exact
