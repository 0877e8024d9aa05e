"""Refusing a result that cannot fit in memory, before the work is done."""

from __future__ import annotations

from xpdist._base.arrays import Device, Namespace, free_memory, is_cuda

# Asking how much memory is free costs more than a small call does.
ALWAYS_FITS = 2**28


def always_fits(xp: Namespace, device: Device) -> int:
    # A GPU fills more memory in the time that it takes to ask, and its allocator refuses cleanly.
    return 8 * ALWAYS_FITS if is_cuda(xp, device) else ALWAYS_FITS


def size_text(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def check_fits(xp: Namespace, device: Device, size: float, result: str, way_out: str) -> None:
    if size > always_fits(xp, device) and size > (free := free_memory(xp, device, size)):
        raise ValueError(f"{result} would take {size_text(size)}, and {size_text(free)} is free. {way_out}")
