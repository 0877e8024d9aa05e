"""What all transforms share: learning once, and applying that to any rows."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeVar, cast

import numpy as np

from xpdist._base.arrays import Array, detached, to_numpy
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import Data, Layout, read_data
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

    layout: Layout = field(repr=False)

    def __call__(self, x: Any) -> Array:
        data = read_data(x).arranged_as(self.layout)
        with data.arithmetic():
            return self._apply(data)

    @abstractmethod
    def _apply(self, data: Data) -> Array: ...


def finite_bounds(data: Data) -> tuple[HostArray, HostArray]:
    """The least and the greatest value of each column, in float64. Raises for an infinity."""
    low, high = (to_numpy(end).astype(np.float64) for end in extremes(detached(data.numbers)))
    if (infinite := np.flatnonzero(np.isinf(low) | np.isinf(high))).size:
        refuse_infinity(data, int(infinite[0]))
    return low, high


def refuse_infinity(data: Data, place: int) -> NoReturn:
    raise ValueError(
        f"{data.title(data.layout.names[place])} holds an infinity, from which no scale can be learnt; "
        "replace it by NaN to treat it as missing"
    )
