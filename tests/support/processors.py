"""Other processors than this one, whose code paths it can still run, and forced search plans."""

import ctypes
import mmap
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
import pytest

import xpdist as xd
from xpdist import _llvm
from xpdist._engines import cpu
from xpdist._engines.cpu import threshold, top_k

X86_BASELINE = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
X86_AVX2 = X86_BASELINE | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "bmi", "bmi2"}
FEATURES = {
    "baseline": X86_BASELINE,
    "avx2": X86_AVX2,
    "avx2-vnni": X86_AVX2 | {"avxvnni"},
    "avx512": X86_AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
}
# On ARM, two of those names stand for the nearest processors, and the tests of the others are skipped.
ARM_FEATURES = {"baseline": {"neon"}, "avx2-vnni": {"neon", "dotprod"}}
_ENGINES, _BUILDS = {}, {reducer: reducer.build for reducer in (top_k, threshold)}


def engine_for(name):
    """The CPU engine for "host" or a name in FEATURES. Skips the test if this processor cannot run it."""
    from xpdist._engines.cpu import engine
    from xpdist._llvm.machine import Machine

    host = _ENGINES.setdefault("host", cpu.load())
    if name not in _ENGINES:
        processor, known = ("x86-64", FEATURES) if host.machine.is_x86 else ("generic", ARM_FEATURES)
        if name not in known or not host.machine.features | {"neon"} >= known[name]:
            pytest.skip(f"this processor lacks {name}")
        _ENGINES[name] = engine.engine_for(Machine(host.machine.triple, processor, frozenset(known[name])))
    return _ENGINES[name]


@contextmanager
def following(**fields):
    """Forces these fields on the plans of searches, and fails a search that cannot have them."""

    def checked(build, problem, plan):
        assert plan._asdict().items() >= fields.items()
        return build(problem, plan)

    with xd.config(plan=fields), pytest.MonkeyPatch.context() as patch:
        for reducer, build in _BUILDS.items():
            patch.setattr(reducer, "build", partial(checked, build))
        yield


def record_calls(monkeypatch, owner, name):
    """A list that gets the arguments of each call of that function."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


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
