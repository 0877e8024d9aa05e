"""The fused CPU engine: formulas compiled to SIMD kernels. docs/cpu-engine.md explains its parts."""

from xpdist import _llvm
from xpdist._engines.base import Engine


def load() -> Engine | str:
    """The engine, or the reason why it cannot run here."""
    if isinstance(machine := _llvm.load(), str):
        return machine
    from xpdist._engines.cpu.engine import engine_for

    return engine_for(machine)
