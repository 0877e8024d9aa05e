"""Keeping the columns that tell most, and dropping those that repeat others."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from xpdist._analysis.associations import MOST_LABELS, Method, Variables
from xpdist._base.hosting import hosted
from xpdist._base.options import flag, whole_number
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._inputs.new_frames import Style
from xpdist._measures.base import real_parameter
from xpdist._statistics.correlations import pearson
from xpdist._statistics.cross_tables import CrossTable, correlation_ratios
from xpdist._statistics.data import Data, Layout, one_of, read_data
from xpdist._statistics.naming import Columns
from xpdist.prepare._passing import as_array, given_columns, matched
from xpdist.prepare._transform import chosen_and_target, transform


@picklable("prepare.select")
@dataclass(frozen=True, eq=False)
class KeptColumns:
    layout: Layout = field(repr=False)
    columns: list[Hashable]
    """The names or positions of those that are kept, in their order in the fitted data."""
    scores: dict[Hashable, float]
    """The association with any target of each column that was judged, greatest first."""
    as_frame: bool = field(default=False, repr=False)

    @hosted("x")
    def __call__(self, x: Any, *, as_frame: bool | None = None) -> Any:
        data, style = read_data(x), Style.of(x)
        place_of = {name: place for place, name in enumerate(self.layout.names)}
        places = matched(data, self.layout, [place_of[name] for name in self.columns])[0]
        if flag("as_frame", self.as_frame if as_frame is None else as_frame) or style.library:
            names = data.layout.names if data.layout.named else self.layout.names
            return style.frame(
                [names[place] for place in places], list(given_columns(x, data, places).values())
            )
        if data.rows.storage is None:
            return as_array(data.only(places).columns, data.count)
        return data.values_of(places)


@transform(lambda x: x)
def select(
    x: Any,
    *,
    max_association: float | None = None,
    target: Any = None,
    k: int | None = None,
    method: Method | None = None,
    columns: Columns = None,
    as_frame: bool = False,
) -> KeptColumns:
    """Some of the columns, unchanged and in their order. A frame stays one.

    ``select.fit`` has the `columns` that are kept, and the `scores` against the target.

    Parameters
    ----------
    max_association
        A column is dropped if its association with one that is kept exceeds this, and that one has a value
        in at least half of its rows. Columns are tried in order, or best first if there is a `target`.
    target, k
        A value for each row, or the name of a column of them, which is left out of the result. The `k`
        columns most associated with it are kept. Each score is scaled by the share of rows that it rests on.
    method
        One of `associations`, whose sign is ignored. By default two columns that have an order are compared
        by Pearson's correlation, one with labels by the correlation ratio, and two of labels by Cramér's V,
        the last two less what chance gives. A target of at most 20 distinct whole numbers holds labels.
    columns
        The columns to judge. All others are kept.

    Examples
    --------
    >>> xd.prepare.select([[1, 2, 5], [2, 4, 1], [3, 6, 4]], max_association=0.9)
    array([[1, 5],
           [2, 1],
           [3, 4]])
    """
    most = _checked(max_association, target, k, method)
    whole = read_data(x)
    judged, goal, own_place = chosen_and_target(whole, columns, target)
    if k is not None and (k := whole_number("k", k, 1, "a whole number of columns")) > len(judged):
        raise ValueError(f"k={k} is more than the {len(judged)} columns to choose from; lower it")
    variables, names = Variables(whole.only(judged)), whole.layout.names
    with np.errstate(all="ignore"):
        scores = np.empty(0) if goal is None else _scores(variables, goal, method)
        order = range(len(judged)) if goal is None else np.argsort(-scores, kind="stable").tolist()
        repeats, kept = None if most is None else _repeats(variables, most, method), list[int]()
        for place in order:
            if len(kept) != k and not (repeats and repeats(place, kept)):
                kept.append(place)
    dropped = {*judged, own_place} - {judged[place] for place in kept}
    return KeptColumns(
        whole.layout,
        [name for place, name in enumerate(names) if place not in dropped],
        {} if goal is None else {names[judged[place]]: float(scores[place]) for place in order},
        flag("as_frame", as_frame),
    )


def _checked(max_association: Any, target: Any, k: Any, method: Any) -> float | None:
    if method is not None:
        one_of("method", method, get_args(Method))
    if k is not None and target is None:
        raise ValueError(f"k={k!r} keeps the columns most associated with a target; pass target= too")
    if max_association is None:
        if k is None:
            raise ValueError("select needs max_association= to drop redundant columns, or target= with k=")
        return None
    most = real_parameter("max_association", max_association)
    if not 0 <= most <= (np.inf if method == "mutual_information" else 1):
        raise ValueError(
            f"max_association must be from 0 to 1, or in bits from 0 up, not {max_association!r}"
        )
    return most


def _scores(variables: Variables, goal: Data, method: str | None) -> HostArray:
    target = Variables(goal)
    has_target, values = target.known[0], target.columns[0]
    if len(distinct := values.distinct()) < 2:
        raise ValueError("target has fewer than two distinct values, so no column can be associated with it")
    shares = np.count_nonzero(variables.known & has_target, axis=1) / np.count_nonzero(has_target)
    if method is not None:
        return abs(variables.associations(method, target)[:, 0]) * shares
    if values.content == "numbers" and len(distinct) <= MOST_LABELS and not (distinct % 1).any():
        target = Variables(goal, nominal=[0])
    return _by_kind(variables, target)[:, 0] * shares


def _by_kind(first: Variables, second: Variables) -> HostArray:
    """The association of each column of `first` with each of `second`, by a measure that suits the pair."""
    found, is_square = np.empty((first.data.width, second.data.width)), first is second
    x = first.amounts(first.ordered)
    y = x if is_square else second.amounts(second.ordered)
    if len(x) and len(y):
        found[np.ix_(first.ordered, second.ordered)] = abs(pearson(x, None if is_square else y))
    for j in second.unordered if len(x) else ():
        found[first.ordered, j] = correlation_ratios(x, second.labels(j))
    for i in first.unordered:
        if len(y):
            found[i, second.ordered] = (
                found[first.ordered, i] if is_square else correlation_ratios(y, first.labels(i))
            )
        for j in second.unordered:
            is_known = is_square and j < i
            found[i, j] = (
                found[j, i] if is_known else CrossTable(first.labels(i), second.labels(j)).corrected_cramer()
            )
    return found


def _repeats(variables: Variables, most: float, method: str | None) -> Callable[[int, list[int]], bool]:
    """A test of whether the column at some position repeats one of those that are kept."""
    found = _by_kind(variables, variables) if method is None else abs(variables.associations(method))

    def repeats(place: int, kept: list[int]) -> bool:
        rivals = np.array(kept, np.int64)[found[place, kept] > most]
        if not len(rivals):
            return False
        own = variables.known[place]
        return any(
            2 * np.count_nonzero(variables.known[rival] & own) >= np.count_nonzero(own) for rival in rivals
        )

    return repeats
