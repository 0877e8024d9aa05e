"""Arithmetic that kernels and generated functions share."""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def _library(name, stand_in):
    """A function of NVIDIA's accurate library, or in the interpreter, which lacks that, one of NumPy's."""
    if not INTERPRETED:
        return getattr(libdevice, name)

    def interpreted(first, *rest):
        data = stand_in(*(each.handle.data for each in (first, *rest))).astype(first.handle.data.dtype)
        return tl.tensor(type(first.handle)(data, first.handle.dtype), first.type)

    return interpreted


exp, log, log1p = _library("exp", np.exp), _library("log", np.log), _library("log1p", np.log1p)
sin, cos, asin = _library("sin", np.sin), _library("cos", np.cos), _library("asin", np.arcsin)
tanh, _pow, _rough_log2 = (
    _library("tanh", np.tanh),
    _library("pow", np.power),
    _library("fast_log2f", np.log2),
)
_popcount = _library("popc", lambda words: np.bitwise_count(words.view(np.uint32)))


@triton.jit
def power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    return _pow(base, exponent)


@triton.jit
def rough_power(base, exponent):
    """Its error is that of a base off by about 2**-22 times its logarithm."""
    return tl.where(exponent == 0, 1.0, tl.exp2(exponent * _rough_log2(base)))


@triton.jit
def divide_moderate(top, bottom):
    """Correctly rounded division without its slow branch, for operands far from the ends of the range."""
    top, bottom = tl.broadcast(top, bottom)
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
def count_bits(words):
    return _popcount(words.to(tl.int32))


@triton.jit
def real(bits, dtype: tl.constexpr):
    """A float argument, with two axes. Triton would narrow it to float32 if it came as a float."""
    return tl.full((1, 1), bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype), dtype)


@triton.jit
def largest_so_far(so_far, terms, inside):
    """The running maximum of each row, which is NaN once any term is."""
    terms = tl.where(inside, terms, float("-inf"))
    undefined = tl.max((terms != terms).to(tl.int32), 1) > 0
    largest = tl.where(undefined, float("nan"), tl.max(terms, 1))[:, None].to(so_far.dtype)
    return tl.where((largest > so_far) | (largest != largest), largest, so_far)


@triton.jit
def multiple(count, OF: tl.constexpr):
    """A count that is a multiple of `OF`, in a form from which the compiler can tell."""
    return count // OF * OF


@triton.jit
def program():
    return tl.program_id(0).to(tl.int64)


@triton.jit
def places(count, ROWS: tl.constexpr):
    """This program's share of `count` things, as a column in the type of `count`: int64 divides slowly."""
    return tl.program_id(0).to(count.dtype) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def fill(out, value, count, BLOCK: tl.constexpr):
    at = program() * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, value, at < count)
