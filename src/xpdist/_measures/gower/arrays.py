"""Fitting and encoding arrays of numbers in their own library, with a few operations on all columns at once.

On the host, a value that has no meaning raises. Elsewhere it becomes infinity, and its distances NaN.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce

import numpy as np

from xpdist._base.arrays import (
    Array,
    Precision,
    contiguous,
    detached,
    dtype_name,
    is_cheap_to_read,
    namespace,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._inputs.labels import HostArray, Vocabulary
from xpdist._inputs.offsets import LONG_INTEGERS, Exact, offsets, two_floats
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.windows import window_rows, windows
from xpdist._measures.gower.layout import Scale, log_ratio
from xpdist._measures.gower.lookup import are_own_codes, known_labels, label_codes, level_ranks, own_codes
from xpdist._measures.gower.schema import Schema


def fits_in(rows: Rows, dtype: Precision) -> bool:
    """Whether `dtype` holds every value that the type of `rows` allows."""
    if dtype == "float32" or rows.precision == "float32":
        return rows.precision == "float32"
    return dtype_name(rows.storage.dtype) not in {*LONG_INTEGERS, "longdouble"}


def values_of(schema: Schema, rows: Rows) -> Array:
    """The columns that count, in a dtype that every library can sort and compare."""
    values = rows.storage if isinstance(rows, ArrayRows) else rows.present()
    if not _is_float(values) and is_cheap_to_read(values):
        values = to_numpy(values)
    xp, name = namespace(values), dtype_name(values.dtype)
    if name not in ("float32", "float64", "longdouble", *LONG_INTEGERS):
        values = xp.astype(values, xp.float32 if rows.precision == "float32" else xp.float64)
    return schema.constants.columns(values, schema.places)


def _is_float(values: Array) -> bool:
    return "float" in (name := dtype_name(values.dtype)) or name == "longdouble"


def array_bounds(schema: Schema, operands: Sequence[Rows]) -> Iterator[list[tuple[Exact, Exact]]]:
    """For each column that counts, its least and greatest value in each operand that has any."""
    filled = [rows for rows in operands if math.prod(rows.shape) and schema.counted]
    groups: list[Iterable[Array]] = [(_flat(schema, part) for part in windows(rows)) for rows in filled]
    alike = len(filled) > 1 and len({rows.storage.dtype for rows in filled}) == 1
    if alike and sum(rows.count for rows in filled) <= window_rows(filled[0]):
        # For so few rows, copying costs less than the launches that it saves.
        flats = [_flat(schema, rows) for rows in filled]
        groups = [[namespace(flats[0]).concat(flats)]]
    elif alike:
        # One survey is one transfer, so that a GPU is waited for once.
        groups = [itertools.chain(*groups)]
    surveys = [to_numpy(reduce(_merged, (_survey(schema, flat) for flat in group))) for group in groups]
    logs = [place for place, attribute in enumerate(schema.counted) if attribute.kind == "log"]
    for low, high, *stray in surveys:
        if np.any(stray) or (low == -math.inf).any() or (high == math.inf).any() or (low[logs] <= 0).any():
            for rows in filled:
                schema.checked(rows)
    ends = [(survey[:2].astype(float) if _is_float(survey) else survey[:2]).tolist() for survey in surveys]
    for place in range(len(schema.counted)):
        yield [(lows[place], highs[place]) for lows, highs in ends if lows[place] <= highs[place]]


def _merged(first: Array, second: Array) -> Array:
    """The survey of the rows of two surveys: the lesser of their first rows, and the greater of the rest."""
    xp = namespace(first)
    beyond = xp.concat([second[:1, :] < first[:1, :], second[1:, :] > first[1:, :]])
    return xp.where(beyond | (first != first), second, first)


def _flat(schema: Schema, rows: Rows) -> Array:
    values = detached(values_of(schema, rows))
    values = to_numpy(values) if is_cheap_to_read(values) else values
    return namespace(values).reshape(values, (math.prod(rows.shape[:-1]), len(schema.places)))


def _survey(schema: Schema, values: Array) -> Array:
    """As rows: each column's minimum and maximum and, if there are levels, whether any value strays."""
    xp, (low, high) = namespace(values), _ends(values)
    if not schema.ranked:
        return xp.stack([low, high])
    ranks = level_ranks(schema, schema.constants.columns(values, schema.ranked))
    return xp.stack([low, high, xp.astype(xp.broadcast_to(xp.any(xp.isinf(ranks)), low.shape), low.dtype)])


