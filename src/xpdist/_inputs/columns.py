"""One column of a table, on the host and in one form, whichever library it came from."""

from __future__ import annotations

import datetime as dt
import math
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from xpdist._base.pickling import picklable
from xpdist._inputs.labels import NO_CODE, HostArray, factorize
from xpdist._inputs.offsets import Exact, fraction, offsets, two_floats

Content: TypeAlias = Literal[
    "numbers",
    "booleans",
    "text",
    "bytes",
    "dates",
    "dates with a time zone",
    "times of day",
    "durations",
    "mixed values",
    "nested values",
    "nothing",
]

TEMPORAL: tuple[Content, ...] = ("dates", "dates with a time zone", "times of day", "durations")
NUMBERS: tuple[Content, ...] = ("numbers", "booleans")
MAY_BE_SPELLED: tuple[Content, ...] = ("text", "bytes", "mixed values")
_OF_KIND: dict[str, Content] = {"b": "booleans", "M": "dates", "m": "durations"}
_OF_KIND |= dict.fromkeys("iuf", "numbers")


@picklable("Index.column")
@dataclass(frozen=True, eq=False)
class Column:
    """The value in row i is ``pool[codes[i]]``, so that work on labels is done once a label."""

    name: Hashable
    content: Content
    pool: HostArray
    """Values that all occur. Objects are distinct, times are in us or ns, and only floats may be missing."""
    codes: HostArray | None = None
    """`NO_CODE` where a value is missing. Without codes, the pool is the column."""
    categorical: bool = False
    levels: HostArray | None = None
    """All the categories in their order, if they are ordered."""

    def __len__(self) -> int:
        return len(self.pool if self.codes is None else self.codes)

    def present(self) -> HostArray:
        """The values that occur, perhaps with repeats."""
        return self.pool[self.pool == self.pool] if self.pool.dtype.kind == "f" else self.pool

    def distinct(self) -> HostArray:
        return self.pool if self.pool.dtype == object else np.unique(self.present())

    def is_blank(self) -> bool:
        """Whether every value is missing, so that the column's type says nothing."""
        return not len(self.pool) or bool(self.pool[0] != self.pool[0] and np.isnan(self.pool).all())

    def per_row_codes(self, codes: HostArray) -> HostArray:
        """Codes for the entries of the pool as codes for the rows."""
        return codes if self.codes is None else np.append(codes, NO_CODE)[self.codes]

    def per_row(self, results: HostArray) -> HostArray:
        """Floats for the entries of the pool as floats for the rows, with NaN where a value is missing."""
        if self.pool.dtype.kind == "f":
            results = np.where(np.isnan(self.pool), np.nan, results)
        return results if self.codes is None else np.append(results, np.nan)[self.codes]

    def floats(self, origin: Exact = 0) -> HostArray:
        """Numbers, or times in microseconds, less `origin`. Missing values are NaN."""
        pool = self.pool
        if pool.dtype == object:
            exact = [fraction(value) - fraction(origin) for value in pool] if origin else pool
            values = np.asarray(exact, dtype=np.float64)
        elif pool.dtype.kind in "mM":
            whole, part = np.divmod(pool.view(np.int64), _ticks_per_microsecond(pool))
            values = offsets(np, whole, *two_floats(origin)) + part / _ticks_per_microsecond(pool)
        else:
            values = offsets(np, pool, *two_floats(origin)) if origin else np.asarray(pool, dtype=np.float64)
        return values if self.codes is None else self.per_row(values)

    def bounds(self) -> tuple[Exact, Exact]:
        """The least and the greatest of `floats`, unrounded. The column must not be blank."""
        low, high = np.fmin.reduce(self.pool), np.fmax.reduce(self.pool)
        if self.pool.dtype.kind in "mM":
            tick = fraction(1) / _ticks_per_microsecond(self.pool)
            return int(low.astype(np.int64)) * tick, int(high.astype(np.int64)) * tick
        return _exact(low), _exact(high)

    def window(self, rows: slice | HostArray) -> Column:
        if self.codes is None:
            return replace(self, pool=self.pool[rows])
        return self.recoded(self.codes[rows])

    def recoded(self, codes: HostArray) -> Column:
        """The column that `codes` pick from this one's pool."""
        used = np.zeros(len(self.pool) + 1, dtype=bool)
        used[codes] = True
        if used[:-1].all():
            return replace(self, codes=codes)
        renumbered = np.append(np.cumsum(used[:-1]) - 1, NO_CODE)
        return replace(self, pool=self.pool[used[:-1]], codes=renumbered[codes])

    def joined(self, later: Sequence[Column] = ()) -> Column:
        """A copy, followed by columns whose pools have the same dtype."""
        parts = [self, *later]
        pool = np.concatenate([part.pool for part in parts])
        if all(part.codes is None for part in parts):
            return replace(self, pool=pool)
        places = np.arange(len(pool))
        if later and pool.dtype == object:
            places, pool = factorize(pool)
        own = np.split(places, np.cumsum([len(part.pool) for part in parts[:-1]], dtype=np.int64))
        codes = [part.per_row_codes(new) for part, new in zip(parts, own, strict=True)]
        return replace(self, pool=pool, codes=np.concatenate(codes))


