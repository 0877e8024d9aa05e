"""Refusing a pandas Series that has a value for each row of a frame, but in another order.

Values go with rows by position, whereas pandas matches them by label. Where the two differ either may be
meant: the Series may predate a sort of the frame, or be a result that was merely wrapped in a new Series.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from xpdist._base.arrays import is_instance

# The parameters of public calls that hold a value for each row of their first operand, and of their last.
_OF_FIRST = "exclude", "groups", "ids", "labels", "min_similarity", "order_by", "radius", "size"
_OF_LAST = "bias", "by", "mask", "stratify", "target", "values", "weights"


def check_row_order(first: Any, last: Any, arguments: Mapping[str, Any]) -> None:
    """A tuple of labels has those of both operands."""
    for names, rows in (_OF_FIRST, first), (_OF_LAST, last):
        for name in filter(arguments.__contains__, names):
            given = arguments[name]
            sides = zip(given, (first, last), strict=False) if type(given) is tuple else [(given, rows)]
            # A mask of two axes has the queries down its index.
            if any(_is_reordered(*side) for side in sides) and (name != "mask" or given.ndim == 1):
                raise ValueError(
                    f"{name} has the index of its rows in another order; pass {name}.loc[frame.index] to "
                    f"match them by label, or {name}.to_numpy() to match them by position"
                )


def _is_reordered(given: Any, rows: Any) -> bool:
    if not (_is_pandas(given) and _is_pandas(rows)) or given.index.equals(rows.index):
        return False
    # As Python's values, labels compare whatever the dtypes and levels of the two indexes are.
    own, theirs = given.index.tolist(), rows.index.tolist()
    return Counter(own) == Counter(theirs) and own != theirs


def _is_pandas(value: Any) -> bool:
    return is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")
