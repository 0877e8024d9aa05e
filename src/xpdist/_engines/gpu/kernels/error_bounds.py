"""How far a product on tensor cores may be from the truth. docs/gpu-engine.md derives the figures.

Each function gives a row's size, which enters the estimate, and its margin, which enters the test of doubt.
It takes the row's squared norm with and without centring, its largest magnitude, and how many times
tensor cores truncate one running sum.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.prologues import LARGEST, SMALLEST

UNDERFLOW = tl.constexpr(2.0**-100)
"""More than a squared gap can lose by underflow."""
FAR = tl.constexpr(2.0**96)
"""Less than the squared gap from a row beyond `LARGEST` to a query whose squared norm is under FAR / 4."""


@triton.constexpr_function
def _relative_tolerance(dtype):
    return 9e-11 if dtype.primitive_bitwidth == 64 else 9e-5


@triton.constexpr_function
def _absolute_tolerance(dtype):
    return 8e-13 if dtype.primitive_bitwidth == 64 else 8e-6


@triton.jit
def _gap_error(squares, additions):
    """A row's share of the most by which the estimate of a squared gap can be off."""
    if squares.dtype == tl.float64:
        error = squares * (additions * 1.2e-16 + 6e-15)
    else:
        error = squares * (additions * 5.7e-7 + 1.2e-6)
    return error


@triton.jit
def squared_distance_margin(squares, plain_squares, peak, additions):
    """A squared gap below the sum of two margins may be off by more than the relative tolerance."""
    margin = _gap_error(squares, additions) / _relative_tolerance(squares.dtype) + UNDERFLOW
    return tl.where(peak < LARGEST, squares, float("nan")), margin


@triton.jit
def distance_margin(squares, plain_squares, peak, additions):
    """A square root halves the relative error."""
    size, margin = squared_distance_margin(squares, plain_squares, peak, additions)
    return size, (margin + UNDERFLOW) / 2


@triton.jit
def unit_distance_margin(squares, plain_squares, peak, additions):
    """Half the squared gap between unit rows must also be within the absolute tolerance."""
    size, margin = squared_distance_margin(squares, plain_squares, peak, additions)
    accurate = _gap_error(squares, additions) <= plain_squares * _absolute_tolerance(squares.dtype)
    return size, tl.where(accurate, margin, float("inf"))


@triton.jit
def distance_ratio_margin(squares, plain_squares, peak, additions):
    """So must 2g / (s + g), for a squared gap g and squared norms s. Its slope is below 1 / (s / 2 + g)."""
    size, margin = squared_distance_margin(squares, plain_squares, peak, additions)
    least_gap = _gap_error(squares, additions) / _absolute_tolerance(squares.dtype) - plain_squares / 2
    return size, tl.maximum(margin, least_gap)


@triton.jit
def product_margin(squares, plain_squares, peak, additions):
    """The size is added to the product, so it is 0 unless the row cannot be trusted."""
    trusted = (peak < LARGEST) & ((peak > SMALLEST) | (peak == 0))
    return tl.where(trusted, 0.0, float("nan")), tl.zeros_like(squares)


@triton.jit
def _screen_error(additions):
    return 1.1e-3 + additions * 6e-7


@triton.jit
def distance_bound_of_row(squares, plain_squares, peak, additions):
    """With these sizes for squared norms, the expanded form is a lower bound on the squared gap."""
    size = squares * (1 - _screen_error(additions)) - (tl.minimum(plain_squares, FAR) * 2e-9 + UNDERFLOW)
    return tl.where(peak < LARGEST, size, FAR), tl.zeros_like(squares)


@triton.jit
def distance_bound_of_query(squares, plain_squares, peak, additions):
    size, margin = distance_bound_of_row(squares, plain_squares, peak, additions)
    return tl.where((peak < LARGEST) & (squares < FAR / 4), size, float("-inf")), margin


@triton.jit
def product_bound_of_row(squares, plain_squares, peak, additions):
    """The product of two sizes exceeds the error of the rows' product. A row with NaN counts as zeros."""
    size = tl.sqrt((squares + UNDERFLOW) * _screen_error(additions))
    return tl.where(peak >= LARGEST, float("inf"), size), tl.zeros_like(squares)
