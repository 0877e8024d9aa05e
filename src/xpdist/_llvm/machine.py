"""Describes the processor that kernels are compiled for: its vector width, registers and instructions."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module

from llvmlite import binding as llvm

ARCHITECTURES = ("x86_64", "aarch64", "arm64")
# The names of the vector instruction sets that came after AVX2 start with one of these.
BEYOND_AVX2 = ("amx", "avx10", "avx512", "avxifma", "avxneconvert", "avxvnni", "evex512", "gfni")
LLVM_VERSION: int = llvm.llvm_version_info[0]


@dataclass(frozen=True, eq=False)
class Machine:
    triple: str
    cpu: str
    features: frozenset[str]
    """The instruction sets that may be used, as LLVM names them."""
    lacking: frozenset[str] = frozenset()
    """The instruction sets that must not be used, even if `cpu` usually has them."""

    @cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @cached_property
    def vector_bytes(self) -> int:
        if self.features >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}:
            return 64
        return 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    @property
    def masks_loads(self) -> bool:
        """Whether one instruction loads or stores just some lanes."""
        return self.vector_bytes >= 32

    @property
    def counts_bits(self) -> bool:
        """Whether one instruction counts the bits of a vector."""
        return not self.is_x86 or "avx512vpopcntdq" in self.features

    @property
    def dots_bytes(self) -> bool:
        """Whether one instruction adds four products of bytes to each lane."""
        vnni = "avx512vnni" if self.vector_bytes == 64 else "avxvnni"
        return (vnni if self.is_x86 else "dotprod") in self.features

    def target(self, *, optimised: bool = True) -> llvm.TargetMachine:
        flags = [f"+{name}" for name in sorted(self.features)] + [f"-{name}" for name in sorted(self.lacking)]
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, ",".join(flags), opt=2 if optimised else 0, jit=True)


def _is_limited_to_avx2() -> bool:
    limit = os.environ.get("XPDIST_INSTRUCTION_SET", "")
    if limit.lower() not in ("", "avx2"):
        raise ValueError(f"XPDIST_INSTRUCTION_SET is {limit!r}; set it to avx2, or unset it")
    return bool(limit)


@cache
def host() -> Machine | str:
    """Returns this processor, or the reason why there are no kernels for it."""
    triple = llvm.get_process_triple()
    if not triple.startswith(ARCHITECTURES):
        return f"the CPU kernels are for x86-64 and 64-bit ARM, not {triple}"
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system does not let a process run the code that it compiles"
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        features = {}
    if not triple.startswith("x86_64"):
        # LLVM does not report the dot-product instructions, whereas NumPy asks each operating system.
        reported = getattr(import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
        features["dotprod"] = reported.get("ASIMDDP", False)
    if _is_limited_to_avx2():
        features |= {name: False for name in features if name.startswith(BEYOND_AVX2)}
    present = frozenset(name for name, found in features.items() if found)
    return Machine(triple, llvm.get_host_cpu_name(), present, frozenset(features) - present)
