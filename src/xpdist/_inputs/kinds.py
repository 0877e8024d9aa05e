"""Inferring what kind of attribute a column is, and reading text as numbers where it is declared to be."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from xpdist._inputs.columns import MAY_BE_SPELLED, TEMPORAL, Column, listed
from xpdist._inputs.labels import NO_CODE

Kind: TypeAlias = Literal["numeric", "ordinal", "nominal"]

# As people write numbers: with either decimal mark, groups of digits, a currency or a percent sign.
_NUMERAL = r"\s*[-+\N{MINUS SIGN}]?[$€£¥]?\s?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%$€£¥]?\s*"


def kind_of(column: Column) -> Kind:
    """Numbers and times are numeric, ordered categories are ordinal, and the rest is nominal."""
    if column.categorical:
        return "nominal" if column.levels is None else "ordinal"
    return "numeric" if column.content == "numbers" or column.content in TEMPORAL else "nominal"


def numeral_in(column: Column) -> Any:
    """If nine in ten of a text column's values read as numbers, so that its kind is in doubt, one of them."""
    if column.categorical or column.content not in MAY_BE_SPELLED:
        return None
    assert column.codes is not None
    counts = np.bincount(column.codes + 1, minlength=len(column.pool) + 1)[1:]
    reads_as_number, example = re.compile(_NUMERAL).fullmatch, None
    total, words = int(counts.sum()), 0
    for label, count in zip(column.pool, map(int, counts), strict=True):
        text = str(label)
        if reads_as_number(text):
            example = label if example is None else example
        elif text.strip():
            words += count
        else:
            total -= count
        if 10 * words > total:
            return None
    return example


def parsed(column: Column) -> Column:
    """A column of text as numbers, where blank text is missing. Other text raises `ValueError(text)`."""
    assert column.codes is not None
    numbers = listed(column.name, [_number(label) for label in column.pool])
    assert numbers.codes is not None
    return replace(numbers, codes=np.append(numbers.codes, NO_CODE)[column.codes])


def _number(label: Any) -> Any:
    if not isinstance(label, str | bytes):
        return label
    if not label.strip():
        return None
    try:
        return int(label) if label.isdigit() else float(label)
    except ValueError:
        raise ValueError(label) from None
