"""Refusing rows that an index would misread, or that it could not compare with those it has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from xpdist._base.arrays import Array, Precision, dtype_name, is_symbolic, to_numpy
from xpdist._inputs.columns import comparable
from xpdist._inputs.joining import is_numeric
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table, as_table
from xpdist._inputs.windows import windows
from xpdist._measures.base import Measure
from xpdist._measures.binary import Binary
from xpdist._measures.gower.measure import Gower
from xpdist._measures.nominal import Nominal
from xpdist._run.segments import Segment

_LONG_INTEGERS = frozenset(("int32", "uint32", "int64", "uint64", "longlong", "ulonglong"))
_EXACT_UP_TO = {"float32": 2**24, "float64": 2**53}


def has_long_integers(rows: Rows) -> bool:
    """Whether `rows` are an array whose type allows integers that float32 would round."""
    return not isinstance(rows, Table) and dtype_name(rows.storage.dtype) in _LONG_INTEGERS


def check_integers(measure: Measure, rows: Rows, dtype: Precision) -> None:
    """Raises if `measure` would round an integer of `rows` to `dtype`, and so take it for its neighbours."""
    if not (isinstance(rows, Table) or has_long_integers(rows)) or is_symbolic(rows.storage):
        return
    if isinstance(measure, Binary | Gower | Nominal):
        return
    limit = _EXACT_UP_TO[dtype]
    for values in _integers(rows, limit):
        if int(values.min(initial=0)) >= -limit and int(values.max(initial=0)) <= limit:
            continue
        with np.errstate(invalid="ignore"):
            rounded = values[values.astype(dtype).astype(values.dtype) != values]
        if rounded.size:
            wider = "build the Index with dtype='float64', " * (dtype == "float32")
            raise ValueError(
                f"{rows.name} holds the integer {rounded[0]}, which this Index would round, as it works in "
                f"{dtype}; {wider}subtract a common offset, or convert {rows.name} to floats to accept that"
            )


def _integers(rows: Rows, limit: int) -> Iterator[Array]:
    """On the host, those parts of `rows` that may hold an integer beyond `limit`."""
    for part in windows(rows):
        if not isinstance(part, Table):
            yield to_numpy(part.storage.data if part.sparse else part.storage)
        elif not part.is_plain or (abs(part.floats()) >= limit).any():
            pools = (column.pool for column in part.columns(set(part.names) - set(part.held)))
            yield from (pool for pool in pools if pool.dtype.kind in "iu")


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
