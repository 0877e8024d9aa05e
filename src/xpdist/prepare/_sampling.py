"""Drawing rows at random."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpdist._base.hosting import hosted
from xpdist._base.options import flag, whole_number
from xpdist._inputs.frames import column_as_frame, is_frame
from xpdist._inputs.labels import HostArray
from xpdist._inputs.reading import recognise
from xpdist._statistics.data import coded, read_labels, taken


@hosted()
def sample(x: Any, size: float, *, replace: bool = False, stratify: Any = None, seed: Any = None) -> Any:
    """Rows drawn at random, in random order. An array, a frame, `Bits` or a sparse matrix stays one.

    Parameters
    ----------
    size
        How many rows to draw or, as a float up to 1.0, what share of them.
    replace
        Whether a row may be drawn more than once.
    stratify
        A label for each row, or the name of a column of them. Each label keeps its share of the rows as
        nearly as whole rows allow, and missing labels count as one more.
    seed
        As for ``np.random.default_rng``. A seed draws the same positions from any rows of the same number
        and labels, so ``np.arange(len(x))`` in place of `x` gives the positions.

    Examples
    --------
    >>> drawn = xd.prepare.sample(np.arange(9), 3, stratify=[0, 0, 0, 0, 0, 0, 1, 1, 1], seed=0)
    >>> np.sort(drawn) >= 6
    array([False, False,  True])
    """
    if isinstance(x, list | tuple) and len({len(row) for row in x if isinstance(row, list | tuple)}) > 1:
        # Transactions, or the terms of texts, differ in length.
        x = np.fromiter(x, dtype=object, count=len(x))
    rows, replace = recognise(x, "x"), flag("replace", replace)
    if not rows.shape:
        raise ValueError(f"x must hold rows, not the single value {x!r}")
    count = rows.shape[0]
    if isinstance(size, float | np.floating) and 0 < size <= 1:
        size = round(size * count)
    size = whole_number("size", size, 0, "a share between 0 and 1, or a whole number of rows")
    if size > count and not (replace and count):
        raise ValueError(f"size={size} is more than the {count} rows of x; lower it, or pass replace=True")
    random = np.random.default_rng(seed)
    if stratify is None or not size:
        positions = random.choice(count, size, replace=replace)
    else:
        strata = coded(read_labels(stratify, "stratify", x, count))[0] + 1
        positions = _stratified(strata, size, replace, random)
    if rows.sparse:
        return x.tocsr()[positions]
    if is_frame(x) or column_as_frame(x) is not None:
        # pandas and Arrow take rows by position, and Polars indexes by it.
        return x.take(positions) if hasattr(type(x), "take") else x[positions]
    if rows.storage is None:
        return np.asarray(x, dtype=None if isinstance(x, np.ndarray) else object)[positions]
    return taken(rows, positions)


def _stratified(strata: HostArray, size: int, replace: bool, random: np.random.Generator) -> HostArray:
    counts = np.bincount(strata)
    quotas, left_over = np.divmod(counts * size, len(strata))
    quotas[np.lexsort((random.random(len(counts)), -left_over))[: size - quotas.sum()]] += 1
    shuffled = random.permutation(len(strata))
    grouped = shuffled[np.argsort(strata[shuffled].astype(np.min_scalar_type(len(counts))), kind="stable")]
    owner = np.repeat(np.arange(len(counts)), quotas)
    starts = np.cumsum(quotas) - quotas
    within = random.integers(counts[owner]) if replace else np.arange(size) - starts[owner]
    return random.permutation(grouped[(np.cumsum(counts) - counts)[owner] + within])
