"""Other processors than this one, whose code paths it can still run."""

import ctypes
import mmap
from functools import lru_cache

import numpy as np
import pytest

from xpdist import _llvm
from xpdist._engines import cpu
from xpdist._engines.cpu import brief, radius_searches, searches, strategy

X86_BASELINE = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
X86_AVX2 = X86_BASELINE | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "bmi", "bmi2"}
FEATURES = {
    "baseline": X86_BASELINE,
    "avx2": X86_AVX2,
    "avx2-vnni": X86_AVX2 | {"avxvnni"},
    "avx512": X86_AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
}
_ENGINES = {}


def engine_for(name):
    """The CPU engine for "host" or a name in FEATURES. Skips the test if this processor cannot run it."""
    from xpdist._engines.cpu import engine
    from xpdist._llvm.machine import Machine

    host = _ENGINES.setdefault("host", cpu.load())
    if name not in _ENGINES:
        if not host.machine.features >= FEATURES[name]:
            pytest.skip(f"this processor lacks {name}")
        _ENGINES[name] = engine.engine_for(Machine(host.machine.triple, "x86-64", frozenset(FEATURES[name])))
    return _ENGINES[name]


def always_scan(monkeypatch):
    monkeypatch.setattr(searches._Nearest, "_brief", lambda *_: None)
    monkeypatch.setattr(radius_searches, "dense_enough", lambda *_: 1)
    # A search that is being replayed has chosen its way already.
    monkeypatch.setattr(brief.Brief, "fill", lambda *_: False)


def never_scan(monkeypatch):
    monkeypatch.setattr(searches, "is_brief", lambda *_: True)
    monkeypatch.setattr(searches, "is_screened", lambda *_: False)
    monkeypatch.setattr(radius_searches, "dense_enough", lambda *_: 0)
    monkeypatch.setattr(searches, "scan_nearest", lambda *_: pytest.fail("the search was a scan"))
    monkeypatch.setattr(radius_searches, "scan_within", lambda *_: pytest.fail("the search was a scan"))


def screen_small_searches(monkeypatch):
    monkeypatch.setattr(strategy, "SCREEN_ROWS", 1)
    monkeypatch.setattr(strategy, "ROWS_A_NEIGHBOUR", 0)
    always_scan(monkeypatch)


def use_processor(monkeypatch, name):
    engine = engine_for(name)
    monkeypatch.setattr(_llvm, "load", lru_cache(lambda: engine.machine))
    return engine.machine


def before_a_guard_page(array):
    """A copy that ends where the memory that may be touched does."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
