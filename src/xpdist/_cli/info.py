"""List the array libraries that are installed, and the engine that each would run on."""

from __future__ import annotations

import argparse
import importlib
import platform
from collections.abc import Iterator

import numpy as np

import xpdist as xd
from xpdist._base.arrays import Array, Device, Namespace, library
from xpdist._base.options import usable_cores

LIBRARIES = (
    "numpy",
    "torch",
    "cupy",
    "llvmlite",
    "triton",
    "scipy",
    "sklearn",
    "dask",
    "matplotlib",
    "duckdb",
    "pyarrow",
)


def gpu_name(xp: Namespace, device: Device) -> str:
    cuda = importlib.import_module(library(xp)).cuda
    if library(xp) == "torch":
        return cuda.get_device_name(device)
    return cuda.runtime.getDeviceProperties(device.id)["name"].decode()


def _backends(installed: set[str]) -> Iterator[tuple[str, Array]]:
    """Each place where rows can be, with a row that is there."""
    yield "numpy", np.ones((1, 1), np.float32)
    if "torch" in installed:
        torch = importlib.import_module("torch")
        yield "torch on the CPU", torch.ones(1, 1)
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            device = f"cuda:{index}"
            yield f"torch on {device} ({gpu_name(torch, index)})", torch.ones(1, 1, device=device)
    if "cupy" in installed:
        cupy = importlib.import_module("cupy")
        for index in range(cupy.cuda.runtime.getDeviceCount() if cupy.cuda.is_available() else 0):
            with cupy.cuda.Device(index) as device:
                yield f"cupy on cuda:{index} ({gpu_name(cupy, device)})", cupy.ones((1, 1), "float32")


def run(args: argparse.Namespace) -> int:
    print(f"xpdist {xd.__version__}, Python {platform.python_version()}, {platform.platform(terse=True)}")
    print(f"{usable_cores()} CPU cores ({platform.machine()})\n\nLibraries")
    installed = set()
    for name in LIBRARIES:
        try:
            state = importlib.import_module(name).__version__
            installed.add(name)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == name
            state = "not installed" if absent else " ".join(["cannot be imported:", *str(error).split()])
        print(f"  {name:<12}{state}")
    print("\nBackends")
    backends = dict(_backends(installed))
    for place, row in backends.items():
        engine, reason, *_ = xd.explain(row)
        verdict = f"portable engine, as {reason}" if engine == "portable" else f"fused {engine} engine"
        print(f"  {place}: {verdict}")
    if not any("cuda" in place for place in backends):
        print("  No GPU was found. Using one needs torch built for CUDA, or CuPy.")
    return 0
