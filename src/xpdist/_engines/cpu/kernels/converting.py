"""Element types whose loads give the working dtype, so that a kernel reads any dtype as it reads floats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpdist._base.arrays import BFLOAT16
from xpdist._llvm.values import F16, F32, I16, I32, LaneType, Pointer, Value, Variable, lane_type_of

# No page of memory is smaller than this.
PAGE_BYTES = 4096


def converting(dtype: np.dtype[Any], real: LaneType) -> LaneType:
    """Returns the type of a pointer to values of `dtype`, through which they are loaded as `real`."""
    held = I16 if dtype == np.float16 else lane_type_of(dtype)
    return real if held == real else held._replace(loader=_Conversion(dtype, real))


@dataclass(frozen=True)
class _Conversion:
    dtype: np.dtype[Any]
    real: LaneType

    def __call__(self, source: Pointer, lanes: int, mask: Value | None) -> Value:
        value = _loaded(source, lanes, mask)
        if self.dtype == BFLOAT16:
            value = (value.to(I32, signed=False) << 16).view(F32)
        elif self.dtype == np.float16:
            value = _from_half(value)
        elif self.dtype.kind == "b":
            value = value.differs(0)
        return value.to(self.real, signed=self.dtype.kind == "i")


def _loaded(source: Pointer, lanes: int, mask: Value | None) -> Value:
    """Only AVX-512 masks narrow lanes. Elsewhere a whole vector is loaded, if that stays in its page."""
    builder = source.builder
    if mask is None or source.kind.bits >= 32 or builder.machine.vector_bytes == 64:
        return source.load(0, lanes, mask)
    value = Variable(builder.constant(0, source.kind, lanes))
    crosses = source.address() % PAGE_BYTES > PAGE_BYTES - lanes * source.kind.size
    with builder.when(~crosses):
        value.value = mask.select(source.load(0, lanes), 0)
    with builder.when(crosses, rarely=True):
        value.value = source.load(0, lanes, mask)
    return value.value


def _from_half(bits: Value) -> Value:
    machine = bits.builder.machine
    if "f16c" in machine.features or not machine.is_x86:
        return bits.view(F16).to(F32)
    # Without an instruction for it, LLVM would call a function of the C compiler's library.
    wide = bits.to(I32)
    size = wide & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(bits.builder.constant(224 << 23, I32), 112 << 23)
    magnitude = (size < 0x400).select((size.to(F32) * 2.0**-24).bits(), normal)
    return (magnitude | (wide & -(2**31))).view(F32)
