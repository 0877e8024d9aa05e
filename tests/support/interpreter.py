"""The GPU engine on Triton's interpreter, which runs kernels with NumPy on torch tensors in host memory."""

import struct
import threading
import warnings
import zlib

import numpy as np
from triton.tools.tensor_descriptor import TensorDescriptor

from support.quick_interpreter import quicken
from xpdist._engines.gpu.compiling import TmaMatrix
from xpdist._engines.gpu.devices import TorchGpu
from xpdist._engines.gpu.engine import GpuEngine


class Interpreter(TorchGpu):
    def __init__(self):
        self.device, self.capability, self.processors = "cpu", 90, 1
        # The interpreter keeps the running program's number in a global.
        self._running = threading.Lock()

    def stream(self):
        return 0

    def wait(self, stream):
        """Launches have finished by the time that they return."""

    def launch(self, stream, kernel, programs, args, settings):
        with self._running, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            kernel[(programs,)](*map(_converted, args), **settings)


def _converted(arg):
    if isinstance(arg, TmaMatrix):
        return TensorDescriptor(arg.array, list(arg.shape), [arg.shape[1], 1], list(arg.tile))
    if isinstance(arg, tuple):
        members = map(_converted, arg)
        return tuple(members) if type(arg) is tuple else type(arg)(*members)
    return struct.unpack("q", struct.pack("d", arg))[0] if isinstance(arg, float) else arg


def take_turn(monkeypatch, test):
    """Passes for one generation of GPU, which the test's name settles. Half of the tests get Hopper."""
    # The GPU's own tests ask for tensor cores of every dtype, which only Ampere has besides.
    turns = (90, 80) if test.path.parent.name == "gpu" else (90, 75, 90, 120, 90, 80)
    monkeypatch.setattr(ENGINE.gpu, "capability", turns[zlib.crc32(test.name.encode()) % len(turns)])


quicken()
ENGINE = GpuEngine(Interpreter())
