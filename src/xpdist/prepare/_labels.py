"""Turning labels and ranks into numbers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpdist._arrays import Array, contiguous, detached, to_numpy
from xpdist._engines.capacity import check_fits
from xpdist._inputs.columns import MAY_BE_SPELLED, Column, Content, comparable
from xpdist._inputs.labels import HostArray, Vocabulary
from xpdist._knowing.data import Data, coded, codes_in
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.declarations import declare
from xpdist.prepare._transform import Fitted, refuse_infinity, transform


def _check_content(data: Data, column: Column, fitted: Content) -> None:
    if not column.is_blank() and not comparable(column.content, fitted):
        raise TypeError(
            f"{data.title(column.name)} holds {column.content}, but the fitted data held {fitted}; "
            "give the column one type throughout"
        )


@dataclass(frozen=True, eq=False)
class Indicators(Fitted):
    known: list[tuple[Content, Vocabulary]] = field(repr=False)

    @property
    def labels(self) -> list[tuple[Hashable, Any]]:
        """The column and the label that each column of the result stands for."""
        each = zip(self.layout.names, self.known, strict=True)
        return [(name, label) for name, (_, known) in each for label in known.labels.tolist()]

    def _apply(self, data: Data) -> Array:
        xp, width = data.xp, sum(len(known) for _, known in self.known)
        advice = "Pass only columns with few labels, or discretize those that hold amounts first."
        check_fits(xp, data.device, 2 * data.count * width, f"A result with {width:,} columns", advice)
        parts = [xp.zeros((data.count, 0), dtype=xp.bool, device=data.device)]
        for column, (content, known) in zip(data.columns, self.known, strict=True):
            _check_content(data, column, content)
            parts.append(data.here(codes_in(known, column))[:, None] == data.here(np.arange(len(known))))
        return xp.concat(parts, axis=1)


@transform()
def one_hot(x: Data) -> Indicators:
    """A column of booleans for each label of each column, in sorted order or that of ordered categories.

    A missing value, or a label that was not fitted, is false in all. ``one_hot.fit`` has `labels`.

    Examples
    --------
    >>> xd.prepare.one_hot(["b", "a", None])
    array([[False,  True],
           [ True, False],
           [False, False]])
    """
    return Indicators(x.layout, [(column.content, Vocabulary(coded(column)[1])) for column in x.columns])


@dataclass(frozen=True, eq=False)
class Ranks(Fitted):
    levels: list[HostArray]
    """Of each column, in order."""
    declared: list[bool] = field(repr=False)
    """Whether they were given, so that no other value has a rank."""

    def _apply(self, data: Data) -> Array:
        columns = []
        for place, (levels, declared) in enumerate(zip(self.levels, self.declared, strict=True)):
            if declared:
                column = data.columns[place]
                ordinal = Attribute(column.name, "ordinal", levels=Vocabulary(levels))
                ranks = data.here(column.per_row(ordinal.ranks(column, data.name).astype(np.float64)))
            else:
                ranks = _interpolated(data, _numbers(data, place), levels)
            columns.append(ranks / max(len(levels) - 1, 1))
        return data.stacked(columns)


def _numbers(data: Data, place: int) -> Array:
    if not data.is_numeric_array:
        return data.numbers_of(data.columns[place]).floats()
    return contiguous(data.xp.astype(detached(data.numbers)[:, place], data.xp.float64))


def _interpolated(data: Data, values: Array, levels: HostArray) -> Array:
    xp = data.xp
    if len(levels) < 2:
        return xp.where(xp.isnan(values) | (not len(levels)), xp.nan, xp.zeros_like(values))
    # Searching in ascending order is several times quicker, and pays for the sorts.
    known, order = data.here(levels), xp.argsort(values, stable=False)
    values = xp.take(values, order)
    below = xp.clip(xp.searchsorted(known, values, side="right") - 1, 0, len(levels) - 2)
    low, high = xp.take(known, below), xp.take(known, below + 1)
    ranks = xp.astype(below, xp.float64) + xp.clip((values - low) / (high - low), 0.0, 1.0)
    return xp.take(ranks, xp.argsort(order, stable=False))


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
    with x.arithmetic():
        levels = [given[name] if name in given else _distinct(x, place) for place, name in enumerate(names)]
    return Ranks(x.layout, levels, [name in given for name in names])


def _distinct(data: Data, place: int) -> HostArray:
    values = _numbers(data, place)
    levels = np.sort(to_numpy(data.xp.unique_values(values[values == values])))
    if np.isinf(levels).any():
        refuse_infinity(data, place)
    return levels
