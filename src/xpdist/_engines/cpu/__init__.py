"""The fused CPU engine: formulas compiled to SIMD kernels, which run on a pool of threads."""

from functools import cache

from xpdist._engines.base import Engine


@cache
def load() -> Engine | str:
    """The engine, or the reason why it cannot run here."""
    try:
        from xpdist._llvm.machine import host
    except (ImportError, OSError) as error:
        return f"llvmlite, which compiles the CPU kernels, cannot be loaded ({error})"
    from xpdist._engines.cpu.engine import CpuEngine

    machine = host()
    return machine if isinstance(machine, str) else CpuEngine(machine)
