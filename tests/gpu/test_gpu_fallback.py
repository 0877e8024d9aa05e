"""A GPU that cannot run the kernels gets the portable engine, with a reason of one line."""

import os
import sys
from types import SimpleNamespace

import pytest

from xpdist._engines import gpu

pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET"):
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from xpdist._engines.gpu import cuda, devices


@pytest.fixture
def load(monkeypatch):
    """Loads the engine for a pretended library and driver. The trial kernel is really compiled."""

    def loading(capability, library="cupy", hip=None, function=lambda context, binary, *_: binary):
        runtime = SimpleNamespace(runtime=SimpleNamespace(is_hip=bool(hip)))
        monkeypatch.setitem(
            sys.modules, library, SimpleNamespace(cuda=runtime, version=SimpleNamespace(hip=hip))
        )
        monkeypatch.setattr(
            cuda, "Context", lambda index: SimpleNamespace(capability=capability, processors=40)
        )
        monkeypatch.setattr(cuda, "Function", function)
        return gpu._load.__wrapped__(library, 0)

    return loading


def test_turing_is_the_oldest_with_kernels(load):
    assert load(75).name == "gpu"
    assert load(70) == "the GPU has compute capability 7.0, and the kernels need 7.5"


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_rocm(load, library):
    assert load(90, library, hip="6.4").startswith(f"this {library} is built for AMD's ROCm")


def test_a_trial_kernel_that_does_not_load(load):
    def refuse(*_):
        raise RuntimeError("CUDA error 200: device kernel image is invalid")

    assert load(86, function=refuse) == (
        "a trial kernel could not be compiled and loaded for sm_86 "
        "(RuntimeError: CUDA error 200: device kernel image is invalid)"
    )


def test_a_trial_kernel_that_does_not_compile(load, monkeypatch):
    def refuse(*_):
        raise OSError("ptxas failed:\n" + "a line of its log\n" * 100)

    monkeypatch.setattr(devices, "compile_kernel", refuse)
    (line,) = load(130).splitlines()
    assert "sm_130 (OSError: ptxas failed: a line" in line
    assert len(line) < 400
