"""The rarer elementwise functions of the Array API, written in the few that every engine has.

Each takes traced floats, is right to a few units in the last place, and has NumPy's special values. Signs are
changed by selection, as `abs` has no derivative at 0, and so the derivatives of every order follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from xpdist._base.arrays import Array, Namespace
from xpdist._ir.nodes import node

# Beyond this, adding 1 to a square changes nothing.
_LARGE = 2.0**28


def _flipped(xp: Namespace, x: Array, by: Array) -> Array:
    return xp.where(xp.signbit(by), -x, x)


def _size(xp: Namespace, x: Array) -> Array:
    return _flipped(xp, x, x)


def _acos(xp: Namespace, x: Array) -> Array:
    steep = abs(x) > 0.5
    angle = xp.asin(xp.where(steep, xp.sqrt((1 - abs(x)) * 0.5), x))
    return xp.where(steep, xp.where(x > 0, 2 * angle, math.pi - 2 * angle), math.pi / 2 - angle)


def _slope(xp: Namespace, y: Array, x: Array) -> tuple[Array, Array]:
    """The lesser size over the greater, and the greater."""
    steep, y, x = abs(y) > abs(x), _size(xp, y), _size(xp, x)
    low, high = xp.where(steep, x, y), xp.where(steep, y, x)
    slope = low / xp.where(high == 0, math.inf, high)
    return xp.where(xp.isinf(x) & xp.isinf(y), 1.0, slope), high


def _atan2(xp: Namespace, y: Array, x: Array) -> Array:
    slope, _ = _slope(xp, y, x)
    angle = xp.asin(slope / xp.sqrt(1 + slope * slope))
    angle = xp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _flipped(xp, xp.where(xp.signbit(x), math.pi - angle, angle), y)


def _hypot(xp: Namespace, x: Array, y: Array) -> Array:
    slope, high = _slope(xp, x, y)
    length = xp.where((x == 0) & (y == 0), 0.0, high * xp.sqrt(1 + slope * slope))
    return xp.where(xp.isinf(x) | xp.isinf(y), math.inf, length)


def _expm1(xp: Namespace, x: Array) -> Array:
    half = xp.tanh(x * 0.5)
    return xp.where(abs(x) < 1, 2 * half / (1 - half), xp.exp(x) - 1)


def _hyperbolic(xp: Namespace, x: Array, odd: bool) -> Array:
    # The exponential itself would overflow before half of it does.
    half, root = xp.tanh(x * 0.5), xp.exp(_size(xp, x) * 0.5)
    rising, falling = 0.5 * root * root, 0.5 / root / root
    near = 2 * half if odd else 1 + half * half
    far = _flipped(xp, rising - falling, x) if odd else rising + falling
    return xp.where(abs(x) < 1, near / (1 - half * half), far)


def _area(xp: Namespace, x: Array, excess: Array) -> Array:
    """The logarithm of 1 + `excess`. For large `x` that may have overflowed, and is log(2 x)."""
    return xp.log1p(xp.where(x > _LARGE, x, excess)) + xp.where(x > _LARGE, math.log(2) - 1 / x, 0.0)


def _asinh(xp: Namespace, x: Array) -> Array:
    size = _size(xp, x)
    return _flipped(xp, _area(xp, size, size + x * x / (1 + xp.sqrt(1 + x * x))), x)


def _logaddexp(xp: Namespace, x: Array, y: Array) -> Array:
    high, low = xp.where(x > y, x, y), xp.where(x > y, y, x)
    return high + xp.log1p(xp.exp(xp.where((x == y) & xp.isinf(x), 0.0, low - high)))


def _round(xp: Namespace, x: Array) -> Array:
    low = xp.floor(abs(x))
    rest, is_odd = abs(x) - low, xp.floor(low * 0.5) * 2 != low
    return _flipped(xp, low + ((rest > 0.5) | ((rest == 0.5) & is_odd)), x)


def _divmod(xp: Namespace, x: Array, y: Array) -> tuple[Array, Array]:
    top, bottom = _flipped(xp, x, y), _size(xp, y)
    rest = _flipped(xp, xp.symbol(node("remainder", _size(xp, top).node, bottom.node)), top)
    whole = xp.floor(_round(xp, (top - rest) / bottom) - (rest < 0))
    quotient = xp.where(y == 0, xp.floor(x / y), xp.where(whole == 0, _flipped(xp, abs(whole), top), whole))
    return quotient, _flipped(xp, rest + xp.where(rest < 0, bottom, 0.0), y)


def _nextafter(xp: Namespace, x: Array, y: Array) -> Array:
    info = xp.finfo(x.dtype)
    eps, up = float(info.eps), xp.where(y > x, 1.0, -1.0)
    # A step of just over half a unit in the last place rounds to a whole one. Scaling keeps it normal.
    scale = xp.where(abs(x) < 1, 1 / eps**2, 1.0)
    moved = (x * scale + up * abs(x * scale) * (eps / 2 * (1 + eps))) / scale
    tiny = _flipped(xp, _size(xp, x) + _flipped(xp, up, x) * float(info.smallest_subnormal), x)
    moved = xp.where(abs(x) < 2 * float(info.smallest_normal), tiny, moved)
    moved = xp.where(xp.isinf(x), -up * float(info.max), moved)
    return xp.where((x == y) | xp.isnan(y), y, moved)


COMPOSED: dict[str, Callable[..., Array]] = {
    "acos": _acos,
    "acosh": lambda xp, x: _area(xp, x, x - 1 + xp.sqrt(x - 1) * xp.sqrt(x + 1)),
    "asinh": _asinh,
    "atan": lambda xp, x: _atan2(xp, x, xp.ones_like(x)),
    "atan2": _atan2,
    "atanh": lambda xp, x: _flipped(xp, 0.5 * xp.log1p(2 * _size(xp, x) / (1 - _size(xp, x))), x),
    "copysign": lambda xp, x, y: _flipped(xp, _size(xp, x), y),
    "cosh": partial(_hyperbolic, odd=False),
    "expm1": _expm1,
    "floor_divide": lambda xp, x, y: _divmod(xp, x, y)[0],
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "nextafter": _nextafter,
    "remainder": lambda xp, x, y: _divmod(xp, x, y)[1],
    "round": _round,
    "sinh": partial(_hyperbolic, odd=True),
    "tan": lambda xp, x: xp.sin(x) / xp.cos(x),
}
