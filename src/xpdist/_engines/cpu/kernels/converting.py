"""Element types whose loads give the working dtype, so that a kernel reads any dtype as it reads floats."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import BFLOAT16
from xpdist._llvm.values import F16, F32, I16, I32, LaneType, Value, lane_type_of


def converting(dtype: np.dtype[Any], real: LaneType) -> LaneType:
    """Returns the type of a pointer to values of `dtype`, through which they are loaded as `real`."""
    held = I16 if dtype == np.float16 else lane_type_of(dtype)
    return real if held == real else held._replace(on_load=_Conversion(dtype, real))


class _Conversion(NamedTuple):
    dtype: np.dtype[Any]
    real: LaneType

    def __call__(self, value: Value) -> Value:
        if self.dtype == BFLOAT16:
            value = (value.to(I32, signed=False) << 16).view(F32)
        elif self.dtype == np.float16:
            value = _from_half(value)
        elif self.dtype.kind == "b":
            value = value.differs(0)
        return value.to(self.real, signed=self.dtype.kind == "i")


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
