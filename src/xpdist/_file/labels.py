"""The Python values that can be labels or names of columns, but that JSON has no form for."""

from __future__ import annotations

import datetime as dt
import decimal
import fractions
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpdist._inputs.labels import column_name


class Form(NamedTuple):
    """How the values of one type are taken apart into simpler ones, and put together again."""

    holds: Callable[[Any], bool]
    parts: Callable[[Any], Any]
    whole: Callable[[Any], Any]


def _is(cls: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, cls)


def _is_pandas(name: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, getattr(sys.modules.get("pandas"), name, ()))


def _pandas() -> Any:
    import pandas

    return pandas


def _iso(cls: Any) -> Form:
    return Form(_is(cls), cls.isoformat, cls.fromisoformat)


def _numpy_time(cls: Any) -> Form:
    return Form(
        _is(cls),
        lambda time: [int(time.astype(np.int64)), *np.datetime_data(time.dtype)],
        lambda parts: cls(int(parts[0]), (parts[1], parts[2])),
    )


# The first form that holds a value is used, so a subclass comes before its base.
FORMS = {
    "missing name": Form(_is(type(column_name(np.nan))), lambda _: None, lambda _: column_name(np.nan)),
    "float": Form(_is(float), float.__repr__, float),
    "complex": Form(_is(complex), lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    "decimal": Form(_is(decimal.Decimal), str, decimal.Decimal),
    "fraction": Form(
        _is(fractions.Fraction),
        lambda ratio: [ratio.numerator, ratio.denominator],
        lambda parts: fractions.Fraction(parts[0], parts[1]),
    ),
    "bytes": Form(_is(bytes), bytes.hex, bytes.fromhex),
    "uuid": Form(_is(uuid.UUID), str, uuid.UUID),
    "tuple": Form(_is(tuple), list, tuple),
    "set": Form(_is(frozenset), lambda items: sorted(items, key=repr), frozenset),
    "dict": Form(_is(dict), lambda mapping: list(map(list, mapping.items())), dict),
    "range": Form(_is(range), lambda span: [span.start, span.stop, span.step], lambda parts: range(*parts)),
    "pandas.Timestamp": Form(
        _is_pandas("Timestamp"), lambda time: time.isoformat(), lambda text: _pandas().Timestamp(text)
    ),
    "pandas.Timedelta": Form(
        _is_pandas("Timedelta"), lambda time: time.to_timedelta64(), lambda time: _pandas().Timedelta(time)
    ),
    "pandas.Period": Form(
        _is_pandas("Period"),
        lambda period: [period.ordinal, period.freqstr],
        lambda parts: _pandas().Period(ordinal=parts[0], freq=parts[1]),
    ),
    "pandas.Interval": Form(
        _is_pandas("Interval"),
        lambda interval: [interval.left, interval.right, interval.closed],
        lambda parts: _pandas().Interval(*parts),
    ),
    "datetime": _iso(dt.datetime),
    "date": _iso(dt.date),
    "time": _iso(dt.time),
    "timedelta": Form(
        _is(dt.timedelta),
        lambda time: [time.days, time.seconds, time.microseconds],
        lambda parts: dt.timedelta(*parts),
    ),
    "datetime64": _numpy_time(np.datetime64),
    "timedelta64": _numpy_time(np.timedelta64),
}
