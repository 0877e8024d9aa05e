"""Captured launches start what launching afresh would. A stand-in for the driver notes the launches."""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import xpdist as xd
from xpdist._base.cache import CACHE
from xpdist._engines import choice

pytest.importorskip("triton")

from xpdist._engines.gpu import cuda, devices, engine, launcher

MEMORY = np.zeros(2**23, "uint8")


def arguments_at(places):
    """A launch's arguments, which lie one after another. Pointers to results and scratch are None."""
    starts = ctypes.cast(places, ctypes.POINTER(ctypes.c_void_p))
    count = next(place for place in range(99) if starts[place] == starts[place + 1])
    fields = [
        ctypes.string_at(start, stop - start) for start, stop in itertools.pairwise(starts[: count + 1])
    ]
    numbers = [int.from_bytes(field, "little") for field in fields]
    return [None if 0 <= number - MEMORY.ctypes.data < MEMORY.size else number for number in numbers]


class Driver:
    def __init__(self):
        self.started, self.captures = [], 0

    def __getattr__(self, name):
        if name == "cuLaunchKernel":
            return lambda *given: self.started.append((given[1], arguments_at(given[-2])))
        return lambda *_: 0


class HostGpu(devices.Gpu):
    """Every result has the same address."""

    def empty(self, shape, dtype):
        return np.ndarray(shape, dtype, MEMORY)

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
    gpu, capture = HostGpu(cuda.Context(0)), launcher.CapturedLaunches
    gpu.processors, fused = 1, engine.GpuEngine(gpu)
    monkeypatch.setattr(choice, "fused_engine", lambda xp, device: fused)

    def counted(*given):
        driver.captures += 1
        return capture(*given)

    monkeypatch.setattr(launcher, "CapturedLaunches", counted)
    return driver


def check_replays(driver, call, arguments):
    """Each call launches the same whether or not it follows the others, and a repeat captures nothing."""

    def launches(given):
        driver.started = []
        call(*given)
        return driver.started

    first, captures = [*map(launches, arguments)], driver.captures
    second = [*map(launches, arguments)]
    assert 0 < driver.captures == captures < len(arguments)
    for given, early, late in zip(arguments, first, second, strict=True):
        CACHE.clear()
        assert early == late == launches(given) != []


CALLS = {
    "matrix": xd.cdist,
    "symmetric": lambda x, y: xd.cdist(x),
    "batches": lambda x, y: xd.cdist(x.reshape(2, -1, 3), y.reshape(2, -1, 3)),
    "condensed": lambda x, y: xd.pdist(x),
    "pairs": xd.paired,
    "sums": lambda x, y: xd.reduce(x, y, values=y),
}


@pytest.mark.parametrize("method", [None, "unpacked", "simt", "tensor cores"])
@pytest.mark.parametrize("name", CALLS)
def test_replays_follow_rows_that_move(driver, force, name, method):
    if method:
        force(method)
    rows = np.zeros((99, 3), "float32")
    starts = [(0, 0), (0, 4), (8, 4), (8, 4), (12, 0), (16, 20), (1, 4), (4, 8)]
    check_replays(driver, CALLS[name], [[rows[start : start + 10] for start in pair] for pair in starts])


def test_replays_follow_parameters_and_radii(driver):
    rows = np.zeros((10, 3), "float32")
    limits = [(1.5, 1.0), (2.5, 1.0), (1.5, 2.0), (1.5, 1.0)]
    check_replays(driver, lambda p, radius: xd.within(rows, rows[:4], radius=radius, p=p), limits)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("name", ["cosine", "manhattan"])
def test_replayed_searches_follow_their_queries_and_filters(driver, force, name, indexed):
    force("tensor cores")
    rows, labels, mask = np.zeros((200, 3), "float32"), np.arange(999), np.ones(999, bool)
    index = xd.Index(rows, name, w=np.ones(3, "float32"))

    def search(first, step):
        queries, exclude = rows[first : first + 5], (labels[first : first + 5], labels[: 200 * step : step])
        options = {"k": 2, "mask": mask[4 * first : 4 * first + 200], "exclude": exclude, "pad": True}
        return index.knn(queries, **options) if indexed else xd.knn(queries, rows, metric=name, **options)

    search(0, 1)
    check_replays(driver, search, [(0, 1), (4, 1), (8, 2), (1, 1), (12, 1), (4, 2), (5, 1), (8, 1)])
