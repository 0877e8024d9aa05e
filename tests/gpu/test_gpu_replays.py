"""Replays start what planning afresh would. A stand-in for the driver notes the launches."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np
import pytest
from support.gpu import force

import xpdist as xd
from xpdist._engines import choice

pytest.importorskip("triton")

from xpdist._base.cache import CACHE
from xpdist._engines.gpu import cuda, devices, engine, replays


def arguments_at(places):
    """All but the last few bytes of a launch's arguments, which lie one after another."""
    starts = ctypes.cast(places, ctypes.POINTER(ctypes.c_void_p))
    count = next(place for place in range(99) if starts[place] == starts[place + 1])
    return ctypes.string_at(starts[0], starts[count] - starts[0])


class Driver:
    def __init__(self):
        self.started = []

    def __getattr__(self, name):
        if name == "cuLaunchKernel":
            return lambda *given: self.started.append((given[1], arguments_at(given[-2])))
        return lambda *_: 0


class HostGpu(devices.CudaGpu):
    """Every result has the same address."""

    memory = np.zeros(2**16, "uint8")

    def empty(self, shape, dtype):
        return np.ndarray(shape, dtype, self.memory)

    def address(self, array):
        return array.ctypes.data

    def strides(self, array):
        return tuple(stride // array.itemsize for stride in array.strides)

    def stream(self):
        return 7


@pytest.fixture
def driver(monkeypatch):
    driver, metadata = Driver(), SimpleNamespace(num_warps=1, shared=0, name="kernel")
    compiled = SimpleNamespace(asm={"cubin": b""}, metadata=metadata)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(devices, "compile_kernel", lambda *_: compiled)
    monkeypatch.setattr(replays, "_RECORDINGS", {})
    driver.gpu = HostGpu(cuda.Context(0))
    monkeypatch.setattr(choice, "fused_engine", lambda xp, device: engine.GpuEngine(driver.gpu))
    return driver


CALLS = {
    "matrix": xd.cdist,
    "symmetric": lambda x, y: xd.cdist(x),
    "batches": lambda x, y: xd.cdist(x.reshape(2, -1, 3), y.reshape(2, -1, 3)),
    "condensed": lambda x, y: xd.pdist(x),
    "pairs": xd.paired,
}


def launches(driver, call, *arrays):
    driver.started = []
    call(*arrays)
    return driver.started


@pytest.mark.parametrize("name", CALLS)
def test_replays_follow_rows_that_move(driver, monkeypatch, name):
    rows, call = np.zeros((99, 3), "float32"), CALLS[name]
    starts = [(0, 0), (0, 4), (8, 4), (8, 4), (12, 0), (16, 20), (1, 4), (4, 8)]
    operands = [[rows[start : start + 10] for start in pair] for pair in starts]
    recorded, recording = [], replays.Recorder.recording
    monkeypatch.setattr(replays.Recorder, "recording", lambda *given: recorded.append(1) or recording(*given))
    replayed = [launches(driver, call, *pair) for pair in operands]
    assert len(recorded) <= len(operands) - 3
    for found, pair in zip(replayed, operands, strict=True):
        CACHE.clear()
        replays._RECORDINGS.clear()
        assert found == launches(driver, call, *pair) != []


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("name", ["cosine", "manhattan"])
def test_replayed_searches_follow_their_queries_and_filters(driver, monkeypatch, name, indexed):
    force(monkeypatch, "products")
    memory, places = np.zeros(2**20, "uint8"), {}

    def empty(shape, dtype):
        return np.ndarray(
            shape, dtype, memory, 512 * places.setdefault((math.prod(shape), dtype), len(places))
        )

    driver.gpu.processors, driver.gpu.empty = 1, empty
    rows, labels, mask = np.zeros((200, 3), "float32"), np.arange(999), np.ones(999, bool)
    weights = np.ones(3, "float32")
    index = xd.Index(rows, name, w=weights)

    def search(first, step):
        queries, exclude = rows[first : first + 5], (labels[first : first + 5], labels[: 200 * step : step])
        options = {"k": 2, "mask": mask[4 * first : 4 * first + 200], "exclude": exclude, "pad": True}
        return index.knn(queries, **options) if indexed else xd.knn(queries, rows, metric=name, **options)

    def second_round():
        calls = [(0, 1), (4, 1), (8, 2), (1, 1), (12, 1), (4, 2), (5, 1)]
        return [launches(driver, search, *call) for call in 2 * calls][len(calls) :]

    with monkeypatch.context() as patch:
        patch.setattr(engine, "MOST_LAYOUTS", 0)
        planned = second_round()
    second_round()
    monkeypatch.setattr(engine, "nearest", None)
    assert second_round() == planned
    assert all(planned)
