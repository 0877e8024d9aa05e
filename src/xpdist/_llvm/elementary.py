"""Emits exp, log, pow and the trigonometric functions as vector arithmetic, which LLVM cannot do itself.

Each reduces the range of its argument and evaluates a polynomial. The error is a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from xpdist._llvm.values import I32, Value, Variable, integers

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")
_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436025525")


class _Format(NamedTuple):
    """The mantissa bits and exponent bias of a float type, and the polynomial lengths that it needs."""

    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    asin_terms: int

    @property
    def exponent_limit(self) -> int:
        """2 to this power overflows, and its reciprocal rounds to zero."""
        return self.bias + self.mantissa + 3


def _format(x: Value) -> _Format:
    return _Format(23, 127, 6, 3, 5, 5) if x.kind.bits == 32 else _Format(52, 1023, 11, 7, 9, 13)


@cache
def _economised(series: tuple[float, ...], low: float, high: float, terms: int) -> list[float]:
    """Shortens a power series to `terms` coefficients by Chebyshev economisation from `low` to `high`."""
    kept = np.array(series)
    while (degree := len(kept) - 1) >= terms:
        roots = np.cos((np.arange(degree) + 0.5) * math.pi / degree) * (high - low) / 2 + (high + low) / 2
        kept = (kept - kept[-1] * np.poly(roots)[::-1])[:-1]
    return kept.tolist()


def _exp_series(form: _Format, rate: float) -> list[float]:
    """Returns the coefficients of (exp(rate x) - 1) / x, for exp(rate x) within a factor of sqrt(2) of 1."""
    series, edge = [rate**n / math.factorial(n) for n in range(1, form.exp_terms + 4)], 0.35 / rate
    return _economised(tuple(series), -edge, edge, form.exp_terms)


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Splits `number` for Cody-Waite reduction. All pieces but the last multiply without rounding."""
    pieces = []
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(number)
        pieces.append(math.ldexp(round(mantissa * 2**bits), exponent - bits))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = result.fma(x, coefficient)
    return result


def _nearest_whole(x: Value) -> tuple[Value, Value]:
    """Returns round(x) as a float and an integer. Adding a large number leaves it in the low bits."""
    shift = x.builder.constant(1.5 * 2 ** _format(x).mantissa, x.kind)
    shifted = x + shift
    return shifted - shift, shifted.bits() - shift.bits()


def _power_of_two(exponent: Value, like: Value) -> Value:
    return ((exponent + _format(like).bias) << _format(like).mantissa).view(like.kind)


def _avx512(name: str, x: Value, operand: Value | None = None) -> Value:
    """Emits an AVX-512 instruction whose result is bit for bit that of the portable sequence."""
    builder, suffix = x.builder, "ps" if x.kind.bits == 32 else "pd"
    if x.lanes * x.kind.size > 64:
        others = operand.halves() if operand is not None and operand.lanes > 1 else (operand, operand)
        low, high = (_avx512(name, *half) for half in zip(x.halves(), others, strict=True))
        return low.shuffle(high, range(x.lanes))
    operands = [x] if operand is None else [x, operand]
    every_lane, current_rounding = builder.constant(-1, integers(x.lanes)), builder.constant(4, I32)
    name = f"x86.avx512.mask.{name}.{suffix}.512"
    return builder.intrinsic(name, x.kind, x.lanes, *operands, x, every_lane, current_rounding)


def _is_avx512(x: Value) -> bool:
    return x.builder.machine.vector_bytes == 64 <= x.lanes * x.kind.size


def _scaled(x: Value, whole: Value, exponent: Value | None = None) -> Value:
    """Returns ``x * 2**whole``, computed in two steps so that it can overflow or become subnormal.

    `exponent` is `whole` as an integer, if that is known to be within the format's limit.
    """
    if _is_avx512(x):
        return _avx512("scalef", x, whole)
    if exponent is None:
        largest = _format(x).exponent_limit
        _, exponent = _nearest_whole(whole.at_most(largest).at_least(-largest))
    half = exponent >> 1
    return x * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def _decomposed(x: Value) -> tuple[Value, Value]:
    """Returns m from 0.75 to 1.5 and e with ``x = m * 2**e``. Together they keep 0, inf and NaN apart."""
    if _is_avx512(x):
        # The operand chooses that range, and NaN for a negative number.
        mantissa, exponent = _avx512("getmant", x, x.builder.constant(0b1111, I32)), _avx512("getexp", x)
        return mantissa, (mantissa < 1).select(exponent + 1, exponent)
    form = _format(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.mantissa, x).bits()
    whole = (bits - x.builder.constant(0.75, x.kind).bits()) >> form.mantissa
    mantissa, exponent = (bits - (whole << form.mantissa)).view(x.kind), whole.to(I32).to(x.kind)
    exponent = subnormal.select(exponent - form.mantissa, exponent)
    exponent = x.equals(0).select(-math.inf, (x < 0).select(math.nan, (x < math.inf).select(exponent, x)))
    return mantissa, exponent


