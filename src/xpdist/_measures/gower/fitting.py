"""Completing the declarations from data: the kind of each column, and its range or labels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from xpdist._inputs.columns import NUMBERS, TEMPORAL, Column, Content
from xpdist._inputs.kinds import dated, doubt_about, kind_of
from xpdist._inputs.labels import Vocabulary
from xpdist._inputs.offsets import Exact
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._measures.gower.arrays import array_bounds
from xpdist._measures.gower.attributes import ABSENT_PRESENT, Attribute, Kind, listing
from xpdist._measures.gower.declarations import Declarations
from xpdist._measures.gower.schema import Schema, is_numeric_array


def outline(declared: Declarations, operands: Sequence[Rows]) -> Schema:
    """The columns of `operands` with their kinds, weights and levels, and any ranges that were given."""
    tables = [rows for rows in reversed(operands) if isinstance(rows, Table)]
    names: Sequence[Hashable] = tables[0].names if tables else range(operands[-1].width)
    declared = declared.resolved(names, {name for table in tables for name in table.held}, bool(tables))
    skipped = {name for name, kind in declared.kinds.items() if kind == "ignore"}
    skipped |= {name for name, weight in declared.weights.items() if weight == 0}
    found = [{column.name: column for column in table.columns(skipped)} for table in tables]
    attributes = [
        _attribute(declared, name, [columns[name] for columns in found if name in columns], len(names) == 1)
        for name in names
    ]
    if attributes and not any(attribute.counts for attribute in attributes):
        raise ValueError("every column is ignored or has weight 0, so nothing is left to compare")
    return Schema(tuple(attributes), bool(tables), frozenset(skipped))


def fit(schema: Schema, operands: Sequence[Rows], keep_labels: bool) -> Schema:
    """The `outline` with what `operands` hold. Only `encode` needs their labels to be kept."""
    attributes = schema.counted
    if all(map(is_numeric_array, operands)):
        found = zip(attributes, array_bounds(schema, operands), strict=True)
        attributes = tuple([Attribute(*a[:3], _numbers(a), _bounds(a, ends), *a[5:]) for a, ends in found])
        schema = schema.with_counted(attributes)
        if not keep_labels:
            return schema
        return schema.with_counted(
            [
                a._replace(labels=labels)
                for a, labels in zip(attributes, schema.labels_in(operands[-1]), strict=True)
            ]
        )
    tables = [(rows.name, schema.columns(rows)) for rows in reversed(operands)]
    return schema.with_counted(
        [
            _from_columns(attribute, [(owner, columns[place]) for owner, columns in tables], keep_labels)
            for place, attribute in enumerate(attributes)
        ]
    )


def _numbers(attribute: Attribute) -> Content:
    if attribute.content not in (*NUMBERS, "nothing"):
        raise TypeError(
            f"the range of column {attribute.name!r} is in {attribute.content}, but the column holds numbers"
        )
    return "numbers"


def _attribute(declared: Declarations, name: Hashable, columns: list[Column], alone: bool) -> Attribute:
    kind, levels, ends = declared.kinds.get(name), declared.levels.get(name), declared.ranges.get(name)
    if kind is None:
        kind = _inferred(columns, alone) if columns and ends is None else "numeric"
        levels = _shared_levels(columns) if kind == "ordinal" else None
    levels = ABSENT_PRESENT if kind == "asymmetric" else levels
    attribute = Attribute(name, kind, declared.weights.get(name, 1.0), levels=levels)
    if ends is None or kind == "ignore":
        return attribute
    if not attribute.measured:
        raise ValueError(
            f"ranges has column {name!r}, which is {kind}; only numeric and log columns have one"
        )
    return attribute._replace(bounds=attribute.checked(ends, "ranges").bounds(), content=ends.content)


def _inferred(columns: list[Column], alone: bool) -> Kind:
    telling = [column for column in columns if column.categorical or not column.is_blank()] or columns
    if not any(column.categorical for column in telling):
        # A few rows of queries may look like numbers or dates by chance, so the longest column decides.
        longest = dated(max(telling, key=len))
        if (doubt := doubt_about(longest, alone)) is not None:
            raise ValueError(f"column {longest.name!r} {doubt}")
        if longest.content in TEMPORAL:
            return "numeric"
    kinds = {kind_of(column) for column in telling}
    return "ordinal" if "ordinal" in kinds else "nominal" if "nominal" in kinds else "numeric"


def _shared_levels(columns: list[Column]) -> Vocabulary:
    """The longest order of categories, which must hold the others."""
    orders = sorted((column.levels for column in columns if column.levels is not None), key=len)
    levels = Vocabulary(orders[-1])
    for order in orders[:-1]:
        if (np.diff(levels.codes(order), prepend=-1) <= 0).any():
            raise ValueError(
                f"column {columns[0].name!r} is ordered as {listing(order, ' < ')} in one table and as "
                f"{listing(levels.labels, ' < ')} in the other; declare its levels with ordinal="
            )
    return levels


def _from_columns(attribute: Attribute, given: list[tuple[str, Column]], keep_labels: bool) -> Attribute:
    columns = []
    for owner, raw in given:
        if not (column := attribute.checked(raw, owner)).is_blank():
            columns.append(column)
            if attribute.content == "nothing":
                attribute = attribute._replace(content=column.content)
    if attribute.measured:
        attribute = attribute._replace(bounds=_bounds(attribute, [column.bounds() for column in columns]))
    if attribute.by_label and keep_labels:
        labels = columns[0].distinct() if columns else np.empty(0, dtype=object)
        attribute = attribute._replace(labels=Vocabulary(labels))
    return attribute


def _bounds(attribute: Attribute, found: Sequence[tuple[Exact, Exact]]) -> tuple[Exact, Exact] | None:
    if attribute.bounds is not None or not found or not attribute.measured:
        return attribute.bounds
    if len(found) == 1:
        return found[0]
    lows, highs = zip(*found, strict=True)
    return min(lows), max(highs)
