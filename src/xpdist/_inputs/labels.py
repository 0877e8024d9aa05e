"""Coding labels by value, so that 3.0 is 3, 2**53 + 1 is not 2**53, and a missing label is no label."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from xpdist._base.arrays import Array, Namespace
from xpdist._base.pickling import picklable

HostArray: TypeAlias = np.ndarray[Any, Any]

NO_CODE = -1
"""The code of a missing value, and of a label that a vocabulary lacks."""

_FLOAT32_COUNTS_TO, _FLOAT64_COUNTS_TO = 2**24, 2**53
_LEAST_FOR_TABLE = 512


def is_missing(value: Any) -> bool:
    """Whether `value` is None, or any of the NaN, NA and NaT that are not equal to themselves."""
    try:
        return value is None or not value == value  # noqa: SIM201
    except TypeError:
        return True


@picklable("Gower.missing_name")
class _MissingName(float):
    """NaN as the name of a column. Unlike a plain NaN it equals itself, so it works as a key.

    ``!=`` is left as it is for floats, because pandas recognises NaN by it.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and math.isnan(other)

    def __hash__(self) -> int:
        return hash(np.nan)


def column_name(name: Any) -> Hashable:
    """A name that can be compared, even if it is the NaN or NA of ``get_dummies(dummy_na=True)``."""
    if isinstance(name, str | int | None):
        return name
    if isinstance(name, tuple):
        return tuple(map(column_name, name))
    return _MissingName("nan") if is_missing(name) else name


def label_array(labels: Any) -> HostArray:
    """As `np.asarray`, except that numbers and NaN among strings are not turned into strings."""
    array = np.asarray(labels)
    spelled = array.dtype.kind in "US" and not isinstance(labels, np.ndarray)
    return np.asarray(labels, dtype=object) if spelled else array


def exact_labels(labels: Any) -> HostArray:
    """As `label_array`, except that a missing value among long integers does not have them rounded."""
    array = label_array(labels)
    if not may_be_rounded(array):
        return array
    to_list = getattr(labels, "to_pylist", None) or getattr(labels, "to_list", None)
    return np.asarray(to_list() if to_list else labels, dtype=object)


def may_be_rounded(array: HostArray) -> bool:
    return array.dtype == np.float64 and bool((abs(array) >= _FLOAT64_COUNTS_TO).any())


def _factorize_by_table(values: HostArray) -> tuple[HostArray, HostArray] | None:
    """As `factorize` with no sort, if the values are many, and whole numbers of a narrow range."""
    if len(values) < _LEAST_FOR_TABLE or values.dtype.kind not in "biuf":
        return None
    first = values[0].item()
    if first == first and not float(first).is_integer():
        return None
    values = np.ascontiguousarray(values)
    low, high = np.fmin.reduce(values).item(), np.fmax.reduce(values).item()
    if not (-_FLOAT64_COUNTS_TO < low <= high < _FLOAT64_COUNTS_TO and high - low < 4 * len(values)):
        return None
    # The last slot is for NaN.
    low, last = int(low), int(high) - int(low) + 1
    with np.errstate(invalid="ignore"):
        slots = values.astype(np.int64)
    if values.dtype.kind == "f" and len(odd := np.flatnonzero(slots != values)):
        if not np.isnan(values[odd]).all():
            return None
        slots[odd] = low + last
    slots -= low
    code_at = np.full(last + 1, NO_CODE, dtype=np.int64)
    code_at[slots] = 0
    code_at[last] = NO_CODE
    used = np.flatnonzero(code_at == 0)
    code_at[used] = np.arange(len(used))
    return code_at.take(slots), (used + low).astype(values.dtype)


def factorize(values: HostArray) -> tuple[HostArray, HostArray]:
    """The code of each of the 1-D `values`, and the distinct labels that the codes count."""
    if (found := _factorize_by_table(values)) is not None:
        return found
    if values.dtype.kind not in "OUST":
        present = values == values
        labels, inverse = np.unique(values[present], return_inverse=True)
        codes = np.full(len(values), NO_CODE, dtype=np.int64)
        codes[present] = inverse
        return codes, labels
    # One pass through a dictionary, all of it in C, gives each value the place of its first occurrence.
    places: dict[Any, int] = {}
    first = np.fromiter(map(places.setdefault, values.tolist(), itertools.count()), np.int64, len(values))
    kept = np.fromiter(places.values(), np.int64, len(places))
    if set(map(type, places)) != {str}:
        kept = kept[~np.fromiter(map(is_missing, places), bool, len(places))]
    code_at = np.full(len(values), NO_CODE, dtype=np.int64)
    code_at[kept] = np.arange(len(kept))
    return code_at[first], values[kept].astype(object)


@picklable("Gower.vocabulary")
class Vocabulary:
    """Distinct labels, among which others can be looked up."""

    def __init__(self, labels: HostArray) -> None:
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getstate__(self) -> dict[str, Any]:
        return {"labels": self.labels}

    def codes(self, values: HostArray) -> HostArray:
        """The position of each of the 1-D `values` among the labels, or `NO_CODE`."""
        if values is self.labels:
            return np.arange(len(values))
        if values.dtype == object:
            return self._looked_up(values)
        tabled = _factorize_by_table(values)
        if tabled is None and values.dtype == self.labels.dtype and len(self):
            order, ascending = self._sorted
            places = np.minimum(np.searchsorted(ascending, values), len(self) - 1)
            return np.where(ascending[places] == values, order[places], NO_CODE)
        own, distinct = tabled or factorize(values)
        return np.append(self._looked_up(distinct), NO_CODE)[own]

    def _looked_up(self, values: HostArray) -> HostArray:
        found = map(self._code_of.get, _keys(values), itertools.repeat(NO_CODE))
        return np.fromiter(found, np.int64, len(values))

    @cached_property
    def _code_of(self) -> dict[Any, int]:
        return dict(zip(_keys(self.labels), itertools.count()))

    @cached_property
    def _sorted(self) -> tuple[HostArray, HostArray]:
        order = np.argsort(self.labels, kind="stable")
        return order, self.labels[order]


def _keys(labels: HostArray) -> list[Any]:
    """Python values, which compare exactly whatever their types."""
    if labels.dtype.kind not in "mM":
        return labels.tolist()
    unit, count = np.datetime_data(labels.dtype)
    nanoseconds = int(np.timedelta64(count, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
    return [(labels.dtype.kind, ticks * nanoseconds) for ticks in labels.astype(np.int64).tolist()]


def as_floats(xp: Namespace, codes: Array, count: int) -> Array:
    """Codes from 0 to `count` as float64 numbers that stay distinct in float32."""
    if count <= _FLOAT32_COUNTS_TO:
        return xp.astype(codes, xp.float64)
    # Each further run of codes takes the floats between the next two powers of two.
    run = _FLOAT32_COUNTS_TO // 2
    return xp.astype(codes % run + run, xp.float64) * 2.0 ** xp.astype(codes // run - 100, xp.float64)
