"""The int8 codes of a corpus as plain arrays, which a file can hold. docs/prefilter.md gives the layout.

Saved files depend on this layout, so any change to it needs a new `LAYOUT` name.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import ITEM_BYTES, Array, is_contiguous
from xpdist._base.spans import ceil_div

LAYOUT = "int8.v1"
# A panel holds this many rows. Panels come in whole groups, as the widest tile reads a group at once.
PANEL_ROWS, PANEL_GROUP = 16, 4
# Each row has this many 32-bit words between its code and its reductions.
BOUND_WORDS = 5


def panel_count(rows: int) -> int:
    return PANEL_GROUP * ceil_div(rows, PANEL_GROUP * PANEL_ROWS)


class StoredCodes(NamedTuple):
    form: Array
    """The words of a row's code and of its reductions, and a digest of all that their values depend on."""
    centre: Array
    factors: Array
    scale: Array
    panels: Array

    def named(self) -> dict[str, Array]:
        return {f"{LAYOUT}.{name}": array for name, array in self._asdict().items()}

    @staticmethod
    def among(arrays: Mapping[str, Array], m: int, d: int) -> StoredCodes | None:
        """The codes of m rows of d features, or None if no array has this layout. Raises if they misfit."""
        if not any(name.startswith(f"{LAYOUT}.") for name in arrays):
            return None

        def checked(field: str, shape: tuple[int, ...], *dtypes: str) -> Array:
            array = arrays.get(name := f"{LAYOUT}.{field}")
            if not isinstance(array, np.ndarray):
                raise ValueError(f"the stored codes lack the array {name}")
            if array.shape != shape or array.dtype not in dtypes or not is_contiguous(array):
                raise ValueError(
                    f"{name} is {array.dtype} of shape {array.shape}, but for {m} rows of {d} features it "
                    f"must be aligned, contiguous {' or '.join(dtypes)} of shape {shape}"
                )
            return array

        # The copy cannot change after it has been checked, as a mapped file could.
        form = checked("form", (3,), "int64").copy()
        code, reductions, _ = form.tolist()
        if code not in (0, ceil_div(d, 4)) or reductions < 0:
            raise ValueError(f"{LAYOUT}.form is {form.tolist()}, which does not suit rows of {d} features")
        centre = checked("centre", (d,), *ITEM_BYTES)
        factors, scale = checked("factors", (d,), centre.dtype.name), checked("scale", (1,), "float64")
        shape = panel_count(m), code + BOUND_WORDS + reductions, PANEL_ROWS
        return StoredCodes(form, centre, factors, scale, checked("panels", shape, "int32"))
