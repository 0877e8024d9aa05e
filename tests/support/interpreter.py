"""The GPU engine on Triton's interpreter, which runs kernels with NumPy on torch tensors in host memory."""

import struct
import threading
import warnings

import numpy as np
from triton.tools.tensor_descriptor import TensorDescriptor

from support.quick_interpreter import quicken
from xpdist._engines.gpu.compiling import TmaMatrix
from xpdist._engines.gpu.devices import OLDEST_CAPABILITY, TorchGpu
from xpdist._engines.gpu.engine import GpuEngine


class Interpreter(TorchGpu):
    def __init__(self):
        self.device, self.capability, self.processors = "cpu", OLDEST_CAPABILITY, 1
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


quicken()
ENGINE = GpuEngine(Interpreter())
