"""Integer keys that sort as search results do, and the filter that decides which pairs get one.

The largest integer means that there is no pair, and the one before it stands for NaN.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.loads import peek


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
def scatter(start, places, values, wanted):
    """Stores a tile as one run. With two axes, Triton would first move it to other threads."""
    shape: tl.constexpr = places.shape
    values, wanted = tl.broadcast_to(values, shape), tl.broadcast_to(wanted, shape)
    tl.store(start + tl.ravel(places), tl.ravel(values), tl.ravel(wanted))


@triton.jit
def places_filled(room, used):
    """All the `room`, or as much as `append_candidates` has `used`, which is none if it needed more."""
    if used is not None:
        claimed = tl.load(used)
        room = tl.where(claimed > room, 0, claimed).to(room.dtype)
    return room


@triton.jit
def is_allowed(allow, batch, query, first, lane):
    """Whether `query` may have row ``first + lane``. Both must be in range, and they broadcast together."""
    batch, query, first = batch.to(tl.int64), query.to(tl.int64), tl.cast(first, tl.int64)
    if allow.numbers is not None:
        query = peek(allow.numbers + query)
    allowed = tl.full((1, 1), 1, tl.int32) != 0
    if allow.diagonal is not None:
        own = query + allow.diagonal - first
        allowed = tl.where((own >= 0) & (own <= no_pair(lane.dtype)), own, -1).to(lane.dtype) != lane
    if allow.mask is not None:
        mask = allow.mask + batch * allow.mask_batch_stride + first * allow.mask_row_stride
        if allow.mask_query_stride is not None:
            mask = mask + query * allow.mask_query_stride
        allowed = allowed & (peek(mask + lane.to(tl.int64) * allow.mask_row_stride) != 0)
    if allow.query_labels is not None:
        label = peek(allow.query_labels + batch * allow.query_batch_stride + query * allow.query_stride)
        others = allow.row_labels + batch * allow.row_batch_stride + first * allow.row_stride
        allowed = allowed & (label != peek(others + lane.to(tl.int64) * allow.row_stride))
    return allowed
