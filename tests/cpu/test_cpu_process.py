"""The engine as a guest in a process: threads, forks, interrupts, and the code that it keeps."""

import dataclasses
import gc
import os
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support.processors import following

import xpdist as xd
from xpdist import _llvm
from xpdist._engines.cpu import threshold, tuning
from xpdist._engines.cpu.engine import CpuEngine
from xpdist._engines.cpu.search.streaming import Scanner
from xpdist._llvm import native
from xpdist._llvm import parallel as pool
from xpdist._llvm.machine import host

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((60, 100), np.float32), np.round(RNG.standard_normal((6000, 100), np.float32))


@pytest.fixture
def _many_tasks(monkeypatch):
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)


def everything(threads, metric="euclidean"):
    with xd.config(threads=threads):
        return [
            xd.cdist(X, Y, metric),
            xd.cdist(Y[:500], None, metric),
            xd.pdist(Y[:500], metric),
            xd.paired(Y[1:], Y[:-1], metric),
            *xd.knn(X, Y, k=5, metric=metric),
            *xd.knn(X, Y, k=200, metric=metric),
            *xd.knn(Y, X, k=3, metric=metric),
            *xd.knn(Y[:3100], k=3, metric=metric),
            *xd.within(X, Y, radius=12 if metric == "euclidean" else 3, metric=metric),
        ]


def all_equal(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.usefixtures("_many_tasks")
@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_results_do_not_depend_on_the_number_of_threads(metric):
    expected = everything(1, metric)
    assert all_equal(everything(5, metric), expected)
    for selection in ("materialise", "streaming"):
        with following(selection=selection):
            assert all_equal(everything(5, metric), expected)


@pytest.mark.usefixtures("_many_tasks")
def test_eight_threads_compile_and_search_at_once():
    fresh, index = xd.custom(lambda xp, a, b: xp.abs(a - b) * 3), xd.Index(Y)

    def calls(_):
        return [xd.cdist(X, Y, fresh, threads=2), *index.knn(X, k=9, threads=3)]

    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(calls, range(8)))
    expected = [xd.cdist(X, Y, fresh, threads=1), *xd.knn(X, Y, k=9, threads=1)]
    assert all(all_equal(result, expected) for result in results)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.usefixtures("_many_tasks")
def test_a_forked_child_compiles_and_has_threads_of_its_own():
    expected = xd.knn(X, Y, k=5, threads=2)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        passed = False
        try:
            signal.alarm(30)
            shifted = xd.custom(lambda xp, a, b: a - b + 7)
            passed = all_equal(xd.knn(X, Y, k=5, threads=2), expected) and threading.active_count() == 2
            passed &= xd.cdist([[1.0]], [[2.0]], shifted).item() == 6
        finally:
            os._exit(not passed)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("queries", [X, Y], ids=["corpus shared", "queries shared"])
def test_an_interrupt_stops_every_thread_and_spares_the_index(monkeypatch, queries):
    monkeypatch.setattr(tuning, "WORTH_A_THREAD", 1)
    monkeypatch.setattr(tuning, "MOST_STREAMED_PAIRS", 2**14)
    index, scan, started = xd.Index(Y[:2000], "manhattan"), Scanner.scan, []
    interrupted = threading.Event()

    def scan_until_interrupted(self, task):
        started.append(task)
        if threading.current_thread() is threading.main_thread():
            try:
                signal.raise_signal(signal.SIGINT)
            finally:
                threading.Timer(0.05, interrupted.set).start()
        interrupted.wait()
        scan(self, task)

    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "scan", scan_until_interrupted)
        with following(selection="streaming"), pytest.raises(KeyboardInterrupt):
            index.knn(queries, k=3, threads=3)
    assert len(started) <= 3
    assert all_equal(index.knn(X, k=3, threads=3), xd.knn(X, Y[:2000], k=3, metric="manhattan"))


def test_an_error_in_a_helper_reaches_the_caller():
    failed = threading.Event()

    def work(tasks):
        if threading.current_thread() is threading.main_thread():
            return failed.wait(30)
        failed.set()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pool.share(work, range(2), 2)


