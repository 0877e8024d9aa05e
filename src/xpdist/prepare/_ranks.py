"""Turning ranks into numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, contiguous, detached, to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import MAY_BE_SPELLED
from xpdist._inputs.labels import HostArray, Vocabulary
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.declarations import declare
from xpdist._statistics.data import Data
from xpdist._statistics.shortcuts import sorted_columns
from xpdist.prepare._transform import Fitted, origin_for_ranks, refuse_infinity, transform

_CACHED_VALUES = 2**14


@picklable("prepare.rank_scale")
@dataclass(frozen=True, eq=False)
class Ranks(Fitted):
    located = "levels"

    levels: list[HostArray]
    """Of each column, in order."""
    declared: list[bool] = field(repr=False)
    """Whether they were given, so that no other value has a rank."""

    def _apply(self, data: Data) -> Array:
        xp, columns = data.xp, {}
        for place in np.flatnonzero(self.declared).tolist():
            column, levels = data.columns[place], self.levels[place]
            ordinal = Attribute(column.name, "ordinal", levels=Vocabulary(levels))
            ranks = column.per_row(ordinal.ranks(column, data.name).astype(np.float64))
            columns[place] = data.here(ranks[None] / max(len(levels) - 1, 1))
        for places in _groups(data, self.declared):
            columns[places[0]] = _interpolated(
                data, _numbers(data, places), [self.levels[at] for at in places]
            )
        if not columns:
            return data.result(data.floats)
        return data.result(contiguous(xp.concat([columns[place] for place in sorted(columns)]).mT))


def _groups(data: Data, declared: Sequence[bool]) -> Iterator[range]:
    """Neighbouring columns without declared levels, as many at a time as stay in the cache."""
    step, start = max(_CACHED_VALUES // max(data.count, 1), 1), 0
    for stop in [*np.flatnonzero(declared).tolist(), data.width]:
        yield from (range(first, min(first + step, stop)) for first in range(start, stop, step))
        start = stop + 1


def _numbers(data: Data, places: range) -> Array:
    """Shape (columns, rows), in float64."""
    if not data.is_numeric_array:
        return np.stack([data.numbers_of(data.columns[place]).floats() for place in places])
    columns = contiguous(detached(data.numbers)[:, places.start : places.stop].mT)
    return data.xp.astype(columns, data.xp.float64, copy=False)


def _interpolated(data: Data, values: Array, levels: Sequence[HostArray]) -> Array:
    """The scaled ranks of some `_numbers`."""
    xp, sizes = data.xp, np.array([len(own) for own in levels])
    starts, known = np.cumsum(sizes) - sizes, data.here(np.concatenate([*levels, [np.nan] * 2]))
    # Searching in ascending order is several times quicker, and pays for the sort.
    order = np.argsort(values) if xp is np else xp.argsort(values, stable=False)
    order = xp.reshape(order + data.here(np.arange(len(levels)) * data.count)[:, None], (-1,))
    values = xp.reshape(xp.take(xp.reshape(values, (-1,)), order), values.shape)
    # With its ends left out, a column's levels count the intervals that lie below a value.
    inner = zip((starts + 1).tolist(), (starts + sizes - 1).tolist(), strict=True)
    below = xp.stack(
        [
            xp.searchsorted(known[start:stop], values[place, :], side="right")
            if start < stop
            else data.here(np.zeros(data.count, np.int64))
            for place, (start, stop) in enumerate(inner)
        ]
    )
    places = xp.reshape(below + data.here(starts)[:, None], (-1,))
    low, high = (xp.reshape(xp.take(ends, places), values.shape) for ends in (known, known[1:]))
    ranks = xp.astype(below, xp.float64) + xp.clip((values - low) / (high - low), 0.0, 1.0)
    ranks = ranks / data.here(sizes - 1.0)[:, None]
    if sizes.min() < 2:
        flat = xp.where(xp.isnan(values), values, data.here(np.where(sizes, 0.0, np.nan))[:, None])
        ranks = xp.where(data.here(sizes < 2)[:, None], flat, ranks)
    if xp is not np:
        return xp.reshape(xp.take(xp.reshape(ranks, (-1,)), xp.argsort(order, stable=False)), values.shape)
    values.put(order, ranks)
    return values


@transform()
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
    given = {
        name: known.labels
        for name, known in declare({}, by_column, None, None).resolved(names, set(), named).levels.items()
    }
    for column in [] if x.is_numeric_array else x.columns:
        if column.name not in given and column.levels is not None:
            given[column.name] = column.levels
        elif column.name not in given and column.content in MAY_BE_SPELLED:
            raise TypeError(
                f"{x.title(column.name)} holds labels that have no order; give it, as in "
                f"ordinal={{{column.name!r}: ['low', 'high']}}, or use one_hot"
            )
    declared = [name in given for name in names]
    origin = origin_for_ranks(x, skipped=given)
    rows = x.less(origin)
    with x.arithmetic():
        found = (levels for places in _groups(x, declared) for levels in _distinct(rows, places))
        levels = [given[name] if name in given else next(found) for name in names]
    return Ranks(x.layout, levels, declared).moved(origin)


def _distinct(data: Data, places: range) -> list[HostArray]:
    ordered = to_numpy(sorted_columns(_numbers(data, places).mT))
    if (infinite := np.isinf(ordered)).any():
        refuse_infinity(data, places[int(infinite.any(axis=1).argmax())])
    is_new = ordered == ordered
    is_new[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    levels, ends = ordered[is_new], np.cumsum(np.count_nonzero(is_new, axis=1)).tolist()
    return [levels[start:stop] for start, stop in itertools.pairwise([0, *ends])]
