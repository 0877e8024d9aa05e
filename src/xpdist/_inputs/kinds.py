"""Inferring what kind of attribute a column is, and reading text as dates or numbers."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from xpdist._inputs.columns import MAY_BE_SPELLED, TEMPORAL, Column, listed

# As people write numbers: with either decimal mark, groups of digits, a currency or a percent sign.
_NUMERAL = r"\s*[-+\N{MINUS SIGN}]?[$€£¥]?\s?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%$€£¥]?\s*"
_MISSING_MARKERS = frozenset(
    ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", "--", ".")
)

# Eight digits alone are ISO 8601 too, but are as likely to be a number.
_ISO_START = re.compile(r"\d{4}-(\d\d-\d\d|W\d\d)|\d{8}T")
_ISO_MONTH = re.compile(r"[12]\d{3}-\d\d")
_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])(st|nd|rd|th)?", r"(0?[1-9]|1[0-2])", r"(\d\d){1,2}"
_MONTH_NAME = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|(nov|dec)(ember)?)"
)
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
_TIME = r"(,? +|[t:]| at )\d\d?:\d\d[\d:.,]*( ?[ap]m)?( ?[a-z]{1,4})?( ?[-+][\d:]+)?"
_MARK, _SPACE = r"[-/.] ?", r"[-/., ]{0,2}"
_ORDERS = (
    _MARK.join((_DAY, _MONTH, _YEAR)),
    _MARK.join((_MONTH, _DAY, _YEAR)),
    _MARK.join((_YEAR, _MONTH, _DAY)),
    _SPACE.join((f"{_DAY}( of)?", _MONTH_NAME, _YEAR)),
    _SPACE.join((_YEAR, _MONTH_NAME, _DAY)),
    f"{_MONTH_NAME}{_SPACE}{_DAY}({_TIME})?[-/., ]+{_YEAR}",
    f"{_YEAR}年{_MONTH}月{_DAY}日",
)
_DATE = rf"(?i)\s*({_WEEKDAY})?({'|'.join(_ORDERS)})({_TIME})?\s*"

# What pandas, Polars, Arrow and R call an index that was saved without a name.
_INDEX_NAME = re.compile(r"|Unnamed: [\d.]+|row\.?names|\.\.\.1|__index_level_\d+__")
# Fewer distinct values than this may well be measurements.
_LEAST_SHUFFLED = 20


def kind_of(column: Column) -> Literal["numeric", "ordinal", "nominal"]:
    """Numbers and times are numeric, ordered categories are ordinal, and the rest is nominal."""
    if column.categorical:
        return "nominal" if column.levels is None else "ordinal"
    return "numeric" if column.content == "numbers" or column.content in TEMPORAL else "nominal"


def doubt_about(column: Column, alone: bool) -> str | None:
    """Why `kind_of` may be wrong about a `dated` column, and what to do, as words that follow its name.

    A column that is `alone` in its table is never taken for an index.
    """
    name = column.name
    if not alone and is_index_name(name) and counts_rows(column):
        return (
            f"only numbers the rows, as a saved index does. Leave it out with xd.Gower(ignore=[{name!r}]), "
            f"or declare numeric=[{name!r}] if it is a feature."
        )
    if column.categorical or column.content not in MAY_BE_SPELLED:
        return None
    labels = f"If they are labels, declare xd.Gower(nominal=[{name!r}])."
    if (date := _example(column, _DATE)) is not None:
        return (
            f"holds text that reads as dates, such as {date!r}, but not all in ISO 8601 with or all without "
            f"a time zone. Convert the column to dates, giving its format and missing values. {labels}"
        )
    if (numeral := _example(column, _NUMERAL)) is not None:
        return (
            f"holds text that reads as numbers, such as {numeral!r}. {labels} If they are amounts, convert "
            f"the column, with null for a marker such as 'NA', or declare numeric=[{name!r}] for plain "
            "numerals."
        )
    return None


def is_index_name(name: Hashable) -> bool:
    return isinstance(name, str) and _INDEX_NAME.fullmatch(name) is not None


def counts_rows(column: Column) -> bool:
    """Whether it counts up in ones, or tells all rows apart as an index does after any shuffle or filter."""
    if str(column.name).startswith("__index_level_"):
        return True
    if column.categorical or column.content not in ("numbers", "text") or len(column) < 2:
        return False
    if column.content == "numbers":
        values = column.floats()
        if not (np.isfinite(values) & (values >= 0) & (values == np.floor(values))).all():
            return False
        # The count starts again wherever two tables were joined.
        if np.mean(np.diff(values) == 1) > 0.9:
            return True
    return len(column) >= _LEAST_SHUFFLED and len(column.distinct()) == len(column)


def _example(column: Column, pattern: str) -> Any:
    """A value that matches, if nine in ten do, or if all others mark missing values. Blanks do not count."""
    assert column.codes is not None
    counts = np.bincount(column.codes + 1, minlength=len(column.pool) + 1)[1:]
    matches, example = re.compile(pattern).fullmatch, None
    total, others, only_markers = int(counts.sum()), 0, True
    for label, count in zip(column.pool, map(int, counts), strict=True):
        if not (text := str(label).strip()):
            total -= count
        elif matches(text):
            example = label if example is None else example
        else:
            others += count
            only_markers = only_markers and text.lower() in _MISSING_MARKERS
        if 10 * others > total and not only_markers:
            return None
    return example


def dated(column: Column) -> Column:
    """A column of ISO 8601 text as dates, where blank text is missing. Any other column stays as it is."""
    if column.categorical or column.content not in MAY_BE_SPELLED:
        return column
    try:
        dates = _converted(column, _date)
    except ValueError:
        return column
    return dates if dates.content in TEMPORAL else column


def parsed(column: Column) -> Column:
    """Text as dates or numbers, where blank text is missing. Other text raises `ValueError(text)`."""
    dates = dated(replace(column, categorical=False))
    return dates if dates.content in TEMPORAL else _converted(column, _number)


def _converted(column: Column, convert: Callable[[Any], Any]) -> Column:
    values = listed(column.name, [convert(label) for label in column.pool])
    assert values.codes is not None
    return replace(values, codes=column.per_row_codes(values.codes))


def _date(label: Any) -> Any:
    if not isinstance(label, str):
        return label
    if not (text := label.strip()):
        return None
    if _ISO_START.match(text):
        return dt.datetime.fromisoformat(text)
    if _ISO_MONTH.fullmatch(text):
        return dt.datetime.fromisoformat(text + "-01")
    raise ValueError(label)


def _number(label: Any) -> Any:
    if not isinstance(label, str | bytes):
        return label
    if not label.strip():
        return None
    try:
        return int(label) if label.isdigit() else float(label)
    except ValueError:
        raise ValueError(label) from None