@pytest.mark.usefixtures("_many_tasks")
@pytest.mark.parametrize("selection", ["materialise", "streaming", "adaptive"])
def test_progress_counts_every_pair_once(monkeypatch, selection):
    counts, run = [], CpuEngine.run
    monkeypatch.setattr(
        CpuEngine,
        "run",
        lambda self, job, *rest: run(self, dataclasses.replace(job, advance=counts.append), *rest),
    )
    for call, pairs in [
        (lambda: xd.cdist(Y[:700], threads=3), 700**2),
        (lambda: xd.pdist(Y[:700], threads=3), 700 * 699 // 2),
        (lambda: xd.knn(X, Y, k=5, threads=3), len(X) * len(Y)),
        (lambda: xd.within(Y[:3100], radius=1, threads=3), 3100**2),
        (lambda: xd.within(Y[:2000], Y[:1000], radius=13, threads=3), 2000 * 1000),
        (lambda: xd.within(X, Y[:100], radius=13, threads=3), len(X) * 100),
    ]:
        counts.clear()
        with xd.config(plan={"selection": selection}):
            call()
        assert sum(counts) == pairs


@pytest.mark.parametrize("selection", ["materialise", "streaming"])
def test_new_shapes_and_parameters_compile_nothing(monkeypatch, selection):
    """A plan has a variant for rows of middling length and one for long rows, on any processor."""

    def calls(n, m, d, p):
        x, y, params = X[:n, :d], Y[:m, :d], {"p": p, "w": RNG.random(d)}
        with xd.config(
            plan={"selection": selection, "tiles": "packed", "kernel": "tiles", "sampled_thresholds": False}
        ):
            return xd.cdist(x, y, **params), xd.knn(x, y, k=n, **params), xd.within(x, y, radius=p, **params)

    for d in (20, 100):
        calls(10, 100, d, 1.3)
    monkeypatch.setattr(native.Kernel, "__init__", lambda *_: pytest.fail("a kernel was compiled"))
    for n, m, d, p in [(11, 333, 21, 1.7), (60, 2000, 90, 2.3), (33, 65, 47, 40.0)]:
        assert calls(n, m, d, p)[0].shape == (n, m)


def test_kernels_that_are_no_longer_used_are_freed():
    class Code:
        pass

    build = native.cached(lambda key: Code())
    first = weakref.ref(build(0))
    assert build(0) is first()
    for key in range(native.KEPT_KERNELS):
        build(key + 1)
    gc.collect()
    assert first() is None


def test_without_llvmlite_there_is_a_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "xpdist._llvm.machine", None)
    assert "llvmlite" in _llvm.load.__wrapped__()


def test_the_environment_can_limit_the_kernels_to_avx2(monkeypatch):
    if "avx2" not in host().features:
        pytest.skip("this processor lacks avx2")
    monkeypatch.setenv("XPDIST_INSTRUCTION_SET", "AVX2")
    monkeypatch.setattr(_llvm, "load", cache(host.__wrapped__))
    assert (_llvm.load().vector_bytes, _llvm.load().dots_bytes) == (32, False)
    assert "avx512f" in _llvm.load().lacking
    np.testing.assert_allclose(xd.cdist(X, Y[:9], "manhattan"), abs(X[:, None] - Y[:9]).sum(-1), rtol=1e-5)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("XPDIST_INSTRUCTION_SET", "avx3")
    with pytest.raises(ValueError, match="XPDIST_INSTRUCTION_SET is 'avx3'; set it to avx2"):
        host.__wrapped__()


@pytest.mark.parametrize(
    ("selection", "among_themselves"), [("streaming", True), ("streaming", False), ("materialise", True)]
)
def test_sorted_rows_do_not_inflate_the_estimate_of_hits(monkeypatch, selection, among_themselves):
    seen, rows = [], np.arange(12000, dtype=np.float32)[:, None] // 300
    monkeypatch.setattr(tuning, "MOST_STREAMED_PAIRS", 2**16 if among_themselves else 2**12)
    monkeypatch.setattr(threshold, "check_hits", lambda job, found, share: seen.append((found, share)))
    with following(selection=selection, prefilter=None):
        total = len(
            xd.within(*([rows] if among_themselves else [rows[:50], rows]), radius=0, threads=1).indices
        )
    assert max(found / share for found, share in seen if found > total / 2) < 2 * total
