"""Where the cases run, and at what size."""

from __future__ import annotations

import contextlib
import gc
import importlib
import math
import platform
import sys
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import xpdist as xd
from xpdist._base.options import usable_cores
from xpdist._llvm.machine import host

FEWEST_ROWS = 40


@dataclass(frozen=True)
class Bench:
    device: str = "cpu"
    """"cpu" for NumPy arrays, "cuda" for torch tensors on a GPU, or "cupy"."""
    scale: float = 1.0
    dry_run: bool = False
    """Whether tensors on the CPU stand in for a GPU's arrays."""
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closed after each case."""

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu" and not self.dry_run

    @property
    def threads(self) -> int:
        return usable_cores()

    def rows(self, count: int) -> int:
        return max(math.ceil(count * self.scale), min(count, FEWEST_ROWS))

    def place(self, rows: Any) -> Any:
        """Host rows as xpdist is to be given them."""
        if rows is None or self.device == "cpu":
            return rows
        if isinstance(rows, xd.Bits):
            return rows.like(self.place(rows.packed))
        if self.device == "cupy" and self.on_gpu:
            return importlib.import_module("cupy").asarray(rows)
        return self.tensor(rows)

    def tensor(self, rows: np.ndarray) -> Any:
        return importlib.import_module("torch").as_tensor(rows, device="cuda" if self.on_gpu else "cpu")

    def synchronise(self) -> None:
        if self.on_gpu and self.device == "cupy":
            importlib.import_module("cupy").cuda.Device().synchronize()
        elif self.on_gpu:
            importlib.import_module("torch").cuda.synchronize()

    def release(self) -> None:
        """Ends what the last case started, and hands its memory back."""
        self.cleanup.close()
        if self.on_gpu:
            gc.collect()
            if "torch" in sys.modules:
                sys.modules["torch"].cuda.empty_cache()
            if "cupy" in sys.modules:
                sys.modules["cupy"].get_default_memory_pool().free_all_blocks()

    def peak_bytes(self, call: Callable[[], Any]) -> int:
        """The most memory that `call` holds at once, its result included."""
        if self.on_gpu and self.device == "cupy":
            cuda = importlib.import_module("cupy").cuda
            pool = cuda.MemoryPool()
            with cuda.using_allocator(pool.malloc):
                call()
            return pool.total_bytes()
        if self.on_gpu:
            cuda = importlib.import_module("torch").cuda
            cuda.reset_peak_memory_stats()
            before = cuda.memory_allocated()
            call()
            return cuda.max_memory_allocated() - before
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def instruction_set(self) -> str | None:
        """The widest one that the CPU kernels use here. VNNI multiplies the int8 codes of a search."""
        if self.on_gpu or isinstance(machine := host(), str):
            return None
        if not machine.is_x86:
            return "NEON"
        name = {64: "AVX-512", 32: "AVX2", 16: "SSE"}[machine.vector_bytes]
        return f"{name} VNNI" if machine.dots_bytes else name

    def hardware(self) -> str:
        if self.on_gpu and self.device == "cupy":
            return importlib.import_module("cupy").cuda.runtime.getDeviceProperties(0)["name"].decode()
        if self.on_gpu:
            return importlib.import_module("torch").cuda.get_device_name()
        described = Path("/proc/cpuinfo")
        lines = described.read_text().splitlines() if described.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        return f"{self.threads} cores of {names[0] if names else platform.processor() or platform.machine()}"
