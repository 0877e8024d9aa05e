"""How far a product of float16 rows may be from the truth. docs/gpu-engine.md derives the figures.

Each function gives a row's size, which enters the estimate, and its margin, which enters the test of doubt.
It takes the row's squared norm with and without centring, its largest magnitude, and its padded length.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.preparing import LARGEST, SMALLEST

UNDERFLOW = tl.constexpr(2.0**-100)
"""More than a squared gap can lose by underflow."""
FAR = tl.constexpr(2.0**96)
"""Less than the squared gap between a row beyond `LARGEST` and a query whose squared norm is under a quarter."""
GAP_TOLERANCE, BOUNDED_TOLERANCE = tl.constexpr(8e-5), tl.constexpr(8e-6)


@triton.jit
def gap_in_matrix(squares, plain_squares, peak, depth, BLOCK: tl.constexpr):
    """A squared gap below the sum of two margins may be off by more than the tolerance."""
    margin = squares * (_practical_error(depth, BLOCK) / GAP_TOLERANCE) + UNDERFLOW
    return tl.where(peak < LARGEST, squares, float("nan")), margin


@triton.jit
def bounded_gap_in_matrix(squares, plain_squares, peak, depth, BLOCK: tl.constexpr):
    """For a measure scaled by the rows' norms, the error must also be small beside those."""
    error = squares * _practical_error(depth, BLOCK)
    tolerance = tl.where(error <= plain_squares * BOUNDED_TOLERANCE, GAP_TOLERANCE, BOUNDED_TOLERANCE)
    return tl.where(peak < LARGEST, squares, float("nan")), error / tolerance + UNDERFLOW


@triton.jit
def product_in_matrix(squares, plain_squares, peak, depth, BLOCK: tl.constexpr):
    """The size is added to the product, so it is 0 unless the row cannot be trusted."""
    trusted = (peak < LARGEST) & ((peak > SMALLEST) | (peak == 0))
    return tl.where(trusted, 0.0, float("nan")), tl.zeros_like(squares)


@triton.jit
def _practical_error(depth, BLOCK: tl.constexpr):
    return tl.minimum(depth, BLOCK) * (1e-7 / 16) + 5e-7 + depth // BLOCK * 3e-8


@triton.jit
def _worst_error(depth):
    return 1.1e-3 + depth * (6e-7 / 16)


@triton.jit
def gap_of_row(squares, plain_squares, peak, depth, BLOCK: tl.constexpr):
    """With these sizes for squared norms, the expanded form is a lower bound on the squared gap."""
    size = squares * (1 - _worst_error(depth)) - (tl.minimum(plain_squares, FAR) * 2e-9 + UNDERFLOW)
    return tl.where(peak < LARGEST, size, FAR), tl.zeros_like(squares)


@triton.jit
def gap_of_query(squares, plain_squares, peak, depth, BLOCK: tl.constexpr):
    size, margin = gap_of_row(squares, plain_squares, peak, depth, BLOCK)
    return tl.where((peak < LARGEST) & (squares < FAR / 4), size, float("-inf")), margin


@triton.jit
def product_of_row(squares, plain_squares, peak, depth, BLOCK: tl.constexpr):
    """The product of two sizes exceeds the error of the rows' product. A row with NaN counts as zeros."""
    size = tl.sqrt((squares + UNDERFLOW) * _worst_error(depth))
    return tl.where(peak >= LARGEST, float("inf"), size), tl.zeros_like(squares)
