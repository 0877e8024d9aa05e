"""The four counts from which every binary coefficient is made."""

from __future__ import annotations

from typing import Any

from xpdist._api.matrices import cdist, paired
from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import Array, is_symbolic
from xpdist._base.handles import findable
from xpdist._base.hosting import hosted
from xpdist._base.options import only_options
from xpdist._inputs.reading import read, with_row_axis
from xpdist._measures.binary import SharedCount
from xpdist._run.results import Contingency


@findable
@hosted("x", "y")
def contingency(x: Any, y: Any = None, **options: Any) -> Contingency:
    """The two-by-two table of each row of `x` against each row of `y`. Any value but zero is present.

    Rows and options are as in `cdist`, and each count is an int64 array ``(..., n, m)``. A single vector
    has no axis of rows in the result, so two vectors give 0-d arrays.

    Examples
    --------
    >>> [int(count) for count in xd.contingency([1, 1, 0, 0, 0], [1, 0, 1, 1, 0])]
    [1, 1, 2, 1]
    """
    if is_symbolic(x):
        return as_operator("contingency", x=x, y=y, **options)
    given = [read(x, "x", allow_vector=True), read(x if y is None else y, "y", allow_vector=True)]
    left, right = (with_row_axis(rows).source for rows in given)
    xp, width = given[0].xp, given[0].width
    options = only_options(options, "contingency()") | {"dtype": "float32" if width <= 2**24 else "float64"}

    def whole(counts: Array) -> Array:
        return xp.astype(counts, xp.int64)

    both = whole(cdist(left, right, SharedCount(), **options))
    quietly = options | {"progress": False}
    in_x, in_y = (whole(paired(rows, rows, SharedCount(), **quietly)) for rows in (left, right))
    only_x, only_y = in_x[..., :, None] - both, in_y[..., None, :] - both
    kept = (..., *(slice(None) if len(rows.shape) > 1 else 0 for rows in given))
    return Contingency(*(count[kept] for count in (both, only_x, only_y, width - both - only_x - only_y)))
