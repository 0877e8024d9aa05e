"""Subtracting an origin before rounding, so that values far from zero keep their differences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from xpdist._base.arrays import Array, Namespace, dtype_name

if TYPE_CHECKING:
    from fractions import Fraction

Exact: TypeAlias = "int | float | Fraction"

LONG_INTEGERS = frozenset(("int64", "uint64", "longlong", "ulonglong"))


def fraction(number: Any) -> Fraction:
    # Its module is too slow to import with the package.
    from fractions import Fraction

    return Fraction(number)


def two_floats(number: Exact) -> tuple[float, float]:
    """The nearest float, and what it leaves out."""
    nearest = float(number)
    return nearest, 0.0 if nearest == number else float(fraction(number) - fraction(nearest))


def offsets(xp: Namespace, values: Array, nearest: Array | float, rest: Array | float) -> Array:
    """`values` less the origin with those `two_floats`, in float64. Near the origin, that is exact."""
    if dtype_name(values.dtype) not in LONG_INTEGERS:
        return xp.astype(values, xp.float64, copy=False) - nearest - rest
    upper, lower = xp.astype(values >> 32, xp.float64) * 2.0**32, xp.astype(values & 2**32 - 1, xp.float64)
    return upper - nearest + lower - rest
