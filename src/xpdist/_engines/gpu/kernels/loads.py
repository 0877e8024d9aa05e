"""Reading the few values that a tile repeats along its rows or columns.

`tl.load` picks its own spread of values over threads, and Triton then moves whole tiles through shared
memory to match it. These loads are elementwise operations, so they take the spread of the tile that they
meet. They are only for memory that the kernel does not write, and take no mask.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import INTERPRETED


@triton.constexpr_function
def _instruction(count, bits):
    registers = ", ".join(f"${position}" for position in range(count))
    return f"ld.global.nc{f'.v{count}' if count > 1 else ''}.b{bits} {{{registers}}}, [${count}];"


@triton.constexpr_function
def _constraints(count, bits):
    return {8: "=h,", 32: "=r,", 64: "=l,"}[bits] * count + "l"


@triton.constexpr_function
def _types(count, dtype):
    return (dtype,) * count


@triton.jit
def peek(pointer):
    """The values at `pointer`. Bytes come as int16."""
    if INTERPRETED:
        value = tl.load(pointer)
    else:
        BITS: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
        address = pointer.to(tl.int64)
        value = tl.inline_asm_elementwise(
            _instruction(1, BITS),
            _constraints(1, BITS),
            [address],
            tl.int16 if BITS == 8 else pointer.dtype.element_ty,
            True,
            1,
        )
    return value


@triton.jit
def peek_features(pointer, COUNT: tl.constexpr):
    """A tuple of the `COUNT` values from `pointer` on, which is aligned to all of them together."""
    if COUNT == 1:
        values = (peek(pointer),)
    elif INTERPRETED:
        values = (tl.load(pointer),)
        for position in tl.static_range(1, COUNT):
            values = values + (tl.load(pointer + position),)
    else:
        BITS: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
        values = tl.inline_asm_elementwise(
            _instruction(COUNT, BITS),
            _constraints(COUNT, BITS),
            [pointer.to(tl.int64)],
            _types(COUNT, pointer.dtype.element_ty),
            True,
            1,
        )
    return values


@triton.jit
def peek_run(start, lane, RUN: tl.constexpr):
    """The values at ``start + lane``, for threads that hold `RUN` consecutive lanes, 2 or 4.

    Each lane loads its whole run, of which the compiler keeps one load. `start` is aligned to 16 bytes.
    """
    BITS: tl.constexpr = start.dtype.element_ty.primitive_bitwidth
    if INTERPRETED:
        value = tl.load(start + lane)
    elif RUN == 2 or BITS == 64:
        # After a product the first part is the thread's own, and the second is known when compiling.
        address = (start + (lane & 6)).to(tl.int64) + (lane & -8).to(tl.int64) * (BITS // 8)
        even, odd = tl.inline_asm_elementwise(
            _instruction(2, BITS),
            _constraints(2, BITS),
            [address],
            _types(2, start.dtype.element_ty),
            True,
            1,
        )
        value = tl.where(lane & 1 == 0, even, odd)
    else:
        address = (start + (lane & -4)).to(tl.int64)
        run = tl.inline_asm_elementwise(
            _instruction(4, BITS),
            _constraints(4, BITS),
            [address],
            _types(4, start.dtype.element_ty),
            True,
            1,
        )
        even, odd = tl.where(lane & 2 == 0, run[0], run[2]), tl.where(lane & 2 == 0, run[1], run[3])
        value = tl.where(lane & 1 == 0, even, odd)
    return value


@triton.jit
def stats_of(side, batch, first, lane, COUNT: tl.constexpr, RUN: tl.constexpr):
    """The first `COUNT` stats of an operand's rows ``first + lane``, as a tuple that is never empty."""
    start, stats = side.scalars + (batch * side.batch_stride + first), (lane,)
    for position in tl.static_range(COUNT):
        own = start + position * side.scalar_stride.to(tl.int64)
        stat = peek(own + lane) if RUN == 1 else peek_run(own, lane, RUN)
        stats = stats + (stat,) if position else (stat,)
    return stats
