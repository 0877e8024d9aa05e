"""The `backend` fixture, which runs a test on every array library and engine that is asked for.

XPDIST_BACKENDS names them, separated by commas, and one that is named but missing fails the run.
By default all that are installed run, except the Triton interpreter, which needs a process of its own.
"""

import os
import signal

import pytest
from support.backends import BACKENDS, selected

from xpdist._base.cache import CACHE

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "triton-interpreter" in os.environ.get("XPDIST_BACKENDS", ""):
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_report_header():
    running = selected()
    absent = [
        f"{name} ({reason})"
        for name, b in BACKENDS.items()
        if name not in running and (reason := b.missing())
    ]
    return [f"xpdist backends: {', '.join(running)}", f"not available: {', '.join(absent) or 'none'}"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "backend" in item.fixturenames:
            item.add_marker("backend")


@pytest.fixture(autouse=True)
def _forget_recent_calls():
    """Tests swap engines, which nothing in the key of a remembered call can show."""
    CACHE.clear()


@pytest.fixture(params=selected())
def backend(request, monkeypatch):
    chosen = BACKENDS[request.param]
    if reason := chosen.missing():
        pytest.fail(f"backend {chosen.name} was asked for, but {reason}")
    for marker in request.node.iter_markers("skip_backends"):
        if chosen.name in marker.args or chosen.library in marker.args:
            pytest.skip(marker.kwargs["reason"])
    if request.node.callspec.params.get("dtype") == "float64":
        chosen.require_float64()
    if chosen.name == "triton-interpreter":
        from support.interpreter import take_turn

        take_turn(monkeypatch, request.node)
    with chosen.active(monkeypatch):
        yield chosen


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param
