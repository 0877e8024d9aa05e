"""Refusing integers that the working dtype would round, where that could change their differences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from xpdist._base.arrays import Array, Precision, is_recorded, is_wide_integer, is_within, to_numpy
from xpdist._inputs.joining import always_fits, converted
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._inputs.windows import window_spans, windows
from xpdist._measures.base import Measure, OwnValues, Setting
from xpdist._measures.binary import Binary, SharedCount
from xpdist._measures.nominal import Nominal

SIGNIFICAND_BITS = {"float32": 24, "float64": 53}

_ON_LABELS = (Binary, SharedCount, Nominal)
# Gower takes an origin off exactly, and the others multiply values, which magnifies no rounding error.
_UNAFFECTED = ("gower", "cosine", "angular", "hellinger", "tanimoto", "dot")
# These also subtract the values of one operand from one another.
_CENTRING = ("correlation", "spearman", "seuclidean", "mahalanobis")


def refuse_rounded_integers(measure: Measure, operands: Sequence[Rows], dtype: Precision) -> None:
    """Raises if rounding to `dtype` could spoil a result. The queries come first among the `operands`."""
    suspects = [rows for rows in operands if rows.count and may_round(rows, dtype)]
    if not suspects or isinstance(measure, _ON_LABELS) or measure.info.name in _UNAFFECTED:
        return
    # A difference cancels only if both of its values are large, so one small operand clears them all.
    side = min(operands, key=lambda rows: rows.count) if len(operands) == 2 else operands[0]
    limit = 2 ** SIGNIFICAND_BITS[dtype]
    if side.count and measure.info.name not in _CENTRING and _is_small(side, limit // 2):
        return
    for rows in suspects:
        if not (_is_small(rows, limit) or _reads_integers(measure, operands, dtype)):
            _refuse_any_rounded(rows, dtype)


def _reads_integers(measure: Measure, operands: Sequence[Rows], dtype: Precision) -> bool:
    """Whether it is a custom measure that is given the integers themselves, for its bitwise operators."""
    setting = Setting(tuple(operands), operands[0].xp, operands[0].device, dtype, similarity=False)
    return measure.info.name == "custom" and not isinstance(measure.bind(setting).encode, OwnValues)


def may_round(rows: Rows, dtype: Precision) -> bool:
    return isinstance(rows, Table) or (is_wide_integer(rows.storage.dtype) and not always_fits(rows, dtype))


def _is_small(rows: Rows, limit: int) -> bool:
    """Whether all values are known to be less than `limit` in size, or cannot be looked at."""
    if isinstance(rows, Table) and rows.is_plain:
        return all(is_within(rows.window(span).floats(), limit) for span in window_spans(rows))
    if type(rows.storage) is np.ndarray:
        return is_within(rows.storage, limit)
    return all(is_within(values, limit) for _, values in _arrays(rows))


def _arrays(rows: Rows) -> Iterator[tuple[str, Array]]:
    """The values in pieces, each with the name that a message gives it."""
    if isinstance(rows, Table):
        yield from ((f"column {column.name!r} of {rows.name}", column.pool) for column in rows.columns())
        return
    for part in windows(rows):
        if not is_recorded(values := part.storage.data if rows.sparse else part.storage):
            yield rows.name, values


def _refuse_any_rounded(rows: Rows, dtype: Precision) -> None:
    for name, array in _arrays(rows):
        if (values := to_numpy(array)).dtype == object:
            changed = values.astype(dtype).astype(object) != values
            rounded = np.array([value for value in values[changed] if isinstance(value, int)])
        else:
            with np.errstate(invalid="ignore"):
                rounded = values[~converted(values, dtype)[1]] if values.dtype.kind in "iu" else values[:0]
        if rounded.size:
            wider = "pass dtype='float64', " if dtype == "float32" and abs(int(rounded[0])) < 2**53 else ""
            raise ValueError(
                f"{name} holds the integer {rounded[0]}, which {dtype} would round, so that differences "
                f"between rows would be lost; {wider}subtract a common offset from all rows, or cast them to "
                "floats to accept the rounding"
            )
