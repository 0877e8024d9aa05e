"""The fused GPU engine. docs/gpu-engine.md explains how its parts fit together."""

from __future__ import annotations

import sys
from functools import cache

from xpdist._base.arrays import Device, Namespace, library
from xpdist._engines.base import Engine


def load(xp: Namespace, device: Device) -> Engine | str:
    """The engine for that library and device, or the reason why it cannot run here."""
    name = library(xp)
    return _load(name, device.id if name == "cupy" else device.index)


@cache
def _load(name: str, index: int | None) -> Engine | str:
    # ROCm's builds call their devices "cuda" too.
    module = sys.modules[name]
    if module.cuda.runtime.is_hip if name == "cupy" else module.version.hip:
        return f"this {name} is built for AMD's ROCm, and the kernels run only on NVIDIA's GPUs"
    try:
        import triton
    except ImportError:
        return "Triton is not installed (pip install triton)"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"Triton {triton.__version__} is older than 3.6"
    from xpdist._engines.gpu import devices
    from xpdist._engines.gpu.engine import GpuEngine

    found = devices.find(name, index)
    return found if isinstance(found, str) else GpuEngine(found)
