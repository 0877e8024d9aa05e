"""A GPU as one array library sees it: its arrays, its current stream, and launches on that stream."""

from __future__ import annotations

import math
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import Array, compact_name
from xpdist._engines.gpu import cuda
from xpdist._engines.gpu.compiling import ArgumentType, Kernel, TmaMatrix, compile_kernel, formats
from xpdist._engines.gpu.generations import TURING
from xpdist._engines.gpu.kernels.common import INTERPRETED, fill


class Launched(NamedTuple):
    """A launch that can be started again, and the arrays to which it points."""

    launch: cuda.Launch
    arrays: list[Array]


class Gpu(ABC):
    def __init__(self, context: cuda.Context) -> None:
        self.context, self.capability, self.processors = context, context.capability, context.processors
        self._functions: dict[Any, cuda.Function] = {}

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

    def wait(self, stream: int) -> None:
        self.context.wait(stream)

    def launch(
        self, stream: int, kernel: Kernel, programs: int, args: Sequence[Any], settings: Mapping[str, Any]
    ) -> Launched | None:
        """Queues `programs` instances of a kernel. compiling.py describes `args` and `settings`."""
        values: list[Any] = []
        function = self.loaded(kernel, self.flatten(args, values), settings)
        given = {position: each for position, each in enumerate(values) if not isinstance(each, int | float)}
        pointers = {at: each.shape if isinstance(each, TmaMatrix) else None for at, each in given.items()}
        arrays = [each.array if isinstance(each, TmaMatrix) else each for each in given.values()]
        launch = cuda.Launch(function, programs, values, pointers)
        with self.context:
            launch.point_at([*map(self.address, arrays)])
            launch.start(stream)
        return Launched(launch, arrays)

    def loaded(
        self, kernel: Kernel, kinds: Sequence[ArgumentType], settings: Mapping[str, Any]
    ) -> cuda.Function:
        if (function := self._functions.get(key := (kernel.fn, kinds, *settings.items()))) is None:
            compiled = compile_kernel(kernel, kinds, settings, self.capability)
            function = cuda.Function(self.context, compiled.asm["cubin"], compiled.metadata, formats(kinds))
            self._functions[key] = function
        return function

    def flatten(self, args: Sequence[Any], values: list[Any]) -> tuple[ArgumentType, ...]:
        """The types of `args`. What the kernel takes is appended to `values`, with arrays for addresses."""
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
                # Each thread must load as many compact features as it would floats, or their sum would round
                # differently. Such rows are aligned to that many, even where they are not to 16 bytes.
                aligned = math.gcd(self.address(arg), 16)
                kinds.append(
                    ("pointer", arg.dtype, aligned if aligned == 16 or compact_name(arg.dtype) else 1)
                )
                values.append(arg)
        return tuple(kinds)


class TorchGpu(Gpu):
    def __init__(self, context: cuda.Context) -> None:
        super().__init__(context)
        torch = sys.modules["torch"]
        self.device = torch.device("cuda", context.index)
        # The public call builds a Stream object, which takes as long as a launch.
        self._stream_of = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda index: torch.cuda.current_stream(index).cuda_stream
        )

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

    def stream(self) -> int:
        return self._stream_of(self.context.index)


class CupyGpu(Gpu):
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        cupy = sys.modules["cupy"]
        if cupy.cuda.runtime.getDevice() == self.context.index:
            return cupy.ndarray(shape, dtype)
        with cupy.cuda.Device(self.context.index):
            return cupy.ndarray(shape, dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)

    def stream(self) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(self.context.index).ptr


def find(library: str, index: int | None) -> Gpu | str:
    """That GPU for that library's arrays, or the reason why kernels cannot run on it."""
    if index is None:
        return "the rows are not on a GPU"
    if INTERPRETED:
        return "TRITON_INTERPRET is set, so Triton compiles nothing"
    try:
        context = cuda.Context(index)
    except (OSError, RuntimeError) as error:
        return f"NVIDIA's driver could not be used ({error})"
    if context.capability < TURING:
        return f"the GPU has compute capability {context.capability / 10}, and the kernels need {TURING / 10}"
    gpu = (TorchGpu if library == "torch" else CupyGpu)(context)
    try:
        gpu.loaded(fill, (("pointer", np.dtype("int32"), 16), "i32", "i32"), {"BLOCK": 1024})
    # Triton, its assembler and the driver each have errors of their own, as for a GPU newer than they are.
    except Exception as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        return f"a trial kernel could not be compiled and loaded for sm_{context.capability} ({cause})"
    return gpu