def _ends(values: Array) -> tuple[Array, Array]:
    """The least and greatest of each column. Where it has no value, ``low <= high`` is false."""
    xp = namespace(values)
    if not _is_float(values):
        return xp.min(values, axis=0), xp.max(values, axis=0)
    if xp is np:
        return _fold_columns(np.fmin, values), _fold_columns(np.fmax, values)
    missing = xp.isnan(values)
    low = xp.min(xp.where(missing, math.inf, values), axis=0)
    return low, xp.max(xp.where(missing, -math.inf, values), axis=0)


def extremes(rows: Rows) -> Rows:
    """At most two rows on the host whose columns have the same ranges as those of `rows`, a plain table."""
    values = rows.storage if isinstance(rows, ArrayRows) else rows.present()
    if not math.prod(rows.shape):
        return ArrayRows(to_numpy(values), rows.name)
    ends = np.stack([to_numpy(end) for end in _ends(values)])
    return ArrayRows(np.where(ends[0] <= ends[1], ends, np.nan) if _is_float(ends) else ends, rows.name)


def _fold_columns(fold: np.ufunc, values: HostArray) -> HostArray:
    # NumPy is slow down short rows, so many are first laid end to end.
    count, width = values.shape
    run = max(min(1024 // width, count), 1)
    whole = count - count % run
    wide = fold.reduce(values[:whole].reshape(-1, run * width), axis=0).reshape(run, width)
    return fold.reduce(np.concatenate([wide, values[whole:]]), axis=0)


class ArrayEncoder:
    """Encodes arrays to be compared with `corpus`. Labels need codes only if `dtype` cannot hold them."""

    def __init__(
        self, schema: Schema, scales: Sequence[Scale], dtype: Precision, corpus: Rows, code_labels: bool
    ) -> None:
        self.schema, self.scales, self.dtype, self.corpus = schema, scales, dtype, corpus
        attributes = list(enumerate(schema.counted))
        self.labelled = [place for place, attribute in attributes if attribute.by_label]
        self.coded = self.labelled if code_labels else []
        self.logs = [place for place, a in attributes if a.kind == "log" and not a.by_label]
        self.positive = [place for place, attribute in attributes if attribute.kind == "log"]
        self.moved = [
            p for p, a in attributes if a.kind != "log" and (scales[p].origin or scales[p].unit != 1)
        ]
        self._moves = tuple((*two_floats(scales[p].origin), scales[p].unit) for p in self.moved)
        self._origins = tuple(float(scales[place].origin) for place in self.logs)
        self.plain = not (self.coded or self.logs or self.moved or schema.ranked)

    def is_ready(self, rows: Rows) -> bool:
        whole = len(self.scales) == rows.width
        return self.plain and whole and rows.is_numbers(self.dtype) and not tracks_gradient(rows.storage)

    def __call__(self, rows: Rows) -> Array:
        values, constants = values_of(self.schema, rows), self.schema.constants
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
            parts = [
                xp.astype(encode(constants.columns(values, places)), result.dtype)
                for places, encode in groups
            ]
            changed, width = np.concatenate([places for places, _ in groups]), len(self.scales)
            order = np.arange(width)
            order[changed] = width + np.arange(len(changed))
            result = constants.columns(xp.concat([result, *parts], axis=-1), order.tolist())
        return contiguous(to_library(result, rows.xp, rows.device))

    def vocabularies(self) -> list[Vocabulary | None]:
        """With these, a table is encoded to match."""
        known = Vocabulary(to_numpy(self._known)) if self.coded and self._known is not None else None
        return [known if attribute.by_label else None for attribute in self.schema.counted]

    def _check(self, rows: Rows, values: HostArray) -> None:
        # These two folds pass over NaN, and need no memory.
        ends = (fold.reduce(values, axis=None, initial=0) for fold in (np.fmin, np.fmax))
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
        return own_codes(values, self.dtype) if self._known is None else label_codes(self._known, values)

    @cached_property
    def _known(self) -> Array | None:
        """The labels of the corpus, unless they are seen to need no codes."""

        def parts() -> Iterable[Array]:
            flats = (_flat(self.schema, part) for part in windows(self.corpus))
            return (self.schema.constants.columns(flat, self.coded) for flat in flats)

        if is_cheap_to_read(self.corpus.storage) and all(are_own_codes(part, self.dtype) for part in parts()):
            return None
        return known_labels(parts())
