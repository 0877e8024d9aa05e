"""Reading the arguments that all calls share: the rows and the metric."""

from __future__ import annotations

import contextvars
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import is_cheap_to_read, to_numpy, tracks_gradient
from xpdist._base.options import OPTIONS, Options, for_passes
from xpdist._inputs.reading import StackedRows, check_together, read
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._inputs.unfolded import SparseFingerprints
from xpdist._measures.base import Measure
from xpdist._measures.registry import measure, measures

Metric = str | Measure | None

_OTHER_IN_RDKIT = "tanimoto", "dice", "tversky"


def read_operands(call: str, names: tuple[str, str], first: Any, second: Any) -> list[Rows]:
    """One operand, or two that are yet to be `matched`."""
    if isinstance(second, str | Measure):
        raise TypeError(
            f"{names[1]} must be rows, not the metric {second!r}; did you mean {call}({names[0]}, "
            f"metric={second!r})?"
        )
    if second is None:
        return [read(first, names[0])]
    x, y = read(first, names[0]), read(second, names[1])
    return [x, _beside(y, x)]


def matched(first: Rows, second: Rows | None = None) -> list[Rows]:
    """Both in one place, the first with its features in the order of the second."""
    if second is None:
        return [first]
    first = _beside(first, second)
    check_together(first, second)
    return [first.aligned_with(second), second]


def _beside(rows: Rows, other: Rows) -> Rows:
    """A list goes with NumPy rows even if it holds tensors, unless that would lose a gradient or a device."""
    listed = isinstance(rows, StackedRows) and other.xp is np
    if listed and is_cheap_to_read(rows.storage) and not tracks_gradient(rows.storage):
        return ArrayRows(to_numpy(rows.storage), rows.name)
    return rows


def leading_shape(operands: Sequence[Rows]) -> tuple[int, ...]:
    first, last = operands[0], operands[-1]
    if first.shape[:-2] == last.shape[:-2]:
        return first.shape[:-2]
    try:
        return np.broadcast_shapes(first.shape[:-2], last.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the leading axes of {first.name} (shape {first.shape}) and {last.name} (shape {last.shape}) "
            "do not broadcast; each must be equal or 1"
        ) from None


def read_metric(
    metric: Metric, params: dict[str, Any], operands: Sequence[Rows], similarity: bool
) -> Measure:
    """The measure that a call names, having checked that it suits the rows."""
    if "similarity" in params:
        raise TypeError(
            "this call takes no similarity=; use xd.similarity() for a matrix, min_similarity= in within(), "
            "or similarity=True in knn() and paired()"
        )
    if metric is None:
        metric = _default_name(params, operands, similarity)
    if isinstance(metric, str):
        found = measure(metric, **params)
    elif isinstance(metric, Measure):
        if params:
            raise TypeError(
                f"{next(iter(params))!r} is no option, and metric is an object that already has its "
                "parameters; set them where it is built, as in xd.measure('minkowski', p=3)"
            )
        found = metric
    elif isinstance(metric, numbers.Real):
        raise TypeError(f"metric must be a name or a Measure, not {metric!r}; did you mean p={metric!r}?")
    else:
        raise TypeError(
            f"metric must be a name or a Measure, not {metric!r}; xd.custom(term) builds your own"
        )
    for rows in operands:
        check_rows(found, rows)
    if similarity:
        require_similarity(found)
    return found.arranged(operands)


def check_rows(found: Measure, rows: Rows) -> None:
    if rows.sparse and not found.info.sparse:
        having = ", ".join(info.name for info in measures().values() if info.sparse)
        raise ValueError(
            f"{rows.name} is sparse, which metric {found.info.name!r} cannot read; use one of {having}, "
            f"or pass {rows.name}.toarray() if that fits in memory"
        )
    if isinstance(rows, SparseFingerprints) and not rows.binary and found.info.name in _OTHER_IN_RDKIT:
        raise ValueError(
            f"{rows.name} holds RDKit's counts, on which {found.info.name!r} is not what RDKit means by it; "
            "use 'ruzicka' for its Tanimoto and 'braycurtis' for its Dice, or fingerprints of bits"
        )
    found.check(rows)


def require_similarity(found: Measure) -> None:
    if not found.info.has_similarity:
        having = ", ".join(info.name for info in measures().values() if info.has_similarity)
        raise ValueError(
            f"metric {found.info.name!r} has no similarity of its own; convert its distances with "
            f"xd.to_similarity(d, method), or use one of {having}"
        )


def _default_name(params: dict[str, Any], operands: Sequence[Rows], similarity: bool) -> str:
    if "p" in params:
        return "minkowski"
    if any(isinstance(rows, BitRows) for rows in operands):
        return "tanimoto"
    if any(isinstance(rows, SparseFingerprints) for rows in operands):
        return "tanimoto" if all(rows.binary for rows in operands) else "ruzicka"
    if all(rows.binary for rows in operands):
        raise ValueError(
            f"{operands[0].name} holds booleans, which have no default metric; pass metric='tanimoto' for "
            "fingerprints or sets, 'hamming' to count mismatches, or 'euclidean' or 'cosine' to treat them "
            "as 0 and 1"
        )
    return "cosine" if similarity else "euclidean"


def learnt(found: Measure, operands: Sequence[Rows], options: Options) -> Measure:
    """The measure, fitted on `operands` if it has anything left to learn."""
    if found.fitted:
        return found
    context = contextvars.copy_context()
    context.run(OPTIONS.set, for_passes(options))
    return context.run(found.learn, operands)
