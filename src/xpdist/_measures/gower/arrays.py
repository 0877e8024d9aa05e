"""Encoding arrays of numbers in their own library, with a few operations on all columns at once.

On the host, a value that has no meaning raises. Elsewhere it becomes infinity, and its distances NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    Precision,
    contiguous,
    detached,
    device_of,
    dtype_name,
    is_cheap_to_read,
    namespace,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._inputs.joining import converted
from xpdist._inputs.labels import HostArray, Vocabulary, as_floats
from xpdist._inputs.offsets import LONG_INTEGERS, offsets, two_floats
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import stored_values
from xpdist._inputs.windows import windows
from xpdist._measures.gower.formula import Rescaling, log_ratio
from xpdist._measures.gower.schema import Schema


def _values(schema: Schema, rows: Rows) -> Array:
    """The columns that count, in a dtype that every library can sort and compare."""
    values = stored_values(rows)
    if not is_float(values) and is_cheap_to_read(values):
        values = to_numpy(values)
    xp, name = namespace(values), dtype_name(values.dtype)
    if name not in ("float32", "float64", "longdouble", *LONG_INTEGERS):
        values = xp.astype(values, xp.float32 if rows.precision == "float32" else xp.float64)
    return schema.constants.columns(values, schema.places)


def is_float(values: Array) -> bool:
    return "float" in (name := dtype_name(values.dtype)) or name == "longdouble"


def flat_values(schema: Schema, rows: Rows) -> Array:
    """The columns that count, with the rows of all batches together and with no gradient."""
    values = detached(_values(schema, rows))
    values = to_numpy(values) if is_cheap_to_read(values) else values
    return namespace(values).reshape(values, (math.prod(rows.shape[:-1]), len(schema.places)))


class ArrayEncoder:
    """Encodes arrays to be compared with `corpus`. Labels need a `code` only if `dtype` may round them."""

    def __init__(
        self, schema: Schema, scaling: Rescaling, dtype: Precision, corpus: Rows, code: bool
    ) -> None:
        self.schema, self.dtype, self.corpus, attributes = schema, dtype, corpus, schema.counted
        self.labelled = [place for place, attribute in enumerate(attributes) if attribute.by_label]
        self.coded = self.labelled if code else []
        self.positive = [place for place, attribute in enumerate(attributes) if attribute.kind == "log"]
        self.logs = [place for place in self.positive if not attributes[place].by_label]
        self.moved = [place for place in scaling.moves if attributes[place].kind != "log"]
        self._moves = tuple((*two_floats(scaling.moves[p][0]), scaling.moves[p][1]) for p in self.moved)
        self._origins = tuple(scaling.moves[place][0] for place in self.logs)
        self.plain = not (self.coded or self.logs or self.moved or schema.ranked)

    def is_ready(self, rows: Rows) -> bool:
        whole = len(self.schema.places) == rows.width
        return self.plain and whole and rows.is_numbers(self.dtype) and not tracks_gradient(rows.storage)

    def __call__(self, rows: Rows) -> Array:
        values, constants = _values(self.schema, rows), self.schema.constants
        xp = namespace(values)
        if is_cheap_to_read(values):
            self._check(rows, to_numpy(values))
        result = xp.astype(values, getattr(xp, self.dtype), copy=False)
        groups: list[tuple[list[int], Callable[[Array], Array]]] = [
            (self.moved, self._moved),
            (self.logs, self._logs),
            (self.schema.ranked, lambda part: self._ranks(rows, detached(part))),
            (self.coded, lambda part: self._labels(detached(part))),
        ]
        if self.labelled and not self.coded and tracks_gradient(values):
            # The steep slope of a label would turn its gradient of 0 into NaN.
            groups.append((self.labelled, detached))
        if groups := [(places, encode) for places, encode in groups if places]:
            parts = [xp.astype(encode(constants.columns(values, at)), result.dtype) for at, encode in groups]
            changed, width = np.concatenate([places for places, _ in groups]), len(self.schema.places)
            order = np.arange(width)
            order[changed] = width + np.arange(len(changed))
            result = constants.columns(xp.concat([result, *parts], axis=-1), order.tolist())
        return contiguous(to_library(result, rows.xp, rows.device))

    def vocabularies(self) -> list[Vocabulary | None]:
        """With these, a table is encoded to match."""
        known = Vocabulary(to_numpy(self._known)) if self.coded and self._known is not None else None
        return [known if attribute.by_label else None for attribute in self.schema.counted]

    def _check(self, rows: Rows, values: HostArray) -> None:
        # These two reductions pass over NaN, and need no memory.
        ends = (ufunc.reduce(values, axis=None, initial=0) for ufunc in (np.fmin, np.fmax))
        if any(map(np.isinf, ends)) or (self.positive and (values[..., self.positive] <= 0).any()):
            self.schema.checked(rows)

    def _ranks(self, rows: Rows, values: Array) -> Array:
        ranks = level_ranks(self.schema, values)
        if is_cheap_to_read(ranks) and np.isinf(to_numpy(ranks)).any():
            self.schema.checked(rows)
        return ranks

    def _moved(self, values: Array) -> Array:
        table = self.schema.constants.beside(values, self._moves)
        return offsets(namespace(values), values, table[:, 0], table[:, 1]) * table[:, 2]

    def _logs(self, values: Array) -> Array:
        xp = namespace(values)
        origin = self.schema.constants.beside(values, self._origins)
        values = xp.astype(values, xp.float64)
        # The logarithm never sees a missing value, whose gradient it would turn into NaN.
        positive = values > 0
        logs = log_ratio(xp, xp.where(positive, values, origin), origin)
        return xp.where(positive, logs, xp.where(xp.isnan(values), detached(values), math.inf))

    def _labels(self, values: Array) -> Array:
        return _own_codes(values, self.dtype) if self._known is None else _label_codes(self._known, values)

    @cached_property
    def _known(self) -> Array | None:
        """The sorted labels of all the corpus's columns, unless they are seen to be their own codes."""

        def parts() -> Iterable[Array]:
            flats = (flat_values(self.schema, part) for part in windows(self.corpus))
            return (self.schema.constants.columns(flat, self.coded) for flat in flats)

        on_host = is_cheap_to_read(self.corpus.storage)
        if on_host and not any(np.isinf(_own_codes(part, self.dtype)).any() for part in parts()):
            return None
        # Dropping repeats would wait for a GPU. The zero keeps the result from being empty.
        found = [np.unique(part) if on_host else namespace(part).reshape(part, (-1,)) for part in parts()]
        xp = namespace(found[0])
        labels = xp.concat([*found, xp.zeros(1, dtype=found[0].dtype, device=device_of(found[0]))])
        # Libraries differ in where a search expects NaN.
        labels = xp.where(labels == labels, labels, xp.zeros_like(labels))
        return np.unique(labels) if xp is np else xp.sort(labels, stable=False)