def _log_near_one(m: Value) -> Value:
    # With s = f / (2 + f), log(1 + f) = 2 atanh(s), and 2 s = f - s f keeps the leading term exact.
    f, terms = m - 1, _format(m).log_terms
    s = f / (m + 1)
    square = s * s
    # This is the series of (2 - 2 atanh(s) / s) / s**2, in s**2.
    series = _economised(tuple(-2 / (2 * n + 3) for n in range(terms + 5)), 0, 0.04, terms)
    return (-s).fma(_polynomial(square, series).fma(square, f), f)


def log(x: Value) -> Value:
    mantissa, exponent = _decomposed(x)
    return exponent.fma(float(_LOG_2), _log_near_one(mantissa))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return x.equals(0).select(x, log(rounded) + lost.is_nan().select(0, lost))


def _reduced_exp(x: Value) -> tuple[Value, Value, Value]:
    """Returns q and n with ``exp(x) = (1 + q) * 2**n``, and n again as an integer."""
    form = _format(x)
    whole, exponent = _nearest_whole(x * float(1 / _LOG_2))
    for piece in _pieces(_LOG_2, form.mantissa // 2, 2):
        x = whole.fma(-piece, x)
    return _polynomial(x, _exp_series(form, 1.0)) * x, whole, exponent


def exp(x: Value) -> Value:
    edge = _format(x).exponent_limit * float(_LOG_2)
    rest, whole, exponent = _reduced_exp(x.at_most(edge).at_least(-edge))
    return _scaled(rest + 1, whole, exponent)


def quick_exp(x: Value) -> Value:
    """An `exp` for terms of a sum, whose largest has x = 0. It takes half as many instructions.

    The error grows by an ulp for every 2 of |x|. Subnormal results are 0, and those near the largest are inf.
    """
    form, log_2 = _format(x), float(_LOG_2)
    x = x.at_most((form.bias + 1) * log_2).at_least(-form.bias * log_2)
    # The sum's low bits are the biased exponent of the power of two.
    shift = 1.5 * 2**form.mantissa + form.bias
    shifted = x.fma(1 / log_2, shift)
    rest = (shifted - shift).fma(-log_2, x)
    series = _exp_series(form._replace(exp_terms=form.exp_terms - 1), 1.0)
    return _polynomial(rest, [1, *series]) * (shifted.bits() << form.mantissa).view(x.kind)


def tanh(x: Value) -> Value:
    rest, _, exponent = _reduced_exp(abs(x).at_most(20) * 2)
    power = _power_of_two(exponent, x)
    grown = rest.fma(power, power - 1)
    return (grown / (grown + 2)).apply("copysign", x)


def power(x: Value, p: Value) -> Value:
    """Returns NaN if x < 0 or p is NaN. The error grows by about one ulp for each unit of p."""
    form = _format(x)
    # So large a power is as good as infinite, and leaves 1 as it is.
    p = p.at_most(2.0**100).at_least(-(2.0**100))
    mantissa, exponent = _decomposed(x)
    part = _log_near_one(mantissa) * (p * float(1 / _LOG_2))
    whole = exponent.fma(p, part).apply("rint")
    # The exponent's product must not be rounded before the whole part has been taken from it.
    if x.builder.machine.has_fma:
        rest = exponent.fma(p, -whole) + part
    else:
        head = (p.bits() & -(1 << 12)).view(p.kind)
        rest = (exponent * head - whole) + exponent * (p - head) + part
    rest = (abs(whole) >= form.exponent_limit).select(0, rest)
    result = _scaled(_polynomial(rest, [1, *_exp_series(form, float(_LOG_2))]), whole)
    return p.equals(0).select(1, result)


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    builder, form = x.builder, _format(x)
    whole, quadrant = _nearest_whole(x * float(1 / _HALF_PI))
    rest = x
    for piece in _pieces(_HALF_PI, form.mantissa // 2, 5):
        rest = whole.fma(-piece, rest)
    square, quadrant = rest * rest, quadrant + quarter_turns
    odd = _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, form.sine_terms)])
    even = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(form.sine_terms + 1)])
    size = (quadrant & 1).equals(0).select((square * rest).fma(odd, rest), even)
    result = Variable((quadrant & 2).equals(0).select(size, -size))
    # For larger arguments the products above are not exact, and the C library takes over lane by lane.
    far = abs(x) > 2.0 ** (form.mantissa // 2)
    with builder.when(far.any(), rarely=True):
        arguments, results = builder.stack(x.kind, x.lanes), builder.stack(x.kind, x.lanes)
        arguments[0], results[0] = x, result.value
        with builder.each_bit(far.bitmask()) as lane:
            results[lane] = arguments[lane].apply(name)
        result.value = results.load(0, x.lanes)
    return result.value


def sin(x: Value) -> Value:
    return x.equals(0).select(x, _sine(x, 0, "sin"))


def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def asin(x: Value) -> Value:
    # Above a half, asin(x) = pi / 2 - 2 asin(sqrt((1 - x) / 2)).
    size, terms = abs(x), _format(x).asin_terms
    small = size <= 0.5
    square = small.select(x * x, (1 - size) * 0.5)
    root = small.select(size, square.sqrt())
    # This is the series of (asin(x) / x - 1) / x**2, in x**2.
    series = tuple(math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(1, 2 * terms + 2))
    angle = (root * square).fma(_polynomial(square, _economised(series, 0, 0.25, terms)), root)
    return small.select(angle, angle.fma(-2, float(_HALF_PI))).apply("copysign", x)
