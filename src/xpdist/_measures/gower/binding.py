"""Choosing how the rows of one call are encoded."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

import numpy as np

from xpdist._base.arrays import Array, Precision, contiguous, is_cheap_to_read
from xpdist._inputs.joining import always_fits
from xpdist._inputs.rows import Rows
from xpdist._ir.formula import Formula
from xpdist._measures.base import Binding, Setting, on_numbers
from xpdist._measures.gower import formula
from xpdist._measures.gower.arrays import ArrayEncoder
from xpdist._measures.gower.schema import Schema, is_numeric_array
from xpdist._measures.gower.tables import TableEncoder


def bind(schema: Schema, setting: Setting) -> Binding:
    """Only the corpus, which comes last, needs its labels coded: any other label matches none of its rows."""
    corpus = setting.operands[-1]
    # An Index binds with no query rows, and its answers must not depend on the kind that comes first.
    operands = [rows for rows in setting.operands if rows.count or rows is corpus]
    if any(map(schema.is_encoded, operands)):
        return _for_encoded(schema, setting)
    # Logarithms rounded to float32 would lose the differences between near-duplicates.
    double = any(attribute.kind == "log" and not attribute.by_label for attribute in schema.counted)
    dtype: Precision = "float64" if double else setting.dtype
    arrays = all(map(is_numeric_array, operands))
    lossless = arrays and all(always_fits(rows, dtype) for rows in operands)
    narrowing = dtype == "float32" and not lossless
    scaling, setting = _scaling(schema, dtype, narrowing), replace(setting, dtype=dtype)
    encoder = ArrayEncoder(schema, scaling, dtype, corpus, code=not lossless) if arrays else None

    @cache
    def table_encoder() -> TableEncoder:
        known = schema.labels_in(corpus) if encoder is None else encoder.vocabularies()
        return TableEncoder(schema, scaling, known, dtype)

    def encode(rows: Rows) -> Array:
        if schema.is_encoded(rows):
            raise ValueError(
                f"{rows.name} is an array of numbers, as .encode() gives, but the corpus is not encoded; "
                "encode both or neither"
            )
        # Integers on the host are worked on in NumPy, whatever their library.
        with np.errstate(all="ignore"):
            if encoder is not None and is_numeric_array(rows):
                return encoder(rows)
            return table_encoder()(rows)

    traced = replace(_formula(schema, setting, (dtype, narrowing), floor=False), double=double)

    def is_ready(rows: Rows) -> bool:
        return encoder is not None and encoder.is_ready(rows)

    # Values on an accelerator are not checked, so rows that are ready there need nothing more.
    if all(rows.count and is_ready(rows) and not is_cheap_to_read(rows.storage) for rows in setting.operands):
        return on_numbers(traced, setting)
    return Binding(traced, encode, is_ready)


def portable_floats(schema: Schema, rows: Rows) -> Array:
    """The columns that count, with the fitted labels and with a scaling that suits both dtypes."""
    if any(attribute.by_label and attribute.labels is None for attribute in schema.counted):
        raise ValueError("this measure kept no labels, so it cannot encode; call its .fit(data) first")
    known = [attribute.labels for attribute in schema.counted]
    with np.errstate(all="ignore"):
        return TableEncoder(schema, _scaling(schema, "float32", True), known, "float64")(rows)


def _for_encoded(schema: Schema, setting: Setting) -> Binding:
    def encode(rows: Rows) -> Array:
        if schema.is_encoded(rows):
            return contiguous(schema.constants.columns(rows.numbers(setting.dtype), schema.places))
        return setting.per_feature(portable_floats(schema, rows))

    def is_ready(rows: Rows) -> bool:
        return schema.is_encoded(rows) and rows.width == len(schema.places) and rows.is_numbers(setting.dtype)

    return Binding(_formula(schema, setting, ("float32", True), floor=True), encode, is_ready)


def _scaling(schema: Schema, dtype: Precision, narrowing: bool) -> formula.Rescaling:
    build = partial(formula.scaling_of, schema.counted, dtype, narrowing)
    return schema.constants.kept(("scaling", dtype, narrowing), build)


def _formula(schema: Schema, setting: Setting, scaled_for: tuple[Precision, bool], floor: bool) -> Formula:
    key = ("parameters", scaled_for, setting.dtype, floor)
    build = partial(formula.parameters, schema.counted, _scaling(schema, *scaled_for), setting.dtype, floor)
    host = schema.constants.kept(key, build)
    # One array, so that one transfer sends them all.
    (sent,) = schema.constants.sent(setting.xp, setting.device, key, lambda: [np.array(list(host.values()))])
    columns = dict(zip(host, setting.xp.unstack(sent), strict=True))
    if schema.min_shared:
        columns["most_missing"] = formula.missing_allowed(host["w"], schema.min_shared, setting.dtype)
    return Formula(formula.similarity if setting.similarity else formula.distance, columns)
