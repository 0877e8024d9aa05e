"""One table of what each column is, and of the statistics that mean something for it."""

from __future__ import annotations

import datetime as dt
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xpdist._analysis.description import Description, GroupDescriptions, Summary
from xpdist._base.hosting import hosted
from xpdist._inputs.columns import TEMPORAL, Column
from xpdist._inputs.kinds import dated, doubt_about, kind_of
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary
from xpdist._inputs.new_frames import Style
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.declarations import declare
from xpdist._statistics.data import coded, frequencies, read_data, read_labels
from xpdist._statistics.moments import spreads
from xpdist._statistics.quantiles import SortedColumns, split
from xpdist._statistics.text import printable

_QUARTILES = (0, 0.25, 0.5, 0.75, 1)
_LONGEST_NOTE = 500


class _Declared(NamedTuple):
    column: Column
    kind: str | None
    levels: Vocabulary | None


@hosted()
def describe(
    data: Any,
    *,
    by: Any = None,
    nominal: Iterable[Hashable] = (),
    ordinal: Mapping[Any, Iterable[Any]] | None = None,
) -> Any:
    """The type of each column of an array or a frame, and the statistics that are meaningful for that type.

    Types are inferred as `Gower` infers them, and `nominal` and `ordinal` declare columns in the same way.
    Booleans, two labels, and numbers that are all 0 or 1 are binary. Durations and numbers that are never
    negative are taken to be on a ratio scale; dates, times and other numbers on an interval scale.

    The result maps each column's name to its statistics, and has `to_frame`. `by` is a label for each row, or
    the name of a column of them. The result then maps each label to the description of its rows, with None
    for rows that have no label. A column has the same type in all groups.

    Examples
    --------
    >>> summary = xd.describe([[1, "x"], [2, "y"], [6, "y"], [None, "z"]])
    >>> summary
    column  type     missing  distinct  mode  mean   std  min   q1  median  q3  max
    0       ratio          1         3           3  2.16    1  1.5       2   4    6
    1       nominal        0         3  y
    4 rows, 2 columns
    >>> summary[1].modes
    ('y',)
    """
    rows = read_data(data, "data")
    layout = rows.layout
    declared = declare({"nominal": nominal}, ordinal, None, None).resolved(layout.names, set(), layout.named)
    labels = None if by is None else read_labels(by, "by", rows, rows.count)
    columns, notes = [], []
    for given in rows.columns:
        name = given.name
        if isinstance(by, str | int) and name == by:
            continue
        column = given if name in declared.kinds else dated(given)
        columns.append(_Declared(column, declared.kinds.get(name), declared.levels.get(name)))
        if column is not given:
            notes.append(f"Column {name!r} holds ISO 8601 text, which is read as dates.")
        elif name not in declared.kinds and (doubt := doubt_about(column, rows.width == 1)) is not None:
            notes.append(f"Column {name!r} {doubt}")
    notes, library = [printable(note, _LONGEST_NOTE) for note in notes], Style.of(data).library
    with np.errstate(all="ignore"):
        whole = Description(rows.count, {own.column.name: _summary(*own) for own in columns}, notes, library)
        return whole if labels is None else _by_group(whole, columns, labels)


def _by_group(whole: Description, columns: list[_Declared], by: Column) -> GroupDescriptions:
    codes, labels = coded(by)
    codes = np.where(codes == NO_CODE, len(labels), codes).astype(np.min_scalar_type(len(labels)))
    members = split(np.argsort(codes, kind="stable"), np.append(0, np.cumsum(np.bincount(codes))))
    groups = {}
    for label, rows in zip((*_values(labels, by), None), members, strict=False):
        if len(rows):
            summaries = {
                column.name: _summary(_part(column, rows), kind, levels, whole[column.name].type)
                for column, kind, levels in columns
            }
            groups[label] = Description(len(rows), summaries, [], whole.library)
    return GroupDescriptions(groups, whole.notes, whole.library)


def _part(column: Column, rows: HostArray) -> Column:
    """As `Column.window`, in a time that does not grow with the number of labels in other rows."""
    if column.codes is None or len(column.pool) <= len(rows):
        return column.window(rows)
    used, codes = np.unique(column.codes[rows], return_inverse=True)
    gaps = int(used[0] == NO_CODE)
    return replace(column, pool=column.pool[used[gaps:]], codes=codes - gaps)


def _summary(column: Column, declared: str | None, levels: Vocabulary | None, settled: Any = None) -> Summary:
    """`settled` is the type of the whole column, if this is the part of one group."""
    if column.content == "nested values":
        return Summary("nested", None)
    if column.is_blank():
        return Summary(settled or "empty", len(column), 0)
    kind = declared or kind_of(column)
    if levels is not None:
        ranks = column.per_row(Attribute(column.name, "ordinal", levels=levels).ranks(column, "data"))
        labels, counts = levels.labels, np.bincount(ranks[ranks == ranks].astype(np.int64))
    else:
        labels, counts = frequencies(column)
    total, distinct = int(counts.sum()), int(np.count_nonzero(counts))
    modes = _values(labels[np.flatnonzero(counts == counts.max())], column) if counts.max() > 1 else None
    head = len(column) - total, distinct, modes
    if kind == "ordinal":
        # The mean of two levels is no level, so each quartile is the lower of the two.
        places = np.cumsum(counts).searchsorted(np.floor(np.array(_QUARTILES) * (total - 1)), side="right")
        return Summary("ordinal", *head, None, None, *_values(labels[places], column))
    if kind == "nominal":
        return Summary(
            settled or ("binary" if distinct == 2 or column.content == "booleans" else "nominal"), *head
        )
    is_binary = column.content == "numbers" and distinct == 2 and labels.tolist() == [0, 1]
    if settled == "binary" or (is_binary and not settled):
        return Summary("binary", *head, float(counts[labels == 1].sum() / total))
    (minimum, maximum), low = _values(labels[[0, -1]], column), column.bounds()[0]
    # Times and integers are measured from the least, so that floats keep their differences.
    origin = int(low) if column.content in TEMPORAL or isinstance(low, int) else 0
    spread = spreads(values := column.floats(origin)[:, None])
    middle = [spread.mean().item(), *SortedColumns(values).quantiles(_QUARTILES[1:4])[:, 0].tolist()]
    std = spread.deviation().item()
    if column.content in TEMPORAL:
        ticks = np.array([origin + round(value) for value in middle], dtype=f"{column.pool.dtype.kind}8[us]")
        (mean, *quartiles), std = _values(ticks, column), dt.timedelta(microseconds=std)
    else:
        mean, *quartiles = (origin + value for value in middle)
    ratio = column.content == "durations" or (column.content == "numbers" and low >= 0)
    scale = settled or ("ratio" if ratio else "interval")
    return Summary._make((scale, *head, mean, std, minimum, *quartiles, maximum))


def _values(labels: HostArray, column: Column) -> tuple[Any, ...]:
    """The labels as Python's own numbers, texts and times."""
    if labels.dtype.kind not in "mM":
        return tuple(labels.tolist())
    times = labels.astype(f"{labels.dtype.kind}8[us]").tolist()
    if column.content == "times of day":
        return tuple((dt.datetime.min + time).time() for time in times)
    zoned = column.content == "dates with a time zone"
    return tuple(time.replace(tzinfo=dt.UTC) if zoned else time for time in times)
