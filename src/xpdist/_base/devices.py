"""Finding a library that can reach a device named in words, such as "cuda"."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys

import numpy as np

from xpdist._base.arrays import Device, Namespace, library


def find_gpu(index: int | None = None, prefer: Namespace = np) -> tuple[Namespace, Device] | None:
    """A namespace and its device for a GPU, by default the current one. An imported library goes first."""
    names = sorted(("torch", "cupy"), key=lambda name: (name != library(prefer), name not in sys.modules))
    for name in names:
        if (sys.modules[name] if name in sys.modules else importlib.util.find_spec(name)) is None:
            continue
        module = importlib.import_module(name)
        if not module.cuda.is_available():
            continue
        xp = importlib.import_module(f"array_api_compat.{name}")
        if name == "torch" and (index or 0) < module.cuda.device_count():
            return xp, module.device("cuda", module.cuda.current_device() if index is None else index)
        if name == "cupy" and (index or 0) < module.cuda.runtime.getDeviceCount():
            return xp, module.cuda.Device(index)
    return None


def device_name(device: object) -> str:
    if not re.fullmatch(r"cpu|auto|cuda(:\d+)?", str(device)):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'auto', not {device!r}")
    return str(device)


def find_device(name: str, prefer: Namespace = np) -> tuple[Namespace, Device]:
    """The namespace and device for "cpu", "cuda", "cuda:N" or "auto"."""
    kind, _, index = device_name(name).partition(":")
    found = None if kind == "cpu" else find_gpu(int(index) if index else None, prefer)
    if found is None and name.startswith("cuda"):
        raise ValueError(
            f"device={name!r} needs that GPU, and torch or CuPy built for CUDA; none was found. "
            "device='auto' falls back to the CPU."
        )
    return found or (np, "cpu")
