"""What all transforms share: learning once, and applying that to any rows."""

from __future__ import annotations

import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Concatenate, Literal, NoReturn, ParamSpec, Protocol, Self, TypeVar, cast

import numpy as np

from xpdist._base.arrays import Array, detached, to_numpy
from xpdist._base.hosting import hosted
from xpdist._base.options import flag
from xpdist._inputs.columns import Column
from xpdist._inputs.labels import HostArray
from xpdist._inputs.offsets import LONG_INTEGERS
from xpdist._measures.gower.declarations import places_of
from xpdist._statistics.data import EXACT_INTEGERS, Data, Layout, holds_long_integers, read_data
from xpdist._statistics.moments import extremes
from xpdist._statistics.naming import Columns
from xpdist.prepare._passing import assembled, matched

Parameters = ParamSpec("Parameters")
Learnt = TypeVar("Learnt", bound=Callable[[Any], Any], covariant=True)


class Transform(Protocol[Parameters, Learnt]):
    def __call__(self, x: Any, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any: ...

    def fit(self, x: Any, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Learnt: ...


def transform(
    read: Callable[[Any], Any],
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

        return _with_fit(apply, fit, learn)

    return cast(Any, decorate)


class ColumnTransform(Protocol[Learnt]):
    def __call__(
        self, x: Any, *args: Any, columns: Columns = None, as_frame: bool = False, **kwargs: Any
    ) -> Any: ...

    def fit(
        self, x: Any, *args: Any, columns: Columns = None, as_frame: bool = False, **kwargs: Any
    ) -> Learnt: ...


def column_transform(learn: Callable[..., Learnt]) -> ColumnTransform[Learnt]:
    """As `transform`, for a function that learns a `Fitted` from `Data`. It gains `columns` and `as_frame`.

    Any `target` reaches that function as `Data`.
    """

    def learnt(data: Data, *args: Any, columns: Columns = None, as_frame: bool = False, **kwargs: Any) -> Any:
        if columns is None and as_frame is False and kwargs.get("target") is None:
            return learn(data, *args, **kwargs)
        places, target, place = chosen_and_target(data, columns, kwargs.get("target"))
        fitted: Any = learn(
            data.only(places), *args, **kwargs | ({} if target is None else {"target": target})
        )
        is_whole = (columns is None and place is None) or (data.vector and places)
        chosen = None if is_whole else (data.layout, places)
        return replace(fitted, chosen=chosen, as_frame=flag("as_frame", as_frame))

    @functools.wraps(learn)
    def fit(x: Any, *args: Any, **kwargs: Any) -> Any:
        return learnt(read_data(x), *args, **kwargs)

    @functools.wraps(learn)
    def apply(x: Any, *args: Any, **kwargs: Any) -> Any:
        fitted = learnt(data := read_data(x), *args, **kwargs)
        return fitted._transformed(x, data, fitted.as_frame)

    added = inspect.signature(learnt).parameters
    return _with_fit(apply, fit, learn, added["columns"], added["as_frame"])


def _with_fit(apply: Any, fit: Any, learn: Any, *added: inspect.Parameter) -> Any:
    own = inspect.signature(learn)
    first, *rest = own.parameters.values()
    own = own.replace(parameters=[first.replace(annotation="Any"), *rest, *added])
    vars(fit).update(__signature__=own)
    vars(apply).update(fit=hosted()(fit), __signature__=own.replace(return_annotation="Any"))
    return hosted()(apply)


def chosen_and_target(data: Data, columns: Columns, target: Any) -> tuple[list[int], Data | None, int | None]:
    """The positions of the `columns`, the `target`, and its position if it names a column of `data`."""
    place = (
        places_of("target", target, *data.layout)[0] if isinstance(target, str | int | np.integer) else None
    )
    if columns is None:
        places = [own for own in range(data.width) if own != place]
    elif place in (places := places_of("columns", columns, *data.layout)):
        raise ValueError(f"target={target!r} is also in columns, where it would explain itself; take it out")
    if place is not None or target is None:
        return places, None if place is None else data.only([place]), place
    given = read_data(target, "target")
    if (given.count, given.width) != (data.count, 1):
        raise ValueError(
            f"target must hold one value for each of {data.count} rows, not shape {given.rows.shape}"
        )
    return places, given, None


@dataclass(frozen=True, eq=False)
class Fitted(ABC):
    """A fitted transform. What it has learnt is held on the host, so it pickles and serves any library."""

    located: ClassVar[str]
    """The name of the field that holds positions in each column, which move when its origin does."""

    layout: Layout = field(repr=False)
    exact: tuple[HostArray, Fitted] | None = field(default=None, repr=False, kw_only=True)
    """For integers beyond 2**53: an origin, and the transform that was fitted on the rows less it."""
    chosen: tuple[Layout, list[int]] | None = field(default=None, repr=False, kw_only=True)
    """If other columns pass through: all that it was given, and the positions of those that it transforms."""
    as_frame: bool = field(default=False, repr=False, kw_only=True)

    def moved(self, origin: HostArray | None) -> Self:
        """Turns a transform that was fitted on some rows less `origin` into one of the rows themselves."""
        if origin is None:
            return self
        held = getattr(self, self.located)
        values = [own + start if start else own for own, start in zip(held, origin, strict=True)]
        changes: dict[str, Any] = {self.located: values if isinstance(held, list) else np.array(values)}
        return replace(self, exact=(origin, self), **changes)

    @hosted("x")
    def __call__(self, x: Any, *, as_frame: bool | None = None) -> Any:
        """The transformed rows. `as_frame` is by default as it was given to `fit`."""
        return self._transformed(
            x, read_data(x), self.as_frame if as_frame is None else flag("as_frame", as_frame)
        )

    def _transformed(self, x: Any, data: Data, as_frame: bool) -> Any:
        if self.chosen is None:
            result = self._values(data.arranged_as(self.layout))
            if not as_frame:
                return result
        layout, fitted_places = self.chosen or (self.layout, list(range(len(self.layout.names))))
        places, order = matched(data, layout, fitted_places)
        if self.chosen is not None:
            result = self._values(data.only(places))
        names = data.layout.names if data.layout.named or (data.vector and not layout.named) else layout.names
        made = dict(zip(places, self._names([names[place] for place in places]), strict=True))
        result = result if result.ndim == 2 else result[:, None]
        return assembled(x, data, names, order, result, made, as_frame)

    def _names(self, given: list[Hashable]) -> list[list[Hashable]]:
        """For each of the `given` columns, the names of those of the result that take its place."""
        return [[name] for name in given]

    def _values(self, data: Data) -> Array:
        origin, fitted = self.exact or (None, self)
        with data.arithmetic():
            return fitted._apply(data.less(origin))

    @abstractmethod
    def _apply(self, data: Data) -> Array: ...


def broadcast_rows(x: Array, operation: Literal["sub", "truediv"], row: Array, *, in_place: bool) -> Array:
    """Applies `row` to each row of `x`. NumPy is slow on short rows, so it gets several side by side."""
    (count, width), together = x.shape, 1024 // max(x.shape[1], 1)
    if not (isinstance(x, np.ndarray) and count > 4 * together > 16 and x.flags.c_contiguous and width > 1):
        return getattr(operator, "i" + operation if in_place else operation)(x, row)
    apply = np.subtract if operation == "sub" else np.divide
    out, whole = x if in_place else np.empty(x.shape, np.result_type(x, row)), count - count % together
    long_rows, long_out = (part[:whole].reshape(-1, together * width) for part in (x, out))
    apply(long_rows, np.tile(row, together), out=long_out)
    apply(x[whole:], row, out=out[whole:])
    return out


def finite_bounds(data: Data) -> tuple[HostArray, HostArray]:
    """The least and the greatest value of each column, in float64. Raises for an infinity."""
    low, high = (to_numpy(end).astype(np.float64) for end in extremes(detached(data.numbers)))
    if (infinite := np.flatnonzero(np.isinf(low) | np.isinf(high))).size:
        refuse_infinity(data, int(infinite[0]))
    return low, high


def origin_for_ranks(data: Data, tolerated: int = 0, skipped: Container[Hashable] = ()) -> HostArray | None:
    """An origin to subtract, after which at most `tolerated` distinct integers of a column round to ties."""
    may_be_long = getattr(data.rows, "dtype", None) in LONG_INTEGERS
    if data.is_numeric_array and not (may_be_long and (np.abs(finite_bounds(data)) >= EXACT_INTEGERS).any()):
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
