"""The parameters that many measures share: one value for each feature, and the similarity of empty rows."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from xpdist._base.arrays import (
    Array,
    anywhere,
    copied,
    dtype_name,
    in_transform,
    is_cheap_to_read,
    is_trained,
    to_numpy,
    tracks_gradient,
)
from xpdist._inputs.labels import column_name
from xpdist._inputs.plain import is_real, plain_array
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._ir.formula import Formula
from xpdist._measures.base import Binding, Measure, Setting, on_numbers, real_parameter

Names = tuple[Hashable, ...]


class PerFeature(Measure):
    """A frozen dataclass, whose field `parameter` holds None or an array with features along each axis."""

    parameter: ClassVar[str]
    feature_names: Names | None = None
    """The columns that its entries belong to, if it was given with names or learned from a frame."""

    def read_parameter(self, ndim: int, meaning: str) -> Array:
        """A copy of the parameter as an array. Any names that it came with are kept."""
        name, given = self.parameter, getattr(self, self.parameter)
        if isinstance(given, Mapping) and all(isinstance(key, numbers.Integral) for key in given):
            # Such keys are also positions in an array.
            given = dict(sorted(given.items()))
        object.__setattr__(self, "feature_names", _names_of(given))
        array = plain_array(list(given.values()) if isinstance(given, Mapping) else given, name)
        if not is_real(array.dtype) or array.ndim != ndim or len(set(array.shape)) > 1:
            raise ValueError(
                f"{name} must be {meaning}, not {dtype_name(array.dtype)} of shape {tuple(array.shape)}"
            )
        # Only a parameter that is being trained may change under a measure that holds it.
        return array if is_trained(array) or in_transform() else copied(array)

    def having(self, value: Array, names: Names | None) -> Self:
        """A copy of this measure with another value of the parameter."""
        twin = replace(self, **{self.parameter: value})  # type: ignore[type-var]
        object.__setattr__(twin, "feature_names", names)
        return twin

    def check_width(self, setting: Setting) -> None:
        if (count := getattr(self, self.parameter).shape[0]) != setting.width:
            raise ValueError(
                f"{self.parameter} has {count} entries but the rows have {setting.width} features; "
                "give one for each"
            )

    def arranged(self, operands: Sequence[Rows]) -> Self:
        name, value = self.parameter, getattr(self, self.parameter)
        if value is None or not (tables := [rows for rows in operands if isinstance(rows, Table)]):
            return self
        first, last = tables[0], tables[-1]
        if self.feature_names is None:
            if first.held != last.held and set(first.held) == set(last.held):
                raise ValueError(
                    f"{first.name} and {last.name} have their columns in different orders, so it is unclear "
                    f"which one {name} follows; put them in one order, or give {name} with column names"
                )
            return self
        if self.feature_names == last.names:
            return self
        places = {column: place for place, column in enumerate(self.feature_names)}
        if len(self.feature_names) != last.width or set(places) != set(last.names):
            raise ValueError(
                f"{name} is for the columns {list(self.feature_names)}, but {last.name} has "
                f"{list(last.names)}; they are matched by name, so rename them, or give a plain array"
            )
        order = [places[column] for column in last.names]
        return self.having(value[order] if value.ndim == 1 else value[order][:, order], last.names)


def _names_of(given: Any) -> Names | None:
    if isinstance(given, Mapping):
        return tuple(map(column_name, given))
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(given, pandas.Series | pandas.DataFrame):
        return None
    return None if isinstance(given.axes[-1], pandas.RangeIndex) else tuple(map(column_name, given.axes[-1]))


def is_extreme(factors: Any) -> bool:
    """Whether a product of two of these factors, and of a row's values, could leave float32's range."""
    return anywhere((factors > 2.0**40) | ((factors > 0) & (factors < 2.0**-40)))


def _checked(w: Array) -> Array:
    values = to_numpy(w)
    if (bad := np.flatnonzero(~((values >= 0) & (values < math.inf)))).size:
        raise ValueError(
            f"w[{bad[0]}] is {values[bad[0]]}, but weights must be finite and not negative; "
            "a weight of 0 leaves a feature out"
        )
    return values


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(PerFeature):
    """A measure that takes `w`: one weight a feature, as in SciPy."""

    parameter = "w"
    scale_free: ClassVar[bool] = False
    """Whether only the ratios of the weights matter."""

    w: Any = None

    def __post_init__(self) -> None:
        if self.w is not None:
            vars(self)["w"] = w = self.read_parameter(1, "one number for each feature")
            if is_cheap_to_read(w):
                vars(self)["_extreme"] = is_extreme(_checked(w).astype(float)) and not tracks_gradient(w)

    @property
    def outgrows_float32(self) -> bool:
        return bool(vars(self).get("_extreme"))

    def weights(self, setting: Setting) -> dict[str, Array]:
        """The formula parameter "w", if there are weights."""
        if (w := self.w) is None:
            return {}
        self.check_width(setting)
        if getattr(w, "requires_grad", False) and is_cheap_to_read(w):
            _checked(w)
        if self.scale_free and vars(self).get("_extreme"):
            # Dividing by a power of four changes no ratio of the weights or of their roots.
            w = to_numpy(w).astype(np.float64)
            w = np.ldexp(w, -2 * (np.frexp(w.max())[1] // 2))
        w = setting.per_feature(w)
        return {"w": w if is_cheap_to_read(self.w) else setting.xp.where(w < 0, math.nan, w)}

    def weighted(self, setting: Setting, formula: Formula, **scalars: float) -> Binding:
        """Binds `formula`, with the weights and `scalars` as parameters, to the rows' own values."""
        weights = self.weights(setting)
        formula = replace(formula, parameters={**weights, **formula.parameters, **scalars})
        if not weights or (is_cheap_to_read(self.w) and to_numpy(self.w).all()):
            return on_numbers(formula, setting)

        xp, dtype = setting.xp, setting.dtype

        def encode(rows: Rows) -> Array:
            # 0 * inf and 0 * NaN are not 0. Finite values stay if the weight needs its derivative.
            values, kept = rows.numbers(dtype), weights["w"] != 0
            if rows.sparse:
                return replace(values, kept=kept)
            return xp.where(kept | xp.isfinite(values) if tracks_gradient(self.w) else kept, values, 0.0)

        return Binding(formula, encode, general=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class WithEmptyRows(Weighted):
    """A measure that is 0 / 0 on all-zero rows. `empty` sets the similarity there."""

    scale_free = True

    empty: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.empty is not None and abs(real_parameter("empty", self.empty)) > 1:
            raise ValueError(f"empty is a similarity, so it must be from -1 to 1 or NaN, not {self.empty!r}")

    def empty_similarity(self, default: float) -> float:
        return default if self.empty is None else float(self.empty)
