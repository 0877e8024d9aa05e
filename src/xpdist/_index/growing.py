"""Taking rows into an index: checking them, and keeping its segments few while copying each row rarely."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xpdist._base.arrays import (
    Precision,
    from_host,
    in_transform,
    is_host,
    is_trained,
    plain_arithmetic,
    to_numpy,
    viewed_bits,
)
from xpdist._base.options import Options
from xpdist._inputs.columns import comparable
from xpdist._inputs.joining import is_numeric, joined_exactly
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import Table, as_table
from xpdist._llvm import machine_for
from xpdist._measures.base import Measure
from xpdist._measures.gower.measure import Gower
from xpdist._measures.nominal import Nominal
from xpdist._run.segments import Segment

# Up to this size, preparing a segment anew costs less than searching it in several parts does.
SHORT_BYTES = 2**23
SHARED_COPY = 2**20


def comparable_with(measure: Measure, rows: Rows, segments: Sequence[Segment]) -> Rows:
    """`rows` in a form that any query for `segments` can be compared with. Raises if they have none."""
    first = segments[0].rows
    if isinstance(measure, Gower) and measure.schema.is_encoded(rows) != measure.schema.is_encoded(first):
        raise ValueError(
            "only one of rows and the corpus is an array of numbers, as .encode() gives; "
            "encode both or neither"
        )
    if not isinstance(measure, Nominal) or all(map(is_numeric, [rows, *(s.rows for s in segments)])):
        return rows
    columns, relabelled = as_table(rows).columns(), False
    for place, column in enumerate(columns):
        held = [segment.contents[place] for segment in segments]
        for content in () if column.is_blank() else held:
            if not comparable(column.content, content):
                raise TypeError(
                    f"column {column.name!r} holds {column.content} in rows but {content} in the corpus, "
                    "so none would be equal; convert one of them"
                )
        # A column of mixed values takes queries of any type, whichever types these few rows have.
        if "mixed values" in held and column.content not in ("mixed values", "nested values"):
            columns[place], relabelled = replace(column, content="mixed values"), True
    if not relabelled or len(rows.shape) > 2:
        return rows
    names = first.names if isinstance(first, Table) else [column.name for column in columns]
    return Table.of(rows.name, rows.count, [replace(c, name=n) for c, n in zip(columns, names, strict=True)])


def stored_like(first: Rows, rows: Rows, dtype: Precision) -> Rows:
    """`rows` in the dtype of a compact corpus if that holds them exactly, and else in the working `dtype`."""
    if not isinstance(rows, ArrayRows) or first.can_join(rows):
        return rows
    if not (first.is_compact or (first.is_numbers(dtype) and not rows.binary)):
        return rows
    with plain_arithmetic(rows.xp, rows.device):
        values = rows.numbers(dtype)
        if first.is_compact and not is_trained(values):
            narrow = rows.xp.astype(values, first.storage.dtype)
            back = rows.xp.astype(narrow, values.dtype)
            if rows.xp.all((back == values) | (rows.xp.isnan(back) & rows.xp.isnan(values))):
                values = narrow
    return ArrayRows(values, rows.name)


def owned(rows: Rows, options: Options) -> Rows:
    """A copy of `rows`. Most of a large copy's time goes on page faults, so several threads share it."""
    is_plain = isinstance(rows, ArrayRows) and len(rows.shape) == 2 and rows.is_numbers(rows.precision)
    if not is_plain or math.prod(rows.shape) < SHARED_COPY or is_trained(rows.storage):
        return rows.joined()
    if (machine := machine_for(rows.storage, options.engine)) is None:
        return rows.joined()
    from xpdist._engines.cpu.copying import converted

    copy = converted(machine, to_numpy(rows.storage), rows.precision, options.for_library(rows.xp).cores)
    return ArrayRows(from_host(copy, rows.xp), rows.name)


class Extended(Segment):
    """Host rows at the start of a longer array. Searches never read the rest, which later rows can take."""

    def __init__(self, earlier: Segment, added: Rows) -> None:
        old, new = viewed_bits(earlier.rows.storage), viewed_bits(added.storage)
        count = len(old) + len(new)
        if isinstance(earlier, Extended) and count <= len(earlier._room):
            self._room: np.ndarray = earlier._room
        else:
            most = SHORT_BYTES // max(old.shape[1] * old.itemsize, 1)
            self._room = np.empty((min(4 * count, most), old.shape[1]), old.dtype)
            self._room[: len(old)] = old
        self._room[len(old) : count] = new
        super().__init__(
            ArrayRows(from_host(self._room[:count], added.xp), earlier.rows.name), keep=earlier.keep
        )


def compacted(segments: Sequence[Segment], fixed: int) -> list[Segment]:
    """Joins the last segment to those before it that are at most twice its size, except the `fixed` ones."""
    *earlier, last = segments
    while len(earlier) > fixed and (before := earlier[-1].rows).count <= 2 * last.rows.count:
        whole = None
        if before.can_join(last.rows):
            whole = before.joined([last.rows])
        # A common type can take many times the memory, so it is only for short segments. The first segment
        # keeps its type, as queries are matched with it.
        elif (
            len(earlier) > 1
            and sum(each.count * each.row_bytes for each in (before, last.rows)) <= SHORT_BYTES
        ):
            whole = joined_exactly(before, last.rows)
        if whole is None:
            break
        last = Segment(whole, keep=earlier.pop().keep and last.keep)
    return [*earlier, last]


def can_extend(rows: Rows, later: Rows, dtype: Precision) -> bool:
    """Whether the two can be an `Extended` segment, for a measure that takes rows in `dtype` as they are."""
    if not (
        isinstance(rows, ArrayRows) and (rows.is_numbers(dtype) or rows.is_compact) and rows.can_join(later)
    ):
        return False
    if len(rows.shape) > 2 or not is_host(rows.xp, rows.device) or in_transform():
        return False
    size = (math.prod(rows.shape) + math.prod(later.shape)) * rows.storage.itemsize
    return size <= SHORT_BYTES and not is_trained(rows.storage) and not is_trained(later.storage)
