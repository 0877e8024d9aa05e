"""Writing SIMD functions in Python, compiling them with LLVM, and running them on a thread pool.

Importing this package loads no compiler. Its other modules do.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from xpdist._base.arrays import Array, device_of, in_transform, is_host, namespace, tracks_gradient

if TYPE_CHECKING:
    from xpdist._llvm.machine import Machine


@cache
def load() -> Machine | str:
    """The processor to compile for, or the reason why nothing can be compiled here."""
    try:
        from xpdist._llvm.machine import host
    except (ImportError, OSError) as error:
        return f"llvmlite, which compiles the CPU kernels, cannot be loaded ({error})"
    return host()


def machine_for(array: Array, engine: str) -> Machine | None:
    """The processor whose kernels may read `array` through a NumPy view under the `engine` option, if any."""
    if engine == "portable" or not is_host(namespace(array), device_of(array)):
        return None
    if tracks_gradient(array) or (hasattr(array, "requires_grad") and in_transform()):
        return None
    return None if isinstance(machine := load(), str) else machine
