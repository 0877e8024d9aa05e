"""Each row's share of the worst error of a tensor-core product. docs/gpu-engine.md derives the figures.

A function takes a row's squared norm after centring (`squares`) and before it (`uncentred`), its largest
magnitude (`peak`), and the number of truncating `additions` to one sum. It returns a norm, which enters the
estimate, and a margin. A matrix flags a pair whose squared distance is below the sum of its rows' margins.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.prologues import LARGEST, SMALLEST

UNDERFLOW = tl.constexpr(2.0**-100)
"""A squared distance loses less than this to underflow."""
FAR = tl.constexpr(2.0**96)
"""A row beyond `LARGEST` has a greater squared distance than this to a query of squared norm < FAR / 4."""


@triton.constexpr_function
def _absolute_tolerance(dtype):
    return 8e-13 if dtype.primitive_bitwidth == 64 else 8e-6


@triton.jit
def _distance_error(squares, additions):
    """Returns a row's share of the worst error in the estimate of a squared distance."""
    IS_DOUBLE: tl.constexpr = squares.dtype == tl.float64
    return squares * (additions * 1.2e-16 + 6e-15 if IS_DOUBLE else additions * 5.7e-7 + 1.2e-6)


@triton.jit
def squared_distance_margin(squares, uncentred, peak, additions):
    RELATIVE_TOLERANCE: tl.constexpr = 9e-11 if squares.dtype == tl.float64 else 9e-5
    margin = _distance_error(squares, additions) / RELATIVE_TOLERANCE + UNDERFLOW
    return tl.where(peak < LARGEST, squares, float("nan")), margin


@triton.jit
def distance_margin(squares, uncentred, peak, additions):
    """A square root halves the relative error, and so the margin."""
    norm, margin = squared_distance_margin(squares, uncentred, peak, additions)
    return norm, (margin + UNDERFLOW) / 2


@triton.jit
def unit_distance_margin(squares, uncentred, peak, additions):
    """Half the squared distance between unit rows must also be within the absolute tolerance."""
    norm, margin = squared_distance_margin(squares, uncentred, peak, additions)
    accurate = _distance_error(squares, additions) <= uncentred * _absolute_tolerance(squares.dtype)
    return norm, tl.where(accurate, margin, float("inf"))


@triton.jit
def distance_ratio_margin(squares, uncentred, peak, additions):
    """The ratio 2g / (s + g) must also be within the absolute tolerance.

    Here g is the squared distance, and s the sum of the squared norms. The slope is below 1 / (s / 2 + g).
    """
    norm, margin = squared_distance_margin(squares, uncentred, peak, additions)
    least = _distance_error(squares, additions) / _absolute_tolerance(squares.dtype) - uncentred / 2
    return norm, tl.maximum(margin, least)


@triton.jit
def product_margin(squares, uncentred, peak, additions):
    """The norm is added to an inner product, so it is 0, or NaN to flag every pair of a row out of range."""
    in_range = (peak < LARGEST) & ((peak > SMALLEST) | (peak == 0))
    return tl.where(in_range, 0.0, float("nan")), tl.zeros_like(squares)


@triton.jit
def _prefilter_error(additions):
    return 1.1e-3 + additions * 6e-7


@triton.jit
def distance_bound_of_row(squares, uncentred, peak, additions):
    """Shrinks the squared norm so that |u|² + |v|² - 2 u·v is a lower bound on the squared distance."""
    norm = squares * (1 - _prefilter_error(additions)) - (tl.minimum(uncentred, FAR) * 2e-9 + UNDERFLOW)
    return tl.where(peak < LARGEST, norm, FAR), tl.zeros_like(squares)


@triton.jit
def distance_bound_of_query(squares, uncentred, peak, additions):
    norm, margin = distance_bound_of_row(squares, uncentred, peak, additions)
    return tl.where((peak < LARGEST) & (squares < FAR / 4), norm, float("-inf")), margin


@triton.jit
def product_bound_of_row(squares, uncentred, peak, additions):
    """The product of two of these norms exceeds the inner product's error. A row with NaN counts as zeros."""
    norm = tl.sqrt((squares + UNDERFLOW) * _prefilter_error(additions))
    return tl.where(peak >= LARGEST, float("inf"), norm), tl.zeros_like(squares)
