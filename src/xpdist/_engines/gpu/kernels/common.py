"""Arithmetic and indexing that the kernels and the generated device functions share."""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def _libdevice(name, substitute=None):
    """Returns a function of NVIDIA's libdevice. Triton's interpreter lacks those, and gets NumPy's."""

    def interpreted(first, *rest):
        data = (substitute or getattr(np, name))(*(each.handle.data for each in (first, *rest)))
        handle = type(first.handle)(data.astype(first.handle.data.dtype), first.handle.dtype)
        return tl.tensor(handle, first.type)

    return interpreted if INTERPRETED else getattr(libdevice, name)


exp, log, log1p, sin, cos, tanh = map(_libdevice, ("exp", "log", "log1p", "sin", "cos", "tanh"))
asin, power = _libdevice("asin", np.arcsin), _libdevice("pow", np.power)
fmod = _libdevice("fmod")
_fast_log2 = _libdevice("fast_log2f", np.log2)
_popc = _libdevice("popc", lambda words: np.bitwise_count(words.view(np.uint32)))


@triton.jit
def fast_pow(base, exponent):
    """The result errs as if the base had a relative error of about 2**-22 times its logarithm."""
    return tl.where(exponent == 0, 1.0, tl.exp2(exponent * _fast_log2(base)))


@triton.jit
def divide_in_range(top, bottom):
    """Divides with correct rounding, but omits the slow branch for operands near overflow or underflow."""
    if INTERPRETED:
        quotient = top / bottom
    else:
        inverse = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [bottom], tl.float32, True, 1
        )
        negative = bottom * -1
        inverse = tl.fma(inverse, tl.fma(negative, inverse, 1.0), inverse)
        quotient = top * inverse
        quotient = tl.fma(inverse, tl.fma(negative, quotient, top), quotient)
    return quotient


@triton.jit
def signbit(x):
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True) < 0


@triton.jit
def popcount(words):
    return _popc(words.to(tl.int32))


@triton.jit
def float_argument(bits, dtype: tl.constexpr):
    """Reads a float that was passed as its bits, because Triton narrows float arguments to float32."""
    return tl.full((1, 1), bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype), dtype)


@triton.jit
def running_max(so_far, terms, inside):
    """Updates the maximum of each row, which becomes NaN as soon as any term is NaN."""
    terms = tl.where(inside, terms, float("-inf"))
    has_nan = tl.max((terms != terms).to(tl.int32), 1) > 0
    largest = tl.where(has_nan, float("nan"), tl.max(terms, 1))[:, None].to(so_far.dtype)
    return tl.where((largest > so_far) | (largest != largest), largest, so_far)


@triton.jit
def multiple(count, OF: tl.constexpr):
    """Rounds down to a multiple of `OF`. Most counts already are one, and this proves it to the compiler."""
    return count // OF * OF


@triton.jit
def program():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def own_items(count, ROWS: tl.constexpr):
    """Numbers this program's share of `count` items, in the dtype of `count`, as int64 divides slowly."""
    return tl.program_id(0).to(count.dtype) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def fill(out, value, count, BLOCK: tl.constexpr):
    at = program() * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, value, at < count)
