"""Loading and launching compiled kernels through the CUDA driver.

Triton's own launcher needs a C compiler and is tied, for the whole process, to one array library's
device and stream. The driver's few calls need neither.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, Self

TENSOR_MAP_BYTES = 128
# Triton appends pointers to scratch space, which these kernels never use.
HIDDEN_ARGUMENTS = 4

_PROCESSORS, _MAJOR, _MINOR = 16, 75, 76
_ALLOW_SHARED_MEMORY = 8
_PROMOTE_TO_128_BYTES = 2


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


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

    def is_current(self) -> bool:
        """It nearly always is, and asking takes half as long as entering and leaving."""
        found = c_void_p()
        self.driver.cuCtxGetCurrent(byref(found))
        return found.value == self._handle.value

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
        self.layout = struct.Struct("=" + "".join(formats))
        starts = list(itertools.accumulate((struct.calcsize("=" + each) for each in formats), initial=0))
        self.starts = starts + starts[-1:] * HIDDEN_ARGUMENTS


class _Config(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class Launch:
    """So many programs of a function, with room for its arguments. The driver copies them as it starts."""

    def __init__(self, function: Function, programs: int) -> None:
        self._function, self._values = function, (ctypes.c_char * (function.layout.size + 8))()
        first = ctypes.addressof(self._values)
        self._places = (c_void_p * len(function.starts))(*[first + start for start in function.starts])
        self._config = _Config((programs, 1, 1, function.threads, 1, 1, function.shared))
        # Converting the eleven arguments of the plainer call would take as long as the driver does.
        self._start = partial(
            _driver().cuLaunchKernelEx, byref(self._config), function.handle, self._places, None
        )

    def pack(self, values: Sequence[Any]) -> None:
        self._function.layout.pack_into(self._values, 0, *values)

    def start(self, stream: int) -> None:
        """The context must be current."""
        self._config.stream = stream
        if status := self._start():
            _check(status)

    def as_node(self) -> Any:
        return byref(_KernelNode(self._function.handle, self._config.sizes, ctypes.addressof(self._places)))


class Graph:
    """Launches that the driver starts in one call, in order. The context must be current throughout."""

    def __init__(self, launches: Sequence[Launch], stream: int) -> None:
        driver, graph = _driver(), c_void_p()
        self._driver, self._runnable, self._stream = driver, c_void_p(), c_void_p(stream)
        self._nodes = [(c_void_p(), launch.as_node()) for launch in launches]
        _check(driver.cuGraphCreate(byref(graph), 0))
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False  # type: ignore[misc]
        after: tuple[Any, c_size_t] = None, c_size_t(0)
        for node, settings in self._nodes:
            _check(driver.cuGraphAddKernelNode_v2(byref(node), graph, *after, settings))
            after = byref(node), c_size_t(1)
        _check(driver.cuGraphInstantiateWithFlags(byref(self._runnable), graph, c_ulonglong(0)))
        weakref.finalize(self, driver.cuGraphExecDestroy, self._runnable).atexit = False  # type: ignore[misc]

    def may_start(self, stream: int) -> bool:
        """On another stream it would wait for its earlier runs, and a caller's own graph cannot hold it."""
        if stream != (self._stream.value or 0):
            return False
        return not (stream and is_capturing(stream))

    def update(self, position: int) -> None:
        """Takes the arguments that a launch now has. Runs that have been started keep theirs."""
        _check(self._driver.cuGraphExecKernelNodeSetParams_v2(self._runnable, *self._nodes[position]))

    def start(self) -> None:
        _check(self._driver.cuGraphLaunch(self._runnable, self._stream))


def is_capturing(stream: int) -> bool:
    state = c_int()
    return bool(_driver().cuStreamIsCapturing(c_void_p(stream), byref(state)) or state.value)


class Layout(NamedTuple):
    """How Triton has the copy engine lay out the tiles of one matrix."""

    kind: int
    item_bytes: int
    tile: tuple[int, ...]
    swizzle: int

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Self:
        tile = tuple(metadata["block_size"])
        return cls(metadata["elem_type"], metadata["elem_size"], tile, metadata["swizzle"])


@lru_cache(maxsize=1024)
def tensor_map(address: int, shape: tuple[int, int], layout: Layout) -> bytes:
    """Describes a contiguous matrix to the copy engine."""
    space = (ctypes.c_char * (2 * TENSOR_MAP_BYTES))()
    start = -ctypes.addressof(space) % TENSOR_MAP_BYTES
    sizes, strides = struct.pack("2Q", shape[1], shape[0]), struct.pack("Q", shape[1] * layout.item_bytes)
    tile, steps = struct.pack("2I", *layout.tile[::-1]), struct.pack("2I", 1, 1)
    matrix = (layout.kind, 2, c_void_p(address), sizes, strides)
    tiles = (tile, steps, 0, layout.swizzle, _PROMOTE_TO_128_BYTES, 0)
    _check(_driver().cuTensorMapEncodeTiled(byref(space, start), *matrix, *tiles))
    return space.raw[start : start + TENSOR_MAP_BYTES]
