"""Loading and launching compiled kernels through the CUDA driver.

Triton's own launcher needs a C compiler and is tied, for the whole process, to one array library's
device and stream. The driver's few calls need neither.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

TENSOR_MAP_BYTES = 128
# Triton appends pointers to scratch space, which these kernels never use.
HIDDEN_ARGUMENTS = 4

_PROCESSORS, _MAJOR, _MINOR = 16, 75, 76
_ALLOW_SHARED_MEMORY = 8
_PROMOTE_TO_128_BYTES = 2


@cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    return driver


def _check(status: int) -> None:
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


class Context:
    """A GPU's primary context, which torch and CuPy share. It is current inside a `with` block."""

    def __init__(self, index: int) -> None:
        self.driver, self._device, self._handle = _driver(), c_int(), c_void_p()
        _check(self.driver.cuInit(0))
        _check(self.driver.cuDeviceGet(byref(self._device), index))
        _check(self.driver.cuDevicePrimaryCtxRetain(byref(self._handle), self._device))
        self.capability = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)
        self.processors = self._attribute(_PROCESSORS)
        self._popped = byref(c_void_p())

    def _attribute(self, which: int) -> int:
        value = c_int()
        _check(self.driver.cuDeviceGetAttribute(byref(value), which, self._device))
        return value.value

    def __enter__(self) -> None:
        _check(self.driver.cuCtxPushCurrent_v2(self._handle))

    def __exit__(self, *_: object) -> None:
        self.driver.cuCtxPopCurrent_v2(self._popped)

    def wait(self, stream: int) -> None:
        with self:
            _check(self.driver.cuStreamSynchronize(c_void_p(stream)))


class Function:
    """A loaded kernel, whose arguments have the `struct` formats in `formats`."""

    def __init__(self, context: Context, binary: bytes, metadata: Any, formats: Sequence[str]) -> None:
        self._context, self._handle = context, c_void_p()
        self._threads, self._shared = 32 * metadata.num_warps, metadata.shared
        driver, module = context.driver, c_void_p()
        with context:
            _check(driver.cuModuleLoadData(byref(module), binary))
            _check(driver.cuModuleGetFunction(byref(self._handle), module, metadata.name.encode()))
            _check(driver.cuFuncSetAttribute(self._handle, _ALLOW_SHARED_MEMORY, self._shared))
        self._layout = struct.Struct("=" + "".join(formats))
        self._values = ctypes.create_string_buffer(self._layout.size + 8)
        ends = [struct.calcsize("=" + "".join(formats[:count])) for count in range(len(formats) + 1)]
        places = [ctypes.addressof(self._values) + end for end in ends + ends[-1:] * HIDDEN_ARGUMENTS]
        self._places = (c_void_p * len(places))(*places)
        self._packing = threading.Lock()

    def launch(self, programs: int, stream: int, values: Sequence[Any]) -> None:
        launch = self._context.driver.cuLaunchKernel
        with self._packing, self._context:
            self._layout.pack_into(self._values, 0, *values)
            _check(
                launch(
                    self._handle, programs, 1, 1, self._threads, 1, 1, self._shared, stream, self._places, 0
                )
            )


def tensor_map(context: Context, address: int, shape: Sequence[int], layout: Mapping[str, Any]) -> bytes:
    """Describes a contiguous matrix to the copy engine, for tiles with the `layout` that Triton chose."""
    space = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    start = -ctypes.addressof(space) % TENSOR_MAP_BYTES
    with context:
        _check(
            context.driver.cuTensorMapEncodeTiled(
                byref(space, start),
                layout["elem_type"],
                2,
                c_void_p(address),
                (c_uint64 * 2)(shape[1], shape[0]),
                (c_uint64 * 1)(shape[1] * layout["elem_size"]),
                (c_uint32 * 2)(*layout["block_size"][::-1]),
                (c_uint32 * 2)(1, 1),
                0,
                layout["swizzle"],
                _PROMOTE_TO_128_BYTES,
                0,
            )
        )
    return space.raw[start : start + TENSOR_MAP_BYTES]
