"""Integer keys that sort as search results do, and the filter that decides which pairs get one.

The largest integer means that there is no pair, and the one before it stands for NaN.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.reading import peek


@triton.constexpr_function
def key_type(dtype):
    return tl.int64 if dtype.primitive_bitwidth == 64 else tl.int32


@triton.constexpr_function
def real_type(dtype):
    return tl.float64 if dtype.primitive_bitwidth == 64 else tl.float32


@triton.constexpr_function
def no_pair(dtype):
    return (1 << (dtype.primitive_bitwidth - 1)) - 1


@triton.jit
def to_key(value):
    bits = value.to(key_type(value.dtype), bitcast=True)
    key = tl.where(bits < 0, -(bits & no_pair(value.dtype)), bits)
    return tl.where(value != value, no_pair(value.dtype) - 1, key)


@triton.jit
def to_value(key):
    size = tl.abs(key).to(real_type(key.dtype), bitcast=True)
    return tl.where(key >= no_pair(key.dtype) - 1, float("nan"), tl.where(key < 0, -size, size))


@triton.jit
def is_allowed(allow, batch, query, row):
    """Whether the filter lets `query` have `row`. Both must be in range, and they broadcast together."""
    batch, query, row = batch.to(tl.int64), query.to(tl.int64), row.to(tl.int64)
    if allow.numbers is not None:
        query = peek(allow.numbers + query)
    allowed = (query >= 0) & (row >= 0)
    if allow.diagonal is not None:
        allowed = query + allow.diagonal != row
    if allow.mask is not None:
        mask = allow.mask + batch * allow.mask_batch_stride + row * allow.mask_row_stride
        if allow.mask_query_stride is not None:
            mask = mask + query * allow.mask_query_stride
        allowed = allowed & (peek(mask) != 0)
    if allow.query_labels is not None:
        own = peek(allow.query_labels + batch * allow.query_batch_stride + query * allow.query_stride)
        other = peek(allow.row_labels + batch * allow.row_batch_stride + row * allow.row_stride)
        allowed = allowed & (own != other)
    return allowed
