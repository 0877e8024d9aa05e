"""Euclidean distances in units of the data's own spread: `seuclidean` and `mahalanobis`."""

from __future__ import annotations

import math
import operator
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, Self

import numpy as np

from xpdist._base.arrays import (
    Array,
    Namespace,
    contiguous,
    detached,
    is_cheap_to_read,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._base.spans import concatenated
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._measures.base import Binding, Setting, on_numbers
from xpdist._measures.minkowski import Euclidean, minkowski_formula
from xpdist._measures.moments import Moments, cached_windows, flat_table, merged, moments
from xpdist._measures.registry import register
from xpdist._measures.weights import PerFeature, is_extreme

# At most this share of a variance is put down to rounding. A coarse feature alone is then never singular.
_MOST_NOISE = 0.01
SLICES = 3
SAMPLE_ROWS = 64


def _check_learned(name: str, variances: Array, counts: Array, least: int) -> None:
    if (few := (counts < least).nonzero()[0]).size:
        raise ValueError(
            f"learning {name} takes at least {least} rows of finite values, and feature {few[0]} has "
            f"{counts[few[0]]:.0f}; pass {name}=, or fit the measure on more rows"
        )
    if (flat := (~((variances > 0) & (variances < math.inf))).nonzero()[0]).size:
        raise ValueError(
            f"feature {flat[0]} has variance {variances[flat[0]]:g}, so gaps in it cannot be standardised; "
            f"drop it, or pass {name}="
        )


class Standardised(PerFeature):
    """A measure whose parameter, unless that is given, comes from the spread of the data."""

    covariance: ClassVar[bool]

    @property
    def fitted(self) -> bool:
        return getattr(self, self.parameter) is not None

    def learn(self, operands: Sequence[Rows]) -> Self:
        if self.fitted:
            return self
        names = next((rows.names for rows in reversed(operands) if isinstance(rows, Table)), None)
        return self.having(self.from_moments(moments(operands, covariance=self.covariance)), names)

    def digest(self, rows: Rows) -> Moments:
        return moments([rows], covariance=self.covariance)

    def learn_digests(self, digests: Sequence[Moments]) -> Self:
        return self.having(self.from_moments(reduce(merged, digests)), None)

    @abstractmethod
    def from_moments(self, found: Moments) -> Array:
        """The parameter for rows with those moments."""


@register("seuclidean", formula="√(Σ (x - y)² / V)", true_metric=True)
@dataclass(frozen=True, eq=False, kw_only=True)
class StandardisedEuclidean(Standardised):
    """`V` holds each feature's variance. If it is not given, it is learned from the finite values."""

    parameter, covariance = "V", False

    V: Any = None

    def __post_init__(self) -> None:
        if self.V is None:
            return
        V = self.read_parameter(1, "one variance for each feature")
        if is_cheap_to_read(V):
            values = to_numpy(V).astype(np.float64)
            if (bad := (~(values >= sys.float_info.min)).nonzero()[0]).size:
                raise ValueError(
                    f"V[{bad[0]}] is {values[bad[0]]}, but variances must be positive (inf drops a feature)"
                )
            V = V if getattr(V, "requires_grad", False) else values
        object.__setattr__(self, "V", V)

    def from_moments(self, found: Moments) -> Array:
        _check_learned("V", variances := found.variance(), found.size, 2)
        return variances

    def bind(self, setting: Setting) -> Binding:
        self.check_width(setting)
        if not isinstance(self.V, np.ndarray):
            return Euclidean(w=1 / setting.per_feature(self.V)).bind(setting)
        if not is_extreme(self.V):
            weights = {"w": setting.per_feature(1 / self.V)}
            return on_numbers(replace(minkowski_formula(2, weighted=True), parameters=weights), setting)
        # Weights that the dtype could not hold pass a power of two on to the rows, which is exact.
        exponents = np.frexp(self.V)[1] // 2
        exponents *= np.abs(exponents) > np.finfo(setting.dtype).maxexp // 4
        binding = Euclidean(w=1 / np.ldexp(self.V, -2 * exponents)).bind(setting)
        if not exponents.any():
            return binding
        scales = setting.per_feature(np.ldexp(1.0, -exponents))
        return Binding(binding.formula, lambda rows: binding.encode(rows) * scales)


@register("mahalanobis", formula="√((x - y) VI (x - y)ᵀ)", true_metric=True)
@dataclass(frozen=True, eq=False, kw_only=True)
class Mahalanobis(Standardised):
    """`VI` is the inverse of the covariance matrix. By default it is learned from the finite rows."""

    parameter, covariance = "VI", True

    VI: Any = None

    def __post_init__(self) -> None:
        if self.VI is None:
            return
        if tracks_gradient(self.VI):
            raise ValueError(
                "VI requires a gradient, which mahalanobis lacks; with L = torch.linalg.cholesky(VI), "
                "use the Euclidean distance between x @ L and y @ L"
            )
        VI = to_numpy(self.read_parameter(2, "a square matrix of numbers")).astype(np.float64)
        if not np.isfinite(VI).all():
            raise ValueError("VI holds NaN or inf; pass the inverse of a covariance matrix, or leave VI out")
        vars(self).update(VI=VI, _factors=_factorised(VI))

    def from_moments(self, found: Moments) -> Array:
        covariance = found.variance()
        _check_learned("VI", np.diagonal(covariance), found.size, len(covariance) + 1)
        # As correlations, features in very different units do not look singular.
        deviations = np.sqrt(np.diagonal(covariance))
        correlations = covariance / deviations / deviations[:, None]
        sizes, axes = np.linalg.eigh(correlations)
        # Features are dependent if some combination of them varies no more than its rounding errors do.
        noise = np.minimum((found.rounding * np.hypot(found.mean, deviations) / deviations) ** 2, _MOST_NOISE)
        noise += 1e-14 * sizes.max(initial=0)
        if sizes.size and sizes[0] < noise.max():
            excess, combinations = np.linalg.eigh(correlations - np.diag(noise))
            if excess[0] < 0:
                shares = np.abs(combinations[:, 0])
                involved = np.flatnonzero(shares > max(1e-4, noise.max() ** 0.5) * shares.max()).tolist()
                raise ValueError(
                    f"the covariance matrix is singular, as features {involved} are linearly dependent up "
                    "to the rounding of their dtype; drop one of them, or pass VI="
                )
        return (axes / sizes) @ axes.T / deviations / deviations[:, None]

    def bind(self, setting: Setting) -> Binding:
        self.check_width(setting)
        formula = minkowski_formula(2)
        if not setting.width:
            return on_numbers(formula, setting)
        return Binding(replace(formula, double=True), _whitener(setting, *vars(self)["_factors"]))


def _factorised(VI: Array) -> tuple[Array, Array]:
    """Powers of two s and a matrix L of modest entries, so that g VI gᵀ is the squared length of (s g) L."""
    scales = np.ldexp(1.0, np.frexp(np.abs(np.diagonal(VI)))[1] // 2)
    balanced = VI / scales / scales[:, None]
    # Only the symmetric part of a matrix reaches its quadratic form.
    balanced = (balanced + balanced.T) / 2
    try:
        return scales, np.linalg.cholesky(balanced)
    except np.linalg.LinAlgError:
        sizes, axes = np.linalg.eigh(balanced)
    # A singular matrix that was computed in float32 is negative by about this much.
    if sizes[0] < -1e-6 * sizes[-1]:
        raise ValueError(
            "VI has a negative eigenvalue, so some squared distances would be negative; "
            "pass the inverse of a covariance matrix, or leave VI out to have it learned"
        )
    return scales, axes * np.sqrt(np.maximum(sizes, 0))


def _slices(xp: Namespace, columns: Array) -> list[Array]:
    """Parts that add up to `columns`, each with so few bits that a product of two such matrices is exact."""
    bits = (53 - columns.shape[-2].bit_length()) // 2 - 2
    shifter = xp.max(xp.abs(columns), axis=-2, keepdims=True) * 2.0 ** (53 - bits)
    parts = [(columns + shifter) - shifter]
    for _ in range(SLICES - 1):
        columns, shifter = columns - parts[-1], shifter * 2.0 ** (1 - bits)
        parts.append((columns + shifter) - shifter)
    return parts


def _offset(corpus: Rows) -> Array | float:
    """A value near the rows in each feature that lies far from 0, and 0 in the others."""
    xp, sample = corpus.xp, flat_table(corpus.window(slice(0, min(corpus.count, SAMPLE_ROWS))))
    if not sample.shape[0]:
        return 0.0
    ordered = xp.sort(sample, axis=0)
    low, middle, high = (ordered[quarter * (sample.shape[0] - 1) // 4, :] for quarter in (1, 2, 3))
    # An offset that is not needed would only make the last digit depend on the other rows of the call.
    return xp.where(xp.abs(middle) > 16 * (high - low), middle, 0.0)


def _whitener(setting: Setting, scales: Array, factor: Array) -> Callable[[Rows], Array]:
    """Maps rows in float64, by the result of `_factorised`, to where their distances are Euclidean."""
    xp, offset = setting.xp, _offset(setting.operands[-1])
    scales, factor = (to_library(array, xp, setting.device) for array in (scales, factor))
    right, dtype = _slices(xp, factor), setting.dtype

    def whitened(rows: Rows) -> Array:
        values = (xp.astype(rows.numbers(dtype), xp.float64, copy=False) - offset) * scales
        # A rounded product depends on a row's place in the matrix, so equal rows would differ.
        left = [part.mT for part in _slices(xp, contiguous(detached(values).mT))]
        terms = (left[i] @ right[order - i] for order in reversed(range(SLICES)) for i in range(order + 1))
        places = reduce(operator.add, terms)
        return places + (values - detached(values)) @ factor if tracks_gradient(values) else places

    return lambda rows: contiguous(concatenated(xp, list(map(whitened, cached_windows(rows))), axis=-2))
