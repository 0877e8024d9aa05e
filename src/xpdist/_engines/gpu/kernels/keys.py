"""Integer keys that sort in the order of search results, and the filter that decides which pairs get one.

The largest integer is the sentinel, which means that there is no pair. The one before it stands for NaN.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import float_argument
from xpdist._engines.gpu.kernels.loads import ldg


@triton.constexpr_function
def sentinel(dtype):
    return (1 << (dtype.primitive_bitwidth - 1)) - 1


@triton.jit
def to_key(value):
    bits = value.to(tl.int64 if value.dtype == tl.float64 else tl.int32, bitcast=True)
    key = tl.where(bits < 0, -(bits & sentinel(value.dtype)), bits)
    return tl.where(value != value, sentinel(value.dtype) - 1, key)


@triton.jit
def to_value(key):
    size = tl.abs(key).to(tl.float64 if key.dtype == tl.int64 else tl.float32, bitcast=True)
    return tl.where(key >= sentinel(key.dtype) - 1, float("nan"), tl.where(key < 0, -size, size))


@triton.jit
def scatter(start, offsets, values, wanted):
    """Stores a tile after flattening it. With two axes, Triton would first move it to other threads."""
    values, wanted = tl.broadcast_to(values, offsets.shape), tl.broadcast_to(wanted, offsets.shape)
    tl.store(start + tl.ravel(offsets), tl.ravel(values), tl.ravel(wanted))


@triton.jit
def filled_length(capacity, used):
    """A buffer is full unless `append_candidates` counted what it `used`. On overflow it counts as empty."""
    if used is not None:
        appended = tl.load(used)
        capacity = tl.where(appended > capacity, 0, appended).to(capacity.dtype)
    return capacity


@triton.jit
def is_allowed(allow, batch, query, first, lane):
    """Tests the filter on `query` and the row ``first + lane``. Both must be in range, and may be tiles."""
    batch, query, first = batch.to(tl.int64), query.to(tl.int64), tl.cast(first, tl.int64)
    if allow.numbers is not None:
        query = ldg(allow.numbers + query)
    allowed = tl.full((1, 1), 1, tl.int32) != 0
    if allow.diagonal is not None:
        own = query + allow.diagonal - first
        allowed = tl.where((own >= 0) & (own <= sentinel(lane.dtype)), own, -1).to(lane.dtype) != lane
    if allow.mask is not None:
        mask = allow.mask + batch * allow.mask_batch_stride + first * allow.mask_row_stride
        if allow.mask_query_stride is not None:
            mask = mask + query * allow.mask_query_stride
        allowed = allowed & (ldg(mask + lane.to(tl.int64) * allow.mask_row_stride) != 0)
    if allow.query_labels is not None:
        label = ldg(allow.query_labels + batch * allow.query_batch_stride + query * allow.query_stride)
        others = allow.row_labels + batch * allow.row_batch_stride + first * allow.row_stride
        allowed = allowed & (label != ldg(others + lane.to(tl.int64) * allow.row_stride))
    if allow.query_groups is not None:
        allowed = allowed & (ldg(allow.query_groups + query) == ldg(allow.row_groups + first + lane))
    return allowed


@triton.jit
def radius_of(radius, query, dtype: tl.constexpr):
    if radius.each is None:
        value = tl.broadcast_to(float_argument(radius.shared, dtype), query.shape)
    else:
        value = tl.load(radius.each + query)
        margin = float_argument(radius.tolerance, dtype) * (
            tl.abs(value) + float_argument(radius.floor, dtype)
        )
        value = tl.where(tl.abs(value) < float("inf"), value + margin, value)
    return value
