"""Refusing rows that an index could not compare with those it has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xpdist._inputs.columns import comparable
from xpdist._inputs.joining import is_numeric
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table, as_table
from xpdist._measures.base import Measure
from xpdist._measures.gower.measure import Gower
from xpdist._measures.nominal import Nominal
from xpdist._run.segments import Segment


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
