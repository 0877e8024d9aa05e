"""What all transforms share: learning once, and applying that to any rows."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Concatenate, NoReturn, ParamSpec, Protocol, Self, TypeVar, cast

import numpy as np

from xpdist._base.arrays import Array, detached, to_numpy
from xpdist._inputs.columns import Column
from xpdist._inputs.labels import HostArray
from xpdist._inputs.offsets import LONG_INTEGERS
from xpdist._statistics.data import EXACT_INTEGERS, Data, Layout, holds_long_integers, read_data
from xpdist._statistics.shortcuts import extremes

Parameters = ParamSpec("Parameters")
Learnt = TypeVar("Learnt", bound=Callable[[Any], Any], covariant=True)


class Transform(Protocol[Parameters, Learnt]):
    def __call__(self, x: Any, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any: ...

    def fit(self, x: Any, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Learnt: ...


def transform(
    read: Callable[[Any], Any] = read_data,
) -> Callable[[Callable[Concatenate[Any, Parameters], Learnt]], Transform[Parameters, Learnt]]:
    """Makes a function that learns into one that also applies the result, and keeps the first as its `fit`.

    The rows are `read` only once, so `read` must accept what it returns.
    """

    def decorate(learn: Any) -> Any:
        @functools.wraps(learn)
        def fit(x: Any, *args: Any, **kwargs: Any) -> Any:
            return learn(read(x), *args, **kwargs)

        @functools.wraps(learn)
        def apply(x: Any, *args: Any, **kwargs: Any) -> Any:
            rows = read(x)
            return learn(rows, *args, **kwargs)(rows)

        own = inspect.signature(learn)
        first, *rest = own.parameters.values()
        own = own.replace(parameters=[first.replace(annotation="Any"), *rest])
        vars(fit).update(__signature__=own)
        vars(apply).update(fit=fit, __signature__=own.replace(return_annotation="Array"))
        return apply

    return cast(Any, decorate)


@dataclass(frozen=True, eq=False)
class Fitted(ABC):
    """What was learnt of some columns. It is held on the host, so it pickles and serves any library."""

    located: ClassVar[str]
    """The field that holds, for each column, values in that column's own unit."""

    layout: Layout = field(repr=False)
    exact: tuple[HostArray, Fitted] | None = field(default=None, repr=False, kw_only=True)
    """For integers too long for floats: an origin, and what was learnt of the rows less that origin."""

    def moved(self, origin: HostArray | None) -> Self:
        """From what was learnt of some rows less `origin`, the transform of the rows themselves."""
        if origin is None:
            return self
        held = getattr(self, self.located)
        values = [own + start if start else own for own, start in zip(held, origin, strict=True)]
        changes: dict[str, Any] = {self.located: values if isinstance(held, list) else np.array(values)}
        return replace(self, exact=(origin, self), **changes)

    def __call__(self, x: Any) -> Array:
        data = read_data(x).arranged_as(self.layout)
        origin, fitted = self.exact or (None, self)
        with data.arithmetic():
            return fitted._apply(data.less(origin))

    @abstractmethod
    def _apply(self, data: Data) -> Array: ...


def finite_bounds(data: Data) -> tuple[HostArray, HostArray]:
    """The least and the greatest value of each column, in float64. Raises for an infinity."""
    low, high = (to_numpy(end).astype(np.float64) for end in extremes(detached(data.numbers)))
    if (infinite := np.flatnonzero(np.isinf(low) | np.isinf(high))).size:
        refuse_infinity(data, int(infinite[0]))
    return low, high


def origin_for_ranks(data: Data, tolerated: int = 0, skipped: Container[Hashable] = ()) -> HostArray | None:
    """An origin from which floats tie at most `tolerated` of any column's distinct integers."""
    if data.is_numeric_array and (
        getattr(data.rows, "dtype", None) not in LONG_INTEGERS
        or not (np.abs(finite_bounds(data)) >= EXACT_INTEGERS).any()
    ):
        return None
    origin = np.zeros(data.width)
    for place, column in enumerate(data.columns):
        if column.name in skipped or not holds_long_integers(column):
            continue
        distinct = Column(column.name, "numbers", np.sort(column.distinct()))
        # Subtracting the middle value keeps the digits of those near it, but loses those of any near 0.
        starts = float(distinct.pool[len(distinct) // 2]), 0.0
        ties = [np.count_nonzero(np.diff(distinct.floats(start)) == 0) for start in starts]
        origin[place] = starts[np.argmin(ties)]
        if min(ties) > tolerated:
            raise ValueError(
                f"{data.title(column.name)} holds integers that span too wide a range for floats to tell "
                "them all apart; convert it to float64 to let the nearest tie, or use a coarser unit"
            )
    return origin if origin.any() else None


def refuse_infinity(data: Data, place: int) -> NoReturn:
    raise ValueError(
        f"{data.title(data.layout.names[place])} holds an infinity, from which no scale can be learnt; "
        "replace it by NaN to treat it as missing"
    )
