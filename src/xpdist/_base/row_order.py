"""Refusing a pandas Series that has a value for each row of a frame, but in another order.

Values go with rows by position, whereas pandas matches them by label. Where the two differ either may be
meant: the Series may predate a sort of the frame, or be a result that was merely wrapped in a new Series.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from xpdist._base.arrays import is_instance

# The parameters of public calls that hold a value for each row.
PER_ROW = frozenset(
    ("bias", "by", "exclude", "groups", "ids", "labels", "mask", "min_similarity", "order_by", "radius")
) | {"size", "stratify", "target", "values", "weights"}


def _index_of(value: Any) -> Any:
    is_pandas = is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")
    return value.index if is_pandas else None


def check_row_order(operands: Iterable[Any], arguments: Mapping[str, Any]) -> None:
    """Raises if an argument has the index of one of the `operands` in another order, and of none as it is."""
    indexes = [index for index in map(_index_of, operands) if index is not None]
    for name in PER_ROW.intersection(arguments) if indexes else ():
        sides = arguments[name] if type(arguments[name]) is tuple else (arguments[name],)
        for own in map(_index_of, sides[:2]):
            if own is None or any(map(own.equals, indexes)):
                continue
            if any(len(own) == len(index) and own.isin(index).all() for index in indexes):
                raise ValueError(
                    f"{name} has the index of the rows in another order; pass {name}.loc[frame.index] to "
                    f"match them by label, or {name}.to_numpy() to match them by position"
                )