def _own_codes(values: Array, dtype: Precision) -> Array:
    """`values` in `dtype`, with infinity where that cannot hold a label and the whole numbers next to it."""
    xp = namespace(values)
    floats, exact = converted(values, getattr(xp, dtype))
    fits = exact & (xp.abs(floats) <= 1 / float(np.finfo(dtype).eps))
    return xp.where(fits | xp.isnan(floats), floats, math.inf)


def _label_codes(known: Array, values: Array) -> Array:
    """Floats that are equal where `values` are. NaN stays, and what is not `known` becomes infinity."""
    home, device = namespace(values), device_of(values)
    xp, values = namespace(known), to_library(values, namespace(known), device_of(known))
    sought, exact = converted(values, known.dtype)
    places, found = _search(known, sought)
    codes = xp.where(found & exact, as_floats(xp, places, known.shape[0]), math.inf)
    return to_library(xp.where(values == values, codes, math.nan), home, device)


def level_ranks(schema: Schema, values: Array) -> Array:
    """The ranks in the `ranked` columns. NaN stays, and what is not a level becomes infinity."""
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
    """The first and the last levels, if those of every column count up in ones, so that none is searched."""
    for own in schema.levels:
        if own.dtype.kind not in "if" or own[0] % 1 or max(abs(own)) > 2**23 or any(np.diff(own) != 1):
            return []
    return [tuple(float(own[end]) for own in schema.levels) for end in (0, -1)]


def _level_table(schema: Schema, dtype: np.dtype[np.generic]) -> list[HostArray]:
    """The levels that `dtype` can hold, the rank of each in each column, and where each column's start."""
    columns = []
    for levels in schema.levels:
        given = enumerate(levels.tolist() if levels.dtype.kind not in "mM" else [])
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
    """The position of each value in the sorted `known`, and whether it is there."""
    xp = namespace(known)
    flat = contiguous(xp.reshape(values, (-1,)))
    places = xp.searchsorted(known, flat) % known.shape[0]
    return xp.reshape(places, values.shape), xp.reshape(xp.take(known, places) == flat, values.shape)
