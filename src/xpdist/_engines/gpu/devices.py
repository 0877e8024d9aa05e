"""A GPU as one array library sees it: its arrays, its current stream, and launches on that stream."""

from __future__ import annotations

import struct
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.gpu import cuda
from xpdist._engines.gpu.compiling import ArgumentType, Kernel, TmaMatrix, compile_kernel, formats
from xpdist._engines.gpu.kernels.common import INTERPRETED

OLDEST_CAPABILITY = 80


class Launched(NamedTuple):
    """A launch that can be started again, and the arrays to which it points."""

    launch: cuda.Launch
    arrays: list[Array]


class Gpu(ABC):
    """Runs kernels on the arrays of one library."""

    capability: int
    processors: int

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        """`empty`, for many arrays alike."""
        return partial(self.empty, shape, dtype)

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def strides(self, array: Array) -> tuple[int, ...]:
        """In elements."""

    @abstractmethod
    def stream(self) -> int:
        """The stream that the library would use now, in this thread."""

    @abstractmethod
    def wait(self, stream: int) -> None: ...

    @abstractmethod
    def launch(
        self, stream: int, kernel: Kernel, programs: int, args: Sequence[Any], settings: Mapping[str, Any]
    ) -> Launched | None:
        """Queues `programs` instances of a kernel. `compiling` describes `args` and `settings`."""

    def flatten(self, args: Sequence[Any], values: list[Any]) -> tuple[ArgumentType, ...]:
        """The kinds of `args`. What the kernel takes is appended to `values`, with arrays for addresses."""
        kinds: list[ArgumentType] = []
        for arg in args:
            if arg is None:
                kinds.append(None)
            elif isinstance(arg, int):
                kinds.append("i32" if -(2**30) <= arg <= 2**30 else "i64")
                values.append(arg)
            elif isinstance(arg, tuple):
                kinds.append((type(arg), self.flatten(arg, values)))
            elif isinstance(arg, float):
                kinds.append("float")
                values.append(arg)
            elif isinstance(arg, TmaMatrix):
                kinds.append(("tiles", arg.array.dtype, arg.tile))
                values += (arg, *arg.shape, arg.shape[1], 1)
            else:
                kinds.append(("pointer", arg.dtype, self.address(arg) % 16 == 0))
                values.append(arg)
        return tuple(kinds)


class TorchArrays(Gpu):
    device: Any

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        torch = sys.modules["torch"]
        return partial(torch.empty, *shape, dtype=getattr(torch, dtype), device=self.device)

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def strides(self, array: Array) -> tuple[int, ...]:
        return array.stride()


class CudaGpu(Gpu):
    def __init__(self, context: cuda.Context) -> None:
        self.context, self.capability, self.processors = context, context.capability, context.processors
        self._functions: dict[Any, cuda.Function] = {}

    def wait(self, stream: int) -> None:
        self.context.wait(stream)

    def launch(
        self, stream: int, kernel: Kernel, programs: int, args: Sequence[Any], settings: Mapping[str, Any]
    ) -> Launched:
        values: list[Any] = []
        kinds = self.flatten(args, values)
        if (function := self._functions.get(key := (kernel.fn, kinds, *settings.items()))) is None:
            compiled = compile_kernel(kernel, kinds, settings, self.capability)
            function = cuda.Function(self.context, compiled.asm["cubin"], compiled.metadata, formats(kinds))
            self._functions[key] = function
        given = {position: each for position, each in enumerate(values) if not isinstance(each, int | float)}
        pointers = {at: each.shape if isinstance(each, TmaMatrix) else None for at, each in given.items()}
        arrays = [each.array if isinstance(each, TmaMatrix) else each for each in given.values()]
        launch = cuda.Launch(function, programs, values, pointers)
        with self.context:
            launch.point_at([*map(self.address, arrays)])
            launch.start(stream)
        return Launched(launch, arrays)


class TorchGpu(TorchArrays, CudaGpu):
    def __init__(self, context: cuda.Context, index: int) -> None:
        super().__init__(context)
        torch = sys.modules["torch"]
        self.device, self._index = torch.device("cuda", index), index
        # The public call builds a Stream object, which takes as long as a launch.
        self._stream_of = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda index: torch.cuda.current_stream(index).cuda_stream
        )

    def stream(self) -> int:
        return self._stream_of(self._index)


class CupyGpu(CudaGpu):
    def __init__(self, context: cuda.Context, index: int) -> None:
        super().__init__(context)
        self._cupy, self._index = sys.modules["cupy"], index

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        cupy = self._cupy
        if cupy.cuda.runtime.getDevice() == self._index:
            return cupy.ndarray(shape, dtype)
        with cupy.cuda.Device(self._index):
            return cupy.ndarray(shape, dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)

    def stream(self) -> int:
        return self._cupy.cuda.get_current_stream(self._index).ptr


class Interpreter(TorchArrays):
    """Triton's interpreter, which runs kernels with NumPy on torch tensors in host memory."""

    device, capability, processors = "cpu", OLDEST_CAPABILITY, 1
    # The interpreter keeps the running program's number in a global.
    _running = threading.Lock()

    def stream(self) -> int:
        return 0

    def wait(self, stream: int) -> None:
        """Launches have finished by the time that they return."""

    def launch(
        self, stream: int, kernel: Kernel, programs: int, args: Sequence[Any], settings: Mapping[str, Any]
    ) -> None:
        with self._running, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            kernel[(programs,)](*map(self._converted, args), **settings)

    def _converted(self, arg: Any) -> Any:
        if isinstance(arg, tuple):
            members = map(self._converted, arg)
            return tuple(members) if type(arg) is tuple else type(arg)(*members)
        return struct.unpack("q", struct.pack("d", arg))[0] if isinstance(arg, float) else arg


def find(library: str, index: int | None) -> Gpu | str:
    """That GPU for that library's arrays, or the reason why kernels cannot run on it."""
    if index is None:
        return Interpreter() if INTERPRETED else "the rows are not on a GPU"
    if INTERPRETED:
        return "TRITON_INTERPRET is set, so Triton compiles nothing"
    try:
        context = cuda.Context(index)
    except (OSError, RuntimeError) as error:
        return f"NVIDIA's driver could not be used ({error})"
    if context.capability < OLDEST_CAPABILITY:
        return f"the GPU has compute capability {context.capability / 10}, and the kernels need 8.0"
    return (TorchGpu if library == "torch" else CupyGpu)(context, index)
