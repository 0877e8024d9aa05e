"""Completing the declarations from data: the kind of each column, and its range or labels."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from xpdist._base.arrays import Array, namespace, to_numpy
from xpdist._inputs.columns import NUMBERS, TEMPORAL, Column, Content
from xpdist._inputs.kinds import dated, doubt_about, kind_of
from xpdist._inputs.labels import HostArray, Vocabulary
from xpdist._inputs.offsets import Exact
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import Table, stored_values
from xpdist._inputs.windows import window_rows, windows
from xpdist._measures.gower.arrays import flat_values, is_float, level_ranks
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
    return Schema(tuple(attributes), bool(tables), frozenset(skipped), declared.min_shared)


def fit(schema: Schema, operands: Sequence[Rows], keep_labels: bool) -> Schema:
    """The `outline` with what `operands` hold. Only `encode` needs their labels to be kept."""
    if not all(map(is_numeric_array, operands)):
        owners, tables = [rows.name for rows in operands[::-1]], map(schema.columns, operands[::-1])
        each = zip(schema.counted, *tables, strict=True)
        return schema.with_counted([_from_columns(a, owners, columns, keep_labels) for a, *columns in each])
    found = zip(schema.counted, _array_bounds(schema, operands), strict=True)
    schema = schema.with_counted([Attribute(*a[:3], _numbers(a), _bounds(a, e), *a[5:]) for a, e in found])
    if not keep_labels:
        return schema
    labelled = zip(schema.counted, schema.labels_in(operands[-1]), strict=True)
    return schema.with_counted([attribute._replace(labels=labels) for attribute, labels in labelled])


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


def _from_columns(attribute: Attribute, owners: list[str], given: list[Column], keep: bool) -> Attribute:
    columns = []
    for owner, raw in zip(owners, given, strict=True):
        if not (column := attribute.checked(raw, owner)).is_blank():
            columns.append(column)
            if attribute.content == "nothing":
                attribute = attribute._replace(content=column.content)
    if attribute.measured:
        attribute = attribute._replace(bounds=_bounds(attribute, [column.bounds() for column in columns]))
    if attribute.by_label and keep:
        labels = columns[0].distinct() if columns else np.empty(0, dtype=object)
        attribute = attribute._replace(labels=Vocabulary(labels))
    return attribute


def _bounds(attribute: Attribute, found: Sequence[tuple[Exact, Exact]]) -> tuple[Exact, Exact] | None:
    if attribute.bounds is not None or not found or not attribute.measured:
        return attribute.bounds
    lows, highs = zip(*found, strict=True)
    return min(lows), max(highs)


def _array_bounds(schema: Schema, operands: Sequence[Rows]) -> Iterator[list[tuple[Exact, Exact]]]:
    """For each column that counts, its least and greatest value among the operands of each dtype."""
    filled = [rows for rows in operands if math.prod(rows.shape) and schema.counted]
    # Operands of one dtype are summarised together, so that a GPU is waited for once.
    alike = len({rows.storage.dtype for rows in filled}) == 1
    ends, logs = [], [place for place, attribute in enumerate(schema.counted) if attribute.kind == "log"]
    for group in [filled] if alike else [[rows] for rows in filled]:
        blocks: Iterable[Array] = (flat_values(schema, part) for rows in group for part in windows(rows))
        if len(group) > 1 and sum(rows.count for rows in group) <= window_rows(group[0]):
            # For so few rows, copying costs less than the launches that it saves.
            blocks = [namespace((few := list(blocks))[0]).concat(few)]
        summary = to_numpy(reduce(_merged, (_summary(schema, block) for block in blocks)))
        low, high, *off_level = summary
        if np.any(off_level) or (low == -np.inf).any() or (high == np.inf).any() or (low[logs] <= 0).any():
            for rows in filled:
                schema.checked(rows)
        ends.append((summary[:2].astype(float) if is_float(summary) else summary[:2]).tolist())
    for place in range(len(schema.counted)):
        yield [(lows[place], highs[place]) for lows, highs in ends if lows[place] <= highs[place]]


def _summary(schema: Schema, values: Array) -> Array:
    """As rows: each column's minimum and maximum and, if there are levels, whether any value is not one."""
    xp, (low, high) = namespace(values), _ends(values)
    if not schema.ranked:
        return xp.stack([low, high])
    ranks = level_ranks(schema, schema.constants.columns(values, schema.ranked))
    return xp.stack([low, high, xp.astype(xp.broadcast_to(xp.any(xp.isinf(ranks)), low.shape), low.dtype)])


def _merged(first: Array, second: Array) -> Array:
    """The `_summary` of two blocks, from theirs: the lesser first row, and the greater of the others."""
    xp = namespace(first)
    beyond = xp.concat([second[:1, :] < first[:1, :], second[1:, :] > first[1:, :]])
    return xp.where(beyond | (first != first), second, first)


def _ends(values: Array) -> tuple[Array, Array]:
    """The least and greatest of each column. Where it has no value, ``low <= high`` is false."""
    xp = namespace(values)
    if not is_float(values):
        return xp.min(values, axis=0), xp.max(values, axis=0)
    if xp is np:
        return _reduce_columns(np.fmin, values), _reduce_columns(np.fmax, values)
    missing = xp.isnan(values)
    low = xp.min(xp.where(missing, math.inf, values), axis=0)
    return low, xp.max(xp.where(missing, -math.inf, values), axis=0)


def extremes(rows: Rows) -> Rows:
    """At most two rows on the host whose columns have the same ranges as those of `rows`, a plain table."""
    values = stored_values(rows)
    if not math.prod(rows.shape):
        return ArrayRows(to_numpy(values), rows.name)
    ends = np.stack([to_numpy(end) for end in _ends(values)])
    return ArrayRows(np.where(ends[0] <= ends[1], ends, np.nan) if is_float(ends) else ends, rows.name)


def _reduce_columns(ufunc: np.ufunc, values: HostArray) -> HostArray:
    # NumPy is slow to reduce short rows, so many of them are first laid end to end.
    count, width = values.shape
    run = max(min(1024 // width, count), 1)
    whole = count - count % run
    wide = ufunc.reduce(values[:whole].reshape(-1, run * width), axis=0).reshape(run, width)
    return ufunc.reduce(np.concatenate([wide, values[whole:]]), axis=0)
