"""Read-only loads, like CUDA's `__ldg`, for the few values that a tile repeats along its rows or columns.

`tl.load` picks its own layout of values over threads, and Triton then moves whole tiles through shared memory
to match it. These loads are inline assembly, which Triton treats as elementwise, so they take the layout of
the tile that uses them. They take no mask, and may read only memory that the kernel does not write.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import INTERPRETED


@triton.constexpr_function
def _instruction(count, dtype):
    vector, registers = f".v{count}" if count > 1 else "", ", ".join(f"${i}" for i in range(count))
    return f"ld.global.nc{vector}.b{dtype.primitive_bitwidth} {{{registers}}}, [${count}];"


@triton.constexpr_function
def _constraints(count, dtype):
    return {8: "=h,", 32: "=r,", 64: "=l,"}[dtype.primitive_bitwidth] * count + "l"


@triton.constexpr_function
def _types(count, dtype):
    return (tl.int16 if dtype.primitive_bitwidth == 8 else dtype,) * count


@triton.jit
def ldg_vector(pointer, COUNT: tl.constexpr):
    """Loads a tuple of `COUNT` consecutive values, aligned to their total size. Bytes come as int16."""
    if INTERPRETED:
        values = (tl.load(pointer),)
        for position in tl.static_range(1, COUNT):
            values = values + (tl.load(pointer + position),)
    else:
        DTYPE: tl.constexpr = pointer.dtype.element_ty
        values = tl.inline_asm_elementwise(
            _instruction(COUNT, DTYPE), _constraints(COUNT, DTYPE), [pointer.to(tl.int64)],
            _types(COUNT, DTYPE), is_pure=True, pack=1,
        )  # fmt: skip
    return values


@triton.jit
def ldg(pointer):
    return ldg_vector(pointer, 1)[0]


@triton.jit
def ldg_lanes(start, lane, RUN: tl.constexpr):
    """Loads from ``start + lane``, where each thread holds `RUN` consecutive lanes, which is 1, 2 or 4.

    Each lane loads its whole run, and the compiler merges the equal loads. `start` is aligned to 16 bytes.
    """
    BYTES: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    if INTERPRETED or RUN == 1:
        value = ldg(start + lane)
    elif RUN == 2 or BYTES == 8:
        # In the layout of `tl.dot`, the first term is one value a thread and the second is a constant.
        address = (start + (lane & 6)).to(tl.int64) + (lane & -8).to(tl.int64) * BYTES
        even, odd = ldg_vector(address.to(start.dtype), 2)
        value = tl.where(lane & 1 == 0, even, odd)
    else:
        run = ldg_vector(start + (lane & -4), 4)
        even, odd = tl.where(lane & 2 == 0, run[0], run[2]), tl.where(lane & 2 == 0, run[1], run[3])
        value = tl.where(lane & 1 == 0, even, odd)
    return value


@triton.jit
def load_scalars(rows, batch, first, lane, COUNT: tl.constexpr, RUN: tl.constexpr):
    """Loads a tuple of the first `COUNT` per-row scalars of the prepared rows ``first + lane``."""
    # Triton cannot pass an empty tuple. So here and elsewhere, the first value replaces a placeholder.
    start, scalars = rows.scalars + (batch * rows.batch_stride + first), (lane,)
    for position in tl.static_range(COUNT):
        scalar = ldg_lanes(start + position * rows.scalar_stride.to(tl.int64), lane, RUN)
        scalars = scalars + (scalar,) if position else (scalar,)
    return scalars
