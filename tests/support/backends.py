"""An array library, a device and an engine to run the suite on."""

import contextlib
import importlib
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import xpdist as xd
from xpdist._base import arrays as _arrays
from xpdist._engines import choice


@dataclass(frozen=True)
class Backend:
    name: str
    library: str
    engine: str
    """The engine that must run, so that a silent fallback fails the suite."""
    device_name: str = "cpu"
    has_float64: bool = True

    @property
    def xp(self):
        if self.library == "jax":
            return importlib.import_module("jax.numpy")
        wrapped = self.library in ("torch", "cupy")
        return importlib.import_module(f"array_api_compat.{self.library}" if wrapped else self.library)

    @property
    def device(self):
        if self.library == "array_api_strict":
            return self.xp.Device(self.device_name)
        if self.library == "jax":
            return importlib.import_module("jax").devices("cpu")[0]
        if self.library == "cupy":
            return self.xp.cuda.Device(0)
        return self.xp.device(self.device_name) if self.library == "torch" else "cpu"

    def missing(self):
        for module in (self.library, *(["triton"] if self.engine == "gpu" else [])):
            if importlib.util.find_spec(module) is None:
                return f"{module} is not installed"
        if (
            self.device_name.startswith("cuda")
            and not importlib.import_module(self.library).cuda.is_available()
        ):
            return "there is no GPU"
        return None

    @contextlib.contextmanager
    def active(self, monkeypatch):
        if self.name == "triton-interpreter":
            from support.interpreter import ENGINE

            # Tests compute their expected values on NumPy arrays, which keep the CPU's engine.
            usual = choice.fused_engine
            monkeypatch.setattr(
                choice, "fused_engine", lambda xp, device: usual(xp, device) if xp is np else ENGINE
            )
        types = contextlib.nullcontext()
        if self.library == "jax":
            types = importlib.import_module("jax").enable_x64(self.has_float64)
        with types, xd.config(engine="portable" if self.engine == "portable" else "auto"):
            assert xd.explain(self.asarray([[1.0]], "float32")).engine == self.engine
            yield

    def require_float64(self):
        if not self.has_float64:
            pytest.skip("the test needs float64")

    def asarray(self, values, dtype=None):
        """Host values, or `Bits`, in this library and on this device."""
        if isinstance(values, xd.Bits):
            return values.like(self.asarray(values.packed))
        values = np.asarray(values, dtype=dtype)
        if values.dtype == np.float64:
            self.require_float64()
        return _arrays.to_library(values, self.xp, self.device)

    def numpy(self, result):
        """A result on the host, having checked that it came back in this library and on this device."""
        if isinstance(result, tuple):
            return type(result)(*map(self.numpy, result))
        assert _arrays.namespace(result) is self.xp
        assert _arrays.device_of(result) == self.device
        return _arrays.to_numpy(result)


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("numpy", "numpy", "cpu"),
        Backend("numpy-portable", "numpy", "portable"),
        Backend("strict", "array_api_strict", "portable", "CPU_DEVICE"),
        Backend("strict-device1", "array_api_strict", "portable", "device1"),
        Backend("strict-no-float64", "array_api_strict", "cpu", "no_float64", has_float64=False),
        Backend("jax", "jax", "cpu"),
        Backend("torch", "torch", "cpu"),
        Backend("torch-portable", "torch", "portable"),
        Backend("triton-interpreter", "torch", "gpu"),
        Backend("torch-cuda", "torch", "gpu", "cuda:0"),
        Backend("torch-cuda-portable", "torch", "portable", "cuda:0"),
        Backend("cupy", "cupy", "gpu", "cuda:0"),
        Backend("cupy-portable", "cupy", "portable", "cuda:0"),
    )
}


def selected():
    if named := os.environ.get("XPDIST_BACKENDS"):
        return named.split(",")
    return [name for name, b in BACKENDS.items() if name != "triton-interpreter" and not b.missing()]


def reference_data(*parts):
    """A path among the reference values from R and RDKit, which are kept beside the project."""
    default = Path(__file__).resolve().parents[3] / "shared" / "reference"
    path = Path(os.environ.get("XPDIST_REFERENCE", default)).joinpath(*parts)
    if not path.exists():
        pytest.skip(f"the reference values are absent: {'/'.join(parts)}")
    return path
