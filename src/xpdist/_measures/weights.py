"""The parameters that many measures share: feature weights, and the similarity of empty rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpdist._arrays import Array, dtype_name, is_array, is_cheap_to_read, to_numpy, tracks_gradient
from xpdist._formula import Formula
from xpdist._inputs.rows import Rows
from xpdist._measures.base import Binding, Measure, Setting, on_numbers, real_parameter


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Measure):
    """A measure that takes `w`: one weight a feature, as in SciPy."""

    w: Any = None

    def __post_init__(self) -> None:
        if self.w is None:
            return
        w = self.w if is_array(self.w) else np.asarray(self.w)
        if w.ndim != 1 or not dtype_name(w.dtype).startswith(("bool", "int", "uint", "float", "bfloat")):
            raise ValueError(f"w must be one number for each feature, not {self.w!r}")
        if is_cheap_to_read(w):
            values = to_numpy(w)
            if (bad := np.flatnonzero(~((values >= 0) & (values < math.inf)))).size:
                raise ValueError(
                    f"w[{bad[0]}] is {values[bad[0]]}, but weights must be finite and not negative; "
                    "a weight of 0 leaves a feature out"
                )
        object.__setattr__(self, "w", w.copy() if isinstance(w, np.ndarray) else w)

    def weights(self, setting: Setting) -> dict[str, Array]:
        """The formula parameter "w", if there are weights."""
        if self.w is None:
            return {}
        if self.w.shape[0] != setting.width:
            raise ValueError(
                f"w has {self.w.shape[0]} weights but the rows have {setting.width} features; "
                "give one for each"
            )
        w = setting.column(self.w)
        return {"w": w if is_cheap_to_read(self.w) else setting.xp.where(w < 0, math.nan, w)}

    def weighted(self, setting: Setting, formula_with: Callable[[dict[str, Array]], Formula]) -> Binding:
        """Binds a formula on the rows' own values, none of which counts if its weight is 0."""
        weights = self.weights(setting)
        formula = formula_with(weights)
        if not weights or (is_cheap_to_read(self.w) and to_numpy(self.w).all()):
            return on_numbers(formula, setting)

        def encode(rows: Rows) -> Array:
            # 0 * inf and 0 * NaN are not 0. Finite values stay if the weight needs its derivative.
            xp, values = setting.xp, rows.numbers(setting.dtype)
            kept = weights["w"] != 0
            if rows.sparse:
                return values.keeping(kept)
            return xp.where(kept | xp.isfinite(values) if tracks_gradient(self.w) else kept, values, 0.0)

        return Binding(formula, encode)


@dataclass(frozen=True, eq=False, kw_only=True)
class WithEmptyRows(Weighted):
    """A measure that is 0 / 0 on all-zero rows. `empty` sets the similarity there."""

    empty: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.empty is not None and abs(real_parameter("empty", self.empty)) > 1:
            raise ValueError(f"empty is a similarity, so it must be from -1 to 1 or NaN, not {self.empty!r}")

    def empty_similarity(self, default: float) -> float:
        return default if self.empty is None else float(self.empty)
