"""What the user says of the columns, checked as far as is possible without data."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpdist._base.arrays import is_array, to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import NUMBERS, TEMPORAL, Column, listed
from xpdist._inputs.kinds import dated
from xpdist._inputs.labels import NO_CODE, Vocabulary, column_name
from xpdist._measures.base import real_parameter
from xpdist._measures.gower.attributes import Kind
from xpdist._measures.registry import suggestion


@picklable("Gower.declarations")
@dataclass(frozen=True)
class Declarations:
    kinds: dict[Hashable, Kind]
    levels: dict[Hashable, Vocabulary]
    weights: dict[Hashable, float]
    ranges: dict[Hashable, Column]
    """Each column holds the two ends of a range."""
    min_shared: float = 0.0

    def __str__(self) -> str:
        """As the arguments that declare the same."""
        arguments: dict[str, Any] = {}
        for column, kind in self.kinds.items():
            arguments.setdefault(kind, []).append(column)
        arguments["ordinal"] = {column: levels.labels.tolist() for column, levels in self.levels.items()}
        arguments["weights"] = self.weights
        arguments["ranges"] = {name: tuple(ends.pool[[0, -1]].tolist()) for name, ends in self.ranges.items()}
        arguments["min_shared"] = self.min_shared
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items() if value)

    def resolved(self, names: Sequence[Hashable], also: Set[Hashable], named: bool) -> Declarations:
        """The same for columns with `names`. Columns that only some rows have, `also`, may be ignored."""
        known = set(names)

        def find(argument: str, column: Any) -> Hashable:
            if column in known or (argument == "ignore" and column in also):
                return column
            return _counted_from_end(argument, column, names, named)

        return Declarations(
            _kinds((find(kind, column), kind) for column, kind in self.kinds.items()),
            {find("ordinal", column): levels for column, levels in self.levels.items()},
            {find("weights", column): weight for column, weight in self.weights.items()},
            {find("ranges", column): ends for column, ends in self.ranges.items()},
            self.min_shared,
        )


def _counted_from_end(argument: str, column: Any, names: Sequence[Hashable], named: bool) -> int:
    """The position that a `column` which is not among the `names` stands for. Raises if there is none."""
    # Some columns of an array keep their positions as names, and then have no end to count from.
    if named or list(names) != list(range(len(names))):
        hint = suggestion(str(column), [name for name in names if isinstance(name, str)])
        have = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
        raise ValueError(f"{argument} names column {column!r}, but the columns are {have}.{hint}")
    if isinstance(column, int) and -len(names) <= column < 0:
        return column + len(names)
    raise ValueError(
        f"{argument} names column {column!r}, but the rows are an array of {len(names)} columns; "
        "give positions counted from 0, or pass a data frame"
    )


def places_of(argument: str, columns: Any, names: Sequence[Hashable], named: bool) -> list[int]:
    """The positions among `names` of one column or of several distinct ones, in the order given."""
    known, places = {name: place for place, name in enumerate(names)}, {}
    for column in _columns(argument, columns):
        place = known[column] if column in known else _counted_from_end(argument, column, names, named)
        if place in places:
            raise ValueError(f"{argument} names column {column!r} twice; keep one")
        places[place] = column
    return list(places)


def declare(
    lists: dict[Any, Any], ordinal: Any, weights: Any, ranges: Any, min_shared: Any = 0
) -> Declarations:
    if not 0 <= (share := real_parameter("min_shared", min_shared)) <= 1:
        raise ValueError(f"min_shared is a share of the weight, from 0 to 1, not {min_shared!r}")
    orders = _items("ordinal", ordinal, "its levels in order", "['low', 'high']")
    levels = {column: _levels(column, given) for column, given in orders}
    kinds = [(column, kind) for kind, given in lists.items() for column in _columns(kind, given)]
    return Declarations(
        _kinds([*kinds, *((column, "ordinal") for column in levels)]),
        levels,
        {column: _weight(column, given) for column, given in _items("weights", weights, "a number", "2")},
        {column: _ends(column, given) for column, given in _items("ranges", ranges, "(low, high)", "(0, 1)")},
        share,
    )


def _kinds(pairs: Iterable[tuple[Hashable, Kind]]) -> dict[Hashable, Kind]:
    kinds: dict[Hashable, Kind] = {}
    for column, kind in pairs:
        if kinds.setdefault(column, kind) != kind:
            raise ValueError(f"column {column!r} is declared both {kinds[column]} and {kind}; keep one")
    return kinds


def _values(given: Any) -> list[Any]:
    if isinstance(given, np.ndarray) and given.dtype.kind in "mM":
        return list(given)
    return to_numpy(given).tolist() if is_array(given) else list(given)


def _column(argument: str, column: Any) -> Hashable:
    column = column.item() if isinstance(column, np.generic) else column
    if isinstance(column, bool) or not isinstance(column, Hashable):
        raise TypeError(
            f"{argument} takes the names or positions of columns, not {column!r}; "
            "np.flatnonzero(mask) gives the positions of a mask"
        )
    return column_name(column)


def _columns(argument: str, given: Any) -> list[Hashable]:
    if given is None:
        return []
    single = isinstance(given, str | numbers.Number) or not (isinstance(given, Iterable) or is_array(given))
    return [_column(argument, column) for column in ([given] if single else _values(given))]


def _items(argument: str, given: Any, meaning: str, example: str) -> list[tuple[Hashable, Any]]:
    if given is None:
        return []
    if not isinstance(given, Mapping) and not hasattr(given, "items"):
        raise TypeError(
            f"{argument} must map each column to {meaning}, as in {argument}={{column: {example}}}, "
            f"not {given!r}"
        )
    return [(_column(argument, column), value) for column, value in given.items()]


def _in_order(given: Any) -> list[Any] | None:
    ordered = (isinstance(given, Iterable) or is_array(given)) and not isinstance(given, str | Set | Mapping)
    return _values(given) if ordered and getattr(given, "ndim", 1) == 1 else None


def _levels(column: Hashable, given: Any) -> Vocabulary:
    if not (values := _in_order(given)):
        raise TypeError(f"ordinal must list the levels of column {column!r} in order, not {given!r}")
    levels = listed(column, values)
    if len(levels.pool) < len(values):
        raise ValueError(f"the levels of column {column!r} must be distinct and not missing, not {values!r}")
    return Vocabulary(levels.pool)


def _weight(column: Hashable, given: Any) -> float:
    weight = real_parameter(f"the weight of column {column!r}", given)
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"the weight of column {column!r} is {given}, but weights must be finite and not negative; "
            "a weight of 0 leaves a column out"
        )
    return weight


def _ends(column: Hashable, given: Any) -> Column:
    ends = dated(listed(column, _in_order(given) or []))
    assert ends.codes is not None
    if len(ends) == 2 and ends.content in NUMBERS + TEMPORAL and NO_CODE not in ends.codes:
        low, high = ends.bounds()
        if -math.inf < low and high < math.inf and ends.pool[0] <= ends.pool[-1]:
            return ends
    raise ValueError(
        f"the range of column {column!r} must be (low, high), both finite and in that order, not {given!r}"
    )
