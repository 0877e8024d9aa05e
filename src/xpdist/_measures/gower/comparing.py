"""Two rows side by side, with what each column adds to their distance."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np

from xpdist._base.arrays import detached, is_array, to_numpy
from xpdist._inputs.columns import Column
from xpdist._inputs.new_frames import Style, column_values
from xpdist._inputs.reading import read, with_row_axis
from xpdist._inputs.rows import Rows


def comparison(gower: Any, data: Any, a: Any, b: Any) -> Any:
    """The result of `Gower.compare`, for a fitted measure."""
    style, schema = Style.of(data), gower.schema
    rows = [_row(data, style.labels, given, name) for given, name in ((a, "a"), (b, "b"))]
    if any(map(schema.is_encoded, rows)):
        raise ValueError("compare() shows the values of the rows, so pass them as they were before encode()")
    terms = to_numpy(detached(gower.terms(*(row.source for row in rows))))[0, schema.places].astype(float)
    weights = np.array([attribute.weight for attribute in schema.counted])
    differences = terms / weights * weights[terms == terms].sum()
    # Rounding must not reorder columns that differ equally.
    order = np.lexsort((-weights, differences.round(12)))
    names = np.fromiter((attribute.name for attribute in schema.counted), object)
    texts = [np.array(list(map(_text, schema.columns(row))), object) for row in rows]
    columns = [own[order] for own in (names, *texts, differences, terms)]
    return Style(style.library).frame(["column", "a", "b", "difference", "term"], columns)


def _row(data: Any, labels: Any, given: Any, name: str) -> Rows:
    is_label = not (is_array(given) and given.ndim) and isinstance(given, Hashable)
    if not is_label or (isinstance(given, tuple) and (labels is None or given not in labels)):
        row = with_row_axis(read(given, name, allow_vector=True))
        if row.shape[:-1] != (1,):
            raise ValueError(f"{name} must be one row, not shape {row.shape}; terms() takes many pairs")
        return row
    rows = read(data, "data")
    if labels is not None:
        place = labels.get_loc(given) if given in labels else None
        if not isinstance(place, numbers.Integral):
            raise ValueError(
                f"{name}={given!r} must be the label of exactly one row in the index of data; "
                "to go by position, pass data.iloc[[position]]"
            )
    elif not isinstance(place := given, numbers.Integral) or not 0 <= int(given) < rows.count:
        raise ValueError(f"{name} must be a row, or a position from 0 to {rows.count - 1}, not {given!r}")
    return rows.window(slice(int(place), int(place) + 1))


def _text(column: Column) -> str | None:
    if column.is_blank():
        return None
    value = column_values(column)[0]
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto", "naive" if column.content == "dates" else "UTC"))
    return str(value.astype("m8[us]").item() if isinstance(value, np.timedelta64) else value)
