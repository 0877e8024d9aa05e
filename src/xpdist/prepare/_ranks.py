"""Turning ranks into numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, contiguous, detached, is_host, to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import MAY_BE_SPELLED
from xpdist._inputs.labels import HostArray, Vocabulary
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.declarations import declare
from xpdist._statistics.data import Data
from xpdist._statistics.quantiles import runs_of, sort_columns, split
from xpdist.prepare._transform import Fitted, column_transform, origin_for_ranks, refuse_infinity


@picklable("prepare.rank_scale")
@dataclass(frozen=True, eq=False)
class Ranks(Fitted):
    located = "levels"

    levels: list[HostArray]
    """The levels of each column, in order."""
    declared: list[bool] = field(repr=False)
    """Whether a column's levels were given, so that no other value has a rank."""

    def _apply(self, data: Data) -> Array:
        if not data.width:
            return data.result(data.floats)
        xp, values = np if is_host(data.xp, data.device) else data.xp, _numbers(data, self.declared)
        values, ranks = to_numpy(values) if xp is np else values, []
        for place, levels in enumerate(self.levels):
            if self.declared[place]:
                column = data.columns[place]
                ordinal = Attribute(column.name, "ordinal", levels=Vocabulary(levels))
                own = column.per_row(ordinal.ranks(column, data.name).astype(np.float64))
                ranks.append(own if xp is np else data.here(own))
            else:
                ranks.append(_interpolated(data, values[place, :], levels))
        # A column with a single level gives 0, and one with none gives NaN.
        tops = np.array([len(own) - 1.0 or np.inf if len(own) else np.nan for own in self.levels])
        return data.result(contiguous(data.here(xp.stack(ranks)).mT) / data.here(tops))


def _numbers(data: Data, declared: Sequence[bool]) -> Array:
    """The float64 values in shape (columns, rows). Those of a `declared` column mean nothing."""
    if data.is_numeric_array:
        return data.xp.astype(contiguous(detached(data.numbers).mT), data.xp.float64, copy=False)
    values = np.zeros((data.width, data.count))
    for place in np.flatnonzero(np.logical_not(declared)):
        values[place] = data.numbers_of(data.columns[place]).floats()
    return values


def _interpolated(data: Data, values: Array, levels: HostArray) -> Array:
    """The rank of each value among the `levels`. With fewer than two, only whether it is NaN matters."""
    levels = levels if len(levels) > 1 else np.arange(2.0)
    if isinstance(values, np.ndarray):
        # Searching a long column in ascending order is several times quicker, which pays for the sort.
        order, ranks = values.argsort() if len(values) > 256 else slice(None), np.empty(len(values))
        ranks[order] = np.interp(values[order], levels, np.arange(float(len(levels))))
        return ranks
    xp, known = data.xp, data.here(levels)
    below = xp.clip(xp.searchsorted(known, values, side="right") - 1, 0, len(levels) - 2)
    low, high = xp.take(known, below), xp.take(known, below + 1)
    return xp.astype(below, xp.float64) + xp.clip((values - low) / (high - low), 0.0, 1.0)


@column_transform
def rank_scale(x: Data, ordinal: Any = None) -> Ranks:
    """Each value's rank among the M levels of its column, from 0, over M - 1.

    The levels are those declared, those of ordered categories, or else a column's distinct numbers. A later
    number between two of those is ranked in proportion, and one beyond them as the nearest.
    ``rank_scale.fit`` has `levels`.

    Parameters
    ----------
    ordinal
        The levels in order: one list for every column or, as in `Gower`, a mapping from columns to lists.

    Examples
    --------
    >>> xd.prepare.rank_scale(["good", "poor", "fair"], ["poor", "fair", "good"])
    array([1. , 0. , 0.5])
    """
    names, named = x.layout
    by_column = ordinal if ordinal is None or isinstance(ordinal, Mapping) else dict.fromkeys(names, ordinal)
    stated = declare({}, by_column, None, None).resolved(names, set(), named).levels
    given = {name: known.labels for name, known in stated.items()}
    for column in [] if x.is_numeric_array else x.columns:
        if column.name not in given and column.levels is not None:
            given[column.name] = column.levels
        elif column.name not in given and column.content in MAY_BE_SPELLED:
            raise TypeError(
                f"{x.title(column.name)} holds labels that have no order; give it, as in "
                f"ordinal={{{column.name!r}: ['low', 'high']}}, or use one_hot"
            )
    declared, origin = [name in given for name in names], origin_for_ranks(x, skipped=given)
    with x.arithmetic():
        ordered = to_numpy(sort_columns(_numbers(x.less(origin), declared).mT))
    if (infinite := np.isinf(ordered).any(axis=1) & np.logical_not(declared)).any():
        refuse_infinity(x, int(infinite.argmax()))
    distinct, _, offsets = runs_of(ordered)
    levels = [given.get(name, own) for name, own in zip(names, split(distinct, offsets), strict=True)]
    return Ranks(x.layout, levels, declared).moved(origin)