def column_of(name: Hashable, values: HostArray, missing: HostArray | None = None) -> Column:
    """A column from a 1-D array of any dtype. If `missing` marks rows, `values` holds only the others."""
    content = _OF_KIND.get(values.dtype.kind)
    if missing is not None:
        column = column_of(name, values)
        codes = np.full(len(missing), NO_CODE, dtype=np.int64)
        codes[~missing] = np.arange(len(values)) if column.codes is None else column.codes
        return replace(column, codes=codes)
    if content in TEMPORAL:
        if (absent := np.isnat(values)).any():
            return column_of(name, values[~absent], absent)
        return Column(name, content, _in_microseconds(values))
    if content is not None:
        return Column(name, content, values)
    try:
        codes, labels = factorize(values)
    except TypeError:
        return blank_column(name, len(values), "nested values")
    return Column(name, *_typed(labels.astype(object, copy=False)), codes)


def comparable(first: Content, second: Content) -> bool:
    """Whether a value of one could equal a value of the other."""
    both = {first, second}
    return len(both) == 1 or both == set(NUMBERS) or bool(both & {"nothing", "mixed values"})


def listed(name: Hashable, values: Sequence[Any]) -> Column:
    """A column of Python values, each taken as it is."""
    return column_of(name, np.fromiter(values, dtype=object, count=len(values)))


def blank_column(name: Hashable, count: int, content: Content = "nothing") -> Column:
    """A column with no values. One also stands for lists or records, which a measure can only ignore."""
    return Column(name, content, np.empty(0, dtype=object), np.full(count, NO_CODE))


def _ticks_per_microsecond(times: HostArray) -> int:
    return 1000 if np.datetime_data(times.dtype)[0] == "ns" else 1


def _in_microseconds(times: HostArray) -> HostArray:
    """Floats hold microseconds exactly for centuries, so a finer unit stays only where it is needed."""
    coarse = times.astype(f"{times.dtype.kind}8[us]", copy=False)
    finer = np.datetime_data(times.dtype)[0] in ("ns", "ps", "fs", "as") and (coarse != times).any()
    return times.astype(f"{times.dtype.kind}8[ns]", copy=False) if finer else coarse


def _exact(number: Any) -> Exact:
    if isinstance(number, numbers.Integral | np.bool_):
        return int(number)
    is_float = isinstance(number, float | np.floating) or math.isinf(number)
    return float(number) if is_float else fraction(number)


def _typed(labels: HostArray) -> tuple[Content, HostArray]:
    """What distinct objects are, and the same in a dtype of their own if one holds them exactly."""
    types = set(map(type, labels))

    def all_are(*bases: Any) -> bool:
        return all(issubclass(kind, bases) for kind in types)

    def each(convert: Callable[[Any], Any]) -> HostArray:
        return _in_microseconds(np.array([convert(label) for label in labels]))

    if not types:
        return "nothing", labels
    if all_are(str):
        return "text", labels
    if all_are(bytes):
        return "bytes", labels
    if all_are(bool, np.bool_):
        return "booleans", labels.astype(bool)
    if all_are(dt.timedelta, np.timedelta64):
        return "durations", each(_duration)
    if all_are(numbers.Real, np.bool_, getattr(sys.modules.get("decimal"), "Decimal", float)):
        return "numbers", _narrowest(labels, whole=all_are(numbers.Integral, np.bool_))
    if all_are(dt.date, np.datetime64, dt.time):
        zoned = {getattr(label, "tzinfo", None) is not None for label in labels}
        if all_are(dt.time) and zoned == {False}:
            day = dt.datetime.min
            return "times of day", each(lambda time: np.timedelta64(dt.datetime.combine(day, time) - day))
        if all_are(dt.date, np.datetime64) and len(zoned) == 1:
            return "dates with a time zone" if zoned.pop() else "dates", each(_instant)
    return "mixed values", labels


def _narrowest(labels: HostArray, whole: bool) -> HostArray:
    plain = [label.item() if isinstance(label, np.generic) else label for label in labels]
    try:
        typed = np.array(plain, dtype=np.int64 if whole else np.float64)
    except OverflowError:
        return np.array(plain, dtype=object)
    return typed if typed.tolist() == plain else np.array(plain, dtype=object)


def _duration(value: Any) -> Any:
    return value.to_timedelta64() if hasattr(value, "to_timedelta64") else np.timedelta64(value)


def _instant(value: Any) -> Any:
    if hasattr(value, "to_datetime64"):
        return value.to_datetime64()
    zoned = getattr(value, "tzinfo", None) is not None
    return np.datetime64(value.astimezone(dt.UTC).replace(tzinfo=None) if zoned else value)
