"""Elementary functions as vector arithmetic, right to a few units in the last place on all input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from xpdist._engines.cpu.jit.values import I32, Value, Variable

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")
_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436025525")


class _Format(NamedTuple):
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    asin_terms: int

    @property
    def beyond(self) -> int:
        """2 to this power overflows, and its reciprocal rounds to zero."""
        return self.bias + self.mantissa + 3


def _format(x: Value) -> _Format:
    return _Format(23, 127, 7, 4, 5, 9) if x.kind.bits == 32 else _Format(52, 1023, 13, 9, 9, 23)


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `number`. All but the last are short enough to multiply exactly."""
    pieces = []
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(number)
        pieces.append(math.ldexp(round(mantissa * 2**bits), exponent - bits))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = total.fma(x, coefficient)
    return total


def _nearest_whole(x: Value) -> tuple[Value, Value]:
    """As a real and as an integer. Adding a large number rounds, and leaves the result in the low bits."""
    shift = x.builder.constant(1.5 * 2 ** _format(x).mantissa, x.kind)
    shifted = x + shift
    return shifted - shift, shifted.bits() - shift.bits()


def _power_of_two(exponent: Value, like: Value) -> Value:
    return ((exponent + _format(like).bias) << _format(like).mantissa).view(like.kind)


def _scaled(x: Value, exponent: Value) -> Value:
    """``x * 2**exponent``, in two steps so that it can overflow or become subnormal."""
    half = exponent >> 1
    return x * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def _decomposed(x: Value) -> tuple[Value, Value]:
    """m from 0.75 to 1.5 and e with ``x = m * 2**e``. Where the logarithm is not finite, e equals it."""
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
    f = m - 1
    s = f / (m + 1)
    square = s * s
    series = _polynomial(square, [-2 / (2 * n + 3) for n in range(_format(m).log_terms + 1)])
    return (-s).fma(series.fma(square, f), f)


def log(x: Value) -> Value:
    mantissa, exponent = _decomposed(x)
    return exponent.fma(float(_LOG_2), _log_near_one(mantissa))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return x.equals(0).select(x, log(rounded) + lost.is_nan().select(0, lost))


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """q and n with ``exp(x) = (1 + q) * 2**n``."""
    form = _format(x)
    whole, exponent = _nearest_whole(x * float(1 / _LOG_2))
    for piece in _pieces(_LOG_2, form.mantissa // 2, 2):
        x = whole.fma(-piece, x)
    series = _polynomial(x, [1 / math.factorial(n) for n in range(2, form.exp_terms + 1)])
    return (x * x).fma(series, x), exponent


def exp(x: Value) -> Value:
    edge = _format(x).beyond * float(_LOG_2)
    rest, exponent = _reduced_exp(x.at_most(edge).at_least(-edge))
    return _scaled(rest + 1, exponent)


def tanh(x: Value) -> Value:
    rest, exponent = _reduced_exp(abs(x).at_most(20) * 2)
    power = _power_of_two(exponent, x)
    grown = rest.fma(power, power - 1)
    return (grown / (grown + 2)).apply("copysign", x)


def power(x: Value, p: Value) -> Value:
    """NaN for x < 0. The error grows by about a unit in the last place for each unit of p."""
    form = _format(x)
    mantissa, exponent = _decomposed(x)
    part = _log_near_one(mantissa) * (p * float(1 / _LOG_2))
    estimate = exponent.fma(p, part)
    whole, scale = _nearest_whole(estimate.at_most(form.beyond).at_least(-form.beyond))
    # The exponent's product must not be rounded before the whole part has been taken from it.
    if x.builder.machine.has_fma:
        rest = exponent.fma(p, -whole) + part
    else:
        head = (p.bits() & -(1 << 12)).view(p.kind)
        rest = (exponent * head - whole) + exponent * (p - head) + part
    rest = (abs(estimate) >= form.beyond).select(0, rest)
    series = [float(_LOG_2**n / math.factorial(n)) for n in range(form.exp_terms + 1)]
    result = _scaled(_polynomial(rest, series), scale)
    # An infinite p makes NaN of 0 * inf above, or of inf - inf.
    limit = (x < 0).select(math.nan, ((x - 1) * p).at_least(0))
    return (p.equals(0) | x.equals(1)).select(1, abs(p).equals(math.inf).select(limit, result))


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
    # Past here the products above are not exact, and the C library takes over lane by lane.
    far = abs(x) > 2.0 ** (form.mantissa // 2)
    with builder.when(far.any(), rarely=True):
        arguments, results = builder.stack(x.kind, x.lanes), builder.stack(x.kind, x.lanes)
        arguments[0], results[0] = x, result.value
        with builder.each_bit(far.word()) as lane:
            results[lane] = arguments[lane].apply(name)
        result.value = results.load(0, x.lanes)
    return result.value


def sin(x: Value) -> Value:
    return x.equals(0).select(x, _sine(x, 0, "sin"))


def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def asin(x: Value) -> Value:
    # Above a half, asin(x) = pi / 2 - 2 asin(sqrt((1 - x) / 2)).
    size = abs(x)
    small = size <= 0.5
    square = small.select(x * x, (1 - size) * 0.5)
    root = small.select(size, square.sqrt())
    terms = [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(1, _format(x).asin_terms + 1)]
    angle = (root * square).fma(_polynomial(square, terms), root)
    return small.select(angle, angle.fma(-2, float(_HALF_PI))).apply("copysign", x)
