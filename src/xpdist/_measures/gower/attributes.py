"""What a fitted measure knows of each column, and the values that a column may hold."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Hashable
from typing import Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from xpdist._base.pickling import picklable
from xpdist._inputs.columns import MAY_BE_SPELLED, NUMBERS, TEMPORAL, Column, Content, comparable
from xpdist._inputs.kinds import parsed
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary
from xpdist._inputs.offsets import Exact

Kind: TypeAlias = Literal["numeric", "log", "ordinal", "nominal", "asymmetric", "ignore"]

ABSENT_PRESENT = Vocabulary(np.array([0, 1]))


@picklable("Gower.attribute")
class Attribute(NamedTuple):
    """One column as Gower's measure treats it."""

    name: Hashable
    kind: Kind
    weight: float = 1.0
    content: Content = "nothing"
    """What it held, after text declared numeric was read as numbers or dates."""
    bounds: tuple[Exact, Exact] | None = None
    """The range of a numeric or log column that had any value. Times are in microseconds."""
    levels: Vocabulary | None = None
    """The levels, in order, of an ordinal or asymmetric column."""
    labels: Vocabulary | None = None
    """The labels that a column compared `by_label` held, if they were kept."""

    @property
    def counts(self) -> bool:
        return self.kind != "ignore" and self.weight > 0

    @property
    def measured(self) -> bool:
        return self.kind in ("numeric", "log")

    @property
    def by_label(self) -> bool:
        """Whether values are only ever equal or not, as they also are where the range is 0."""
        is_constant = not self.bounds or self.bounds[0] == self.bounds[1]
        return self.kind == "nominal" or (self.measured and is_constant)

    @property
    def unsettled(self) -> bool:
        """Whether the column had no values to tell its kind by, or too few to have a range."""
        return self.by_label if self.measured else self.content == "nothing"

    def checked(self, column: Column, owner: str) -> Column:
        """`column` in the form in which this attribute reads it. Raises if a value has no meaning here."""
        if column.content == "nested values":
            self._refuse(owner, "lists or records, which have no distance", "ignore")
        if column.content in MAY_BE_SPELLED and (self.measured or self.kind == "asymmetric"):
            column = self._parsed(column, owner)
        if column.is_blank():
            return column
        if not comparable(column.content, self.content):
            raise TypeError(
                f"column {self.name!r} of {owner} holds {column.content}, such as "
                f"{shown(column.present(), 0)}, which cannot be compared with {self.content}; "
                "give the column one type throughout"
            )
        if column.content in NUMBERS or (self.kind == "log" and column.content in TEMPORAL):
            self._check_bounds(*column.bounds(), owner)
        if self.levels is not None:
            self.ranks(column, owner)
        return column

    def ranks(self, column: Column, owner: str) -> HostArray:
        """The position among the levels of each entry of the column's pool."""
        assert self.levels is not None
        pool, levels = column.pool, self.levels
        if pool.dtype.kind == levels.labels.dtype.kind == "f" and pool.dtype != levels.labels.dtype:
            # The level 0.1 means the float32 nearest to it as well.
            levels = Vocabulary(levels.labels.astype(pool.dtype))
        ranks = levels.codes(pool)
        if (strays := np.flatnonzero((ranks == NO_CODE) & (pool == pool))).size:
            if self.kind == "asymmetric":
                self._refuse_presence(owner, shown(pool, strays[0]))
            raise ValueError(
                f"column {self.name!r} of {owner} holds {shown(pool, strays[0])}, which is not among its "
                f"levels ({listing(self.levels.labels, ', ')}); add it in ordinal=, or make it missing"
            )
        return ranks

    def _check_bounds(self, low: Exact, high: Exact, owner: str) -> None:
        if low == -math.inf or high == math.inf:
            raise ValueError(
                f"column {self.name!r} of {owner} holds {high if high == math.inf else low}, but numbers "
                "must be finite; replace it by NaN to treat it as missing"
            )
        if self.kind == "log" and low <= 0:
            self._refuse(owner, f"{float(low):g}, which has no logarithm", "numeric")

    def _parsed(self, column: Column, owner: str) -> Column:
        try:
            numbers = parsed(column)
        except ValueError as error:
            if self.kind == "asymmetric":
                self._refuse_presence(owner, repr(error.args[0]))
            self._refuse(owner, f"{error.args[0]!r}, which is not a number or an ISO date", "nominal")
        if numbers.content == "mixed values":
            self._refuse(owner, f"values of several types ({listing(column.pool, ', ')})", "nominal")
        return numbers

    def _refuse(self, owner: str, what: str, instead: Kind) -> NoReturn:
        raise ValueError(
            f"column {self.name!r} of {owner} holds {what}; correct the column, or declare it "
            f"as in xd.Gower({instead}=[{self.name!r}])"
        )

    def _refuse_presence(self, owner: str, value: str) -> NoReturn:
        raise ValueError(
            f"column {self.name!r} of {owner} holds {value}, but an asymmetric column must hold true or 1 "
            "for present and false or 0 for absent; compare it with the value that means present"
        )

    def summary(self) -> str:
        """Its range, levels or number of labels."""
        if self.bounds is not None:
            return " to ".join(map(self._written, self.bounds))
        if self.kind == "ordinal" and self.levels is not None:
            return listing(self.levels.labels, " < ")
        if self.kind == "nominal" and self.labels is not None:
            return f"{len(self.labels)} label{'s' * (len(self.labels) != 1)}"
        return ""

    def _written(self, bound: Exact) -> str:
        if self.content.startswith("dates"):
            zone: Literal["naive", "UTC"] = "naive" if self.content == "dates" else "UTC"
            return str(np.datetime_as_string(np.datetime64(int(bound), "us"), unit="auto", timezone=zone))
        if self.content in TEMPORAL:
            return str(dt.timedelta(microseconds=int(bound)))
        return str(bound) if isinstance(bound, int) else f"{float(bound):.12g}"


def shown(values: HostArray, position: int) -> str:
    value = values[position]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return str(value)
    return repr(value.item() if isinstance(value, np.generic) else value)


def listing(values: HostArray, separator: str) -> str:
    count = len(values)
    places = range(count) if count <= 8 else (0, 1, 2, None, count - 1)
    return separator.join("..." if place is None else shown(values, place) for place in places)
