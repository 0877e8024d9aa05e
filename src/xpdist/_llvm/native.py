"""Compiles the text from a `Builder` into a callable `Kernel`, and provides addresses and scratch for it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from llvmlite import binding as llvm

from xpdist._base.forking import held_across_forks
from xpdist._base.large_stack import on_large_stack
from xpdist._llvm.machine import Machine

P = ParamSpec("P")
T = TypeVar("T")

# Each kernel function keeps at most this many variants, so the code of discarded custom measures is freed.
KEPT_KERNELS = 192
CACHE_LINE = 64

_COMPILING = held_across_forks(threading.RLock())


def cached(build: Callable[P, T]) -> Callable[P, T]:
    """Caches the kernels that `build` compiles. Threads that ask for the same one wait for the first."""
    remembered = lru_cache(maxsize=KEPT_KERNELS)(build)

    def locked(*arguments: Any) -> T:
        with _COMPILING:
            return remembered(*arguments)

    @lru_cache(maxsize=KEPT_KERNELS)
    def compiled(*arguments: Any) -> T:
        return on_large_stack(lambda: locked(*arguments))

    return cast(Callable[P, T], compiled)


class Kernel:
    """A native function of addresses and integers. It runs without the GIL. This object owns its code."""

    def __init__(
        self,
        machine: Machine,
        name: str,
        source: str,
        argument_types: Sequence[Any],
        callees: Sequence[Kernel],
        optimised: bool = True,
    ) -> None:
        self.argument_types, self._callees = argument_types, callees
        with _COMPILING:
            target = machine.target(optimised=optimised)
            module = llvm.parse_assembly(source)
            module.triple, module.data_layout = machine.triple, str(target.target_data)
            module.verify()
            _optimise(module, target)
            self._code = llvm.create_mcjit_compiler(module, target)
            self._code.finalize_object()
            self.address = int(self._code.get_function_address(name))
        self.run: Callable[..., int] = ctypes.CFUNCTYPE(ctypes.c_int64, *argument_types)(self.address)
        self.run.code = self._code, callees  # type: ignore[attr-defined]


def _optimise(module: llvm.ModuleRef, target: llvm.TargetMachine) -> None:
    """Kernels are vectorised and unrolled as they are written, so a few quick passes are all they need."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))


_word_at, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address(array: np.ndarray[Any, Any]) -> int:
    # This is what NumPy's C macro `PyArray_DATA` reads, in a tenth of the time of `array.ctypes`.
    return _word_at(id(array) + _HEADER).value


class Scratch:
    """Uninitialised memory whose `parts` are cache-aligned addresses, valid while this object lives."""

    def __init__(self, *sizes: int) -> None:
        self._memory = np.empty(sum(sizes) + CACHE_LINE * (len(sizes) + 1), np.uint8)
        self.parts: list[int] = []
        place = address(self._memory)
        for size in sizes:
            place += -place % CACHE_LINE
            self.parts.append(place)
            place += size
