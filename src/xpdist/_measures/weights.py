"""The parameters that many measures share: feature weights, and the similarity of empty rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from xpdist._base.arrays import Array, copied, is_cheap_to_read, to_numpy, tracks_gradient
from xpdist._inputs.rows import Rows
from xpdist._ir.formula import Formula
from xpdist._measures.base import Binding, Setting, is_extreme, on_numbers, real_parameter
from xpdist._measures.features import PerFeature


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
        if self.w is None:
            return
        w = self.read_parameter(1, "one number for each feature")
        if is_cheap_to_read(w):
            values = _checked(w)
            # Only a weight that is being trained may change under a measure that holds it.
            w = w if getattr(w, "requires_grad", False) else copied(w)
            object.__setattr__(self, "_extreme", not tracks_gradient(w) and is_extreme(values.astype(float)))
        object.__setattr__(self, "w", w)

    @property
    def outgrows_float32(self) -> bool:
        return self._has_extreme_weights()

    def _has_extreme_weights(self) -> bool:
        return bool(vars(self).get("_extreme"))

    def weights(self, setting: Setting) -> dict[str, Array]:
        """The formula parameter "w", if there are weights."""
        if self.w is None:
            return {}
        self.check_width(setting)
        if getattr(self.w, "requires_grad", False) and is_cheap_to_read(self.w):
            _checked(self.w)
        w = setting.column(self._near_one() if self.scale_free and self._has_extreme_weights() else self.w)
        return {"w": w if is_cheap_to_read(self.w) else setting.xp.where(w < 0, math.nan, w)}

    def _near_one(self) -> Array:
        """The weights over a power of four, which changes no ratio of them or of their roots."""
        values = to_numpy(self.w).astype(np.float64)
        return np.ldexp(values, -2 * (np.frexp(values.max())[1] // 2))

    def weighted(self, setting: Setting, formula_with: Callable[[dict[str, Array]], Formula]) -> Binding:
        """Binds a formula on the rows' own values, none of which counts if its weight is 0."""
        weights = self.weights(setting)
        formula = formula_with(weights)
        if not weights or (is_cheap_to_read(self.w) and to_numpy(self.w).all()):
            return on_numbers(formula, setting)

        xp, dtype = setting.xp, setting.dtype

        def encode(rows: Rows) -> Array:
            # 0 * inf and 0 * NaN are not 0. Finite values stay if the weight needs its derivative.
            values, kept = rows.numbers(dtype), weights["w"] != 0
            if rows.sparse:
                return values.keeping(kept)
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
