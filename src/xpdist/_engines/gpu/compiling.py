"""Compiling a Triton kernel for the types of its arguments. It needs no GPU.

======================== =====================================================================
Argument                 What the kernel receives
======================== =====================================================================
array                    a pointer, known to be aligned if it is a multiple of 16, or to compact rows
int                      int32 up to 2**30, else int64. Its value compiles nothing
float                    the bits of a float64, for `common.real` to read
None                     None, known when compiling
tuple, NamedTuple        the same, of arguments
`TmaMatrix`              a tensor descriptor
======================== =====================================================================
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeAlias

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xpdist._base.arrays import Array, dtype_name
from xpdist._base.large_stack import on_large_stack
from xpdist._engines.gpu.cuda import TENSOR_MAP_BYTES

Kernel: TypeAlias = Any
ArgumentType: TypeAlias = Any
"""None, a type of Triton's, ("pointer", dtype, alignment), ("tiles", dtype, shape) or (tuple type, types)."""
Path: TypeAlias = tuple[int, ...]

# Triton's names for dtypes. Booleans are read as bytes.
_TYPES = {"bool": "u8", "uint8": "u8", "int8": "i8", "int32": "i32", "int64": "i64", "longlong": "i64"}
_TYPES |= {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_FORMATS = {"i32": ["i"], "i64": ["q"], "float": ["d"], "pointer": ["Q"]}
_FORMATS["tiles"] = [f"{TENSOR_MAP_BYTES}s", "i", "i", "q", "q"]
_COMPILING = threading.Lock()


@dataclass(frozen=True)
class TmaMatrix:
    """A contiguous matrix that the tensor memory accelerator (TMA) moves in tiles of one shape."""

    array: Array
    shape: tuple[int, int]
    tile: tuple[int, int]


def _leaves(kinds: Sequence[ArgumentType], path: Path = ()) -> Iterator[tuple[Path, ArgumentType]]:
    for position, kind in enumerate(kinds):
        if isinstance(kind, tuple) and isinstance(kind[0], type):
            yield from _leaves(kind[1], (*path, position))
        else:
            yield (*path, position), kind


def _type_of(kind: ArgumentType) -> Any:
    if not isinstance(kind, tuple):
        return {None: "constexpr", "float": "i64"}.get(kind, kind)
    if kind[0] == "pointer":
        return "*" + _TYPES[dtype_name(kind[1])]
    if kind[0] == "tiles":
        return f"tensordesc<{_TYPES[dtype_name(kind[1])]}{list(kind[2])}>"
    members = map(_type_of, kind[1])
    return tuple(members) if kind[0] is tuple else kind[0](*members)


def formats(kinds: Sequence[ArgumentType]) -> list[str]:
    """The `struct` format of each value that the compiled kernel takes."""
    names = (kind[0] if isinstance(kind, tuple) else kind for _, kind in _leaves(kinds) if kind is not None)
    return [each for name in names for each in _FORMATS[name]]


def _constant(value: Any) -> Any:
    """The fields of a dataclass must be marked as constants one by one."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: tl.constexpr(field) for name, field in vars(value).items()})
    return value


def compile_kernel(
    kernel: Kernel, kinds: Sequence[ArgumentType], settings: Mapping[str, Any], capability: int
) -> Any:
    """`settings` holds the kernel's constants, which follow its other arguments, and Triton's options."""
    constants = {name: _constant(settings[name]) for name in kernel.arg_names[len(kinds) :]}
    signature = dict(zip(kernel.arg_names, map(_type_of, kinds), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    leaves = dict(_leaves(kinds))
    absent = {path: tl.constexpr(None) for path, kind in leaves.items() if kind is None}
    aligned = {
        path: [["tt.divisibility", kind[2]]]
        for path, kind in leaves.items()
        if isinstance(kind, tuple) and kind[0] == "pointer" and kind[2] > 1
    }
    options = {name: value for name, value in settings.items() if name not in constants}
    # Fusing a * s - b * s would round one product and not the other, so equal rows would not give 0.
    options |= {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    source = ASTSource(kernel, signature, constants | absent, aligned)

    def compile_alone() -> Any:
        # With its target given, Triton calls no driver, so this thread needs no CUDA context.
        with _COMPILING:
            return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)

    return on_large_stack(compile_alone)
