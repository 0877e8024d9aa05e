"""Silhouettes, from each row's sum of distances to each cluster."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpdist._api.reduce import reduce
from xpdist._base.arrays import Array, untraced
from xpdist._base.hosting import hosted
from xpdist._base.options import current_options
from xpdist._base.spans import spans
from xpdist._run.arguments import Metric
from xpdist._statistics.data import coded, read_labels
from xpdist.cluster._centres import addable
from xpdist.cluster._space import Space

# The most sums that are held at once, and the most rows between two updates of the progress bar.
_SUMS, _ROWS = 2**22, 2**13


@untraced
@hosted()
def silhouette(x: Any, labels: Any, metric: Metric = None, **params: Any) -> Array:
    """How well each row fits its cluster, from -1 to 1: ``(b - a) / max(a, b)``.

    `a` is its mean distance to the other rows of its cluster, and `b` the least mean distance to the rows of
    another. A row that is alone in its cluster gets 0.

    Parameters
    ----------
    labels
        A number or a string for each row. Rows whose label is -1 or missing are left out, and get NaN.
    metric, **params
        As in `cdist`. Distances must be finite and not negative.

    Examples
    --------
    >>> xd.cluster.silhouette([[0], [2], [8], [50]], [0, 0, 1, -1])
    array([0.75      , 0.66666667, 0.        ,        nan])
    """
    space = Space.read(x, metric, params)
    codes, names = coded(read_labels(labels, "labels", None, len(space)))
    kept = np.flatnonzero(
        ~np.isin(codes, [-1, *(code for code, name in enumerate(names.tolist()) if name == -1)])
    )
    # Runs of equal labels are quicker to add up.
    kept = kept[np.argsort(codes[kept], kind="stable")]
    _, codes, sizes = np.unique(codes[kept], return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError(f"labels must name at least 2 clusters other than -1, not {len(sizes)}")
    rows, by = space.take(kept), space.placed(codes)
    own = rows.own_distances()
    result = np.full(len(space), np.nan, own.dtype)
    room = min(_SUMS, (current_options(space.options).max_memory or 32 * _SUMS) // 32)
    with space.progress(len(kept), "rows") as bar:
        for span in spans(len(kept), min(room // len(sizes), _ROWS)):
            sums = addable(rows.window(span).run(reduce, rows, by=by), space)
            home, others = (np.arange(len(sums)), codes[span]), sizes[codes[span]] - 1
            a = (sums[home] - own[span]) / np.maximum(others, 1)
            means = sums / sizes
            means[home] = np.inf
            b = means.min(axis=1)
            scale = np.maximum(a, b)
            result[kept[span]] = np.divide(
                b - a, scale, out=np.zeros_like(b), where=(others > 0) & (scale > 0)
            )
            bar.update(len(sums))
    return space.placed(result)
