"""Choosing how the rows of one call are encoded."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from xpdist._arrays import Array, Precision, contiguous
from xpdist._formula import Formula
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import side_by_side
from xpdist._measures.base import Binding, Setting
from xpdist._measures.gower import formula
from xpdist._measures.gower.arrays import ArrayEncoder, fits_in
from xpdist._measures.gower.layout import Scale, parameters, scale_of
from xpdist._measures.gower.schema import Schema, is_numeric_array
from xpdist._measures.gower.tables import encode_table


def bind(schema: Schema, setting: Setting) -> Binding:
    """Only the corpus, which comes last, needs its labels coded: any other label matches none of its rows."""
    operands, dtype = setting.operands, setting.dtype
    if any(map(schema.is_encoded, operands)):
        return _for_encoded(schema, setting)
    arrays = all(map(is_numeric_array, operands))
    lossless = arrays and all(fits_in(rows, dtype) for rows in operands)
    layout = dtype, dtype == "float32" and not lossless
    scales, traced = _scales(schema, *layout), _formula(schema, setting, layout, floor=False)
    if arrays:
        encoder = ArrayEncoder(schema, scales, dtype, operands[-1], code_labels=not lossless)
        return Binding(traced, _raw(schema, lambda rows: encoder(_as_array(schema, rows))), encoder.is_ready)
    known = cache(lambda: schema.labels_in(operands[-1]))
    return Binding(traced, _raw(schema, lambda rows: encode_table(schema, scales, known(), rows, dtype)))


def portable_floats(schema: Schema, rows: Rows) -> Array:
    """The columns that count, with the fitted labels and in a layout that suits both dtypes."""
    if any(attribute.by_label and attribute.labels is None for attribute in schema.counted):
        raise ValueError("this measure kept no labels, so it cannot encode; call its .fit(data) first")
    known = [attribute.labels for attribute in schema.counted]
    return encode_table(schema, _scales(schema, "float32", True), known, rows, "float64")


def _for_encoded(schema: Schema, setting: Setting) -> Binding:
    def encode(rows: Rows) -> Array:
        if schema.is_encoded(rows):
            return contiguous(schema.constants.columns(rows.numbers(setting.dtype), schema.places))
        return setting.column(portable_floats(schema, rows))

    def is_ready(rows: Rows) -> bool:
        return schema.is_encoded(rows) and rows.width == len(schema.places) and rows.is_numbers(setting.dtype)

    return Binding(_formula(schema, setting, ("float32", True), floor=True), encode, is_ready)


def _raw(schema: Schema, encode: Callable[[Rows], Array]) -> Callable[[Rows], Array]:
    def checked(rows: Rows) -> Array:
        if schema.is_encoded(rows):
            raise ValueError(
                f"{rows.name} is an array of numbers, as .encode() gives, but the corpus is not encoded; "
                "encode both or neither"
            )
        return encode(rows)

    return checked


def _as_array(schema: Schema, rows: Rows) -> Rows:
    """Queries of any form, for an index whose corpus is an array of numbers."""
    if is_numeric_array(rows):
        return rows
    count = int(np.prod(rows.shape[:-1]))
    columns = [np.full(count, np.nan)] * len(schema.attributes)
    for place, column in zip(schema.places, schema.checked(rows), strict=True):
        columns[place] = column.floats()
    return ArrayRows(
        side_by_side(columns, count, "float64").reshape(*rows.shape[:-1], len(columns)), rows.name
    )


def _scales(schema: Schema, dtype: Precision, narrowing: bool) -> list[Scale]:
    return schema.constants.kept(
        ("scales", dtype, narrowing), lambda: [scale_of(a, dtype, narrowing) for a in schema.counted]
    )


def _formula(schema: Schema, setting: Setting, layout: tuple[Precision, bool], floor: bool) -> Formula:
    key = ("parameters", layout, setting.dtype, floor)
    host = schema.constants.kept(
        key, lambda: parameters(schema.counted, _scales(schema, *layout), setting.dtype, floor)
    )
    # One array, so that one transfer sends them all.
    (sent,) = schema.constants.sent(setting.xp, setting.device, key, lambda: [np.stack(list(host.values()))])
    columns = {name: sent[row, :] for row, name in enumerate(host)}
    return Formula(formula.similarity if setting.similarity else formula.distance, columns)
