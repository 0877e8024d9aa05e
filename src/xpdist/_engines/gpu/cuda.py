"""Loading and launching compiled kernels through the CUDA driver.

Triton's own launcher needs a C compiler and is tied, for the whole process, to one array library's
device and stream. The driver's few calls need neither.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

TENSOR_MAP_BYTES = 128
# Triton appends pointers to scratch space, which these kernels never use.
HIDDEN_ARGUMENTS = 4

_PROCESSORS, _MAJOR, _MINOR = 16, 75, 76
_ALLOW_SHARED_MEMORY = 8
_PROMOTE_TO_128_BYTES = 2
_ALREADY_CURRENT = contextlib.nullcontext()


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
        self.index, self.driver, self._device, self._handle = index, _driver(), c_int(), c_void_p()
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

    def current(self) -> contextlib.AbstractContextManager[None]:
        """A block in which it is current. It nearly always is, and asking is quicker than entering."""
        found = c_void_p()
        self.driver.cuCtxGetCurrent(byref(found))
        return _ALREADY_CURRENT if found.value == self._handle.value else self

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
        self.handle, self.threads, self.shared = c_void_p(), 32 * metadata.num_warps, metadata.shared
        driver, module = _driver(), c_void_p()
        with context:
            _check(driver.cuModuleLoadData(byref(module), binary))
            _check(driver.cuModuleGetFunction(byref(self.handle), module, metadata.name.encode()))
            _check(driver.cuFuncSetAttribute(self.handle, _ALLOW_SHARED_MEMORY, self.shared))
        self.packer = struct.Struct("=" + "".join(formats))
        starts = list(itertools.accumulate((struct.calcsize("=" + each) for each in formats), initial=0))
        self.starts = starts + starts[-1:] * HIDDEN_ARGUMENTS
        self.tma_formats = [
            TmaFormat(each["elem_type"], each["elem_size"], tuple(each["block_size"]), each["swizzle"])
            for each in getattr(metadata, "tensordesc_meta", None) or ()
        ]


class TmaFormat(NamedTuple):
    """How Triton has the tensor memory accelerator (TMA) lay out the tiles of one matrix."""

    element_type: int
    item_bytes: int
    tile: tuple[int, ...]
    swizzle: int


Pointers = dict[int, tuple[int, int] | None]
"""The positions of addresses among a launch's values, each with the shape of any TMA matrix."""


class Launch:
    """So many programs of a function, with its arguments. Its methods need the context to be current."""

    def __init__(self, function: Function, programs: int, values: list[Any], pointers: Pointers) -> None:
        self._packer, self._values, tma = function.packer, values, iter(function.tma_formats)
        self._pointers = [(position, shape and (shape, next(tma))) for position, shape in pointers.items()]
        self._addresses: list[int] | None = None
        self._packed = (ctypes.c_char * (function.packer.size + 8))()
        first = ctypes.addressof(self._packed)
        self._places = (c_void_p * len(function.starts))(*[first + start for start in function.starts])
        sizes = programs, 1, 1, function.threads, 1, 1, function.shared
        self._start = partial(_driver().cuLaunchKernel, function.handle, *sizes)

    def point_at(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            values, self._addresses = self._values, None
            for (position, matrix), address in zip(self._pointers, addresses, strict=True):
                values[position] = tensor_map(address, *matrix) if matrix else address
            self._packer.pack_into(self._packed, 0, *values)
            self._addresses = addresses

    def start(self, stream: int) -> None:
        """The driver copies the arguments, so they may be changed as soon as this returns."""
        if status := self._start(stream, self._places, None):
            _check(status)


@lru_cache(maxsize=1024)
def tensor_map(address: int, shape: tuple[int, int], layout: TmaFormat) -> bytes:
    """Describes a contiguous matrix to TMA."""
    space = (ctypes.c_char * (2 * TENSOR_MAP_BYTES))()
    start = -ctypes.addressof(space) % TENSOR_MAP_BYTES
    sizes, strides = struct.pack("2Q", shape[1], shape[0]), struct.pack("Q", shape[1] * layout.item_bytes)
    tile, steps = struct.pack("2I", *layout.tile[::-1]), struct.pack("2I", 1, 1)
    matrix = (layout.element_type, 2, c_void_p(address), sizes, strides)
    tiles = (tile, steps, 0, layout.swizzle, _PROMOTE_TO_128_BYTES, 0)
    _check(_driver().cuTensorMapEncodeTiled(byref(space, start), *matrix, *tiles))
    return space.raw[start : start + TENSOR_MAP_BYTES]
