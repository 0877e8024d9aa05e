"""Steering the GPU engine onto the kernels that it would keep for large inputs, and seeing its launches."""

import contextlib

import pytest

import xpdist as xd

PLANS = {
    "unpacked": {"kernel": "unpacked"},
    "simt": {"kernel": "tiles", "tensor_cores": False, "prefilter": None},
    "tensor cores": {"kernel": "tiles", "tensor_cores": True, "prefilter": "float16"},
}


@pytest.fixture
def force():
    """Sets one of `PLANS` for the rest of the test. A measure that cannot follow it takes other tiles."""
    with contextlib.ExitStack() as stack:
        yield lambda name, **fields: stack.enter_context(xd.config(plan=PLANS[name] | fields))


@pytest.fixture
def kernels(monkeypatch):
    """The name of each kernel that is launched. Launches are not captured, as replays would not show here."""
    from xpdist._engines.gpu.launcher import Launcher

    names, launch = [], Launcher.launch

    def recording(self, kernel, *args, **settings):
        names.append(kernel.fn.__name__)
        launch(self, kernel, *args, **settings)

    monkeypatch.setattr(Launcher, "launch", recording)
    monkeypatch.setattr(Launcher, "captured", lambda self, key, arrays, launch: launch())
    return names
