"""Every kernel at the edges of its tiles, on each processor's code path."""

import ctypes
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support.processors import FEATURES, before_a_guard_page, following, use_processor

import xpdist as xd
from xpdist._engines import cpu
from xpdist._engines.cpu.engine import CpuEngine
from xpdist._engines.cpu.kernels.prefilter.products import has_int8_dot
from xpdist._ir.formula import Formula
from xpdist._llvm.machine import Machine

SIGNED_MAX = xd.custom(lambda xp, a, b: a * b - 50, fold="max")


def draw(metric, dtype, *shape, seed=0):
    rows = np.random.default_rng(seed).standard_normal(shape)
    return rows > np.linspace(0, 2, shape[-2])[:, None] if metric == "jaccard" else rows.astype(dtype)


def exact(x, y, metric, **params):
    return xd.paired(x[..., :, None, :], y[..., None, :, :], metric, **params)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5 if found.dtype == np.float32 else 1e-13)


PLANS = [
    {"selection": selection, "prefilter": prefilter, "tiles": tiles}
    for selection in ("materialise", "streaming")
    for prefilter, tiles in [(None, "single pairs"), (None, "packed"), (None, "unpacked"), ("int8", "packed")]
]


def assert_searches_match(values, search, plans=PLANS):
    """By each plan, `search(call, **keywords)` returns exactly what sorting the exact `values` does."""
    order = np.argsort(values, axis=-1, kind="stable")
    ranked, radius = np.take_along_axis(values, order, -1), np.nanquantile(values, 0.02, method="lower")
    for plan in plans:
        for k in {min(k, values.shape[-1] - 1) for k in (1, 7, 40)} - {0}:
            found = search("knn", k=k, plan=plan)
            np.testing.assert_array_equal(found.indices, order[..., :k])
            np.testing.assert_array_equal(found.values, ranked[..., :k])
        found = search("within", radius=radius, plan=plan)
        np.testing.assert_array_equal(found.indices, order[ranked <= radius])
        np.testing.assert_array_equal(found.values, ranked[ranked <= radius])
        np.testing.assert_array_equal(np.diff(found.offsets), (ranked <= radius).sum(axis=1))


def check_everything(x, y, metric, **params):
    values = exact(x, y, metric, **params)
    assert_close(values, xd.cdist(x, y, metric, engine="portable", **params))
    assert_close(xd.cdist(x, y, metric, **params), values)
    square = xd.cdist(y, None, metric, **params)
    assert_close(square, exact(y, y, metric, **params))
    np.testing.assert_array_equal(square, square.T)
    assert_close(xd.pdist(y, metric, **params), square[np.triu_indices(len(y), 1)])
    assert_searches_match(
        values, lambda call, **bound: getattr(xd, call)(x, y, metric=metric, **bound, **params)
    )


@pytest.mark.parametrize(
    "metric", ["euclidean", "cosine", "jaccard", pytest.param(SIGNED_MAX, id="signed max")]
)
def test_sizes_around_every_edge(metric):
    sizes = [
        (5, 63, 129),
        (6, 64, 128),
        (7, 65, 127),
        (97, 15, 96),
        (300, 17, 95),
        (13, 193, 12),
        (61, 130, 11),
    ]
    for n, m, d in [*sizes, (70, 129, 1), (2, 70, 2049), (9, 67, 4200)]:
        check_everything(draw(metric, "float32", n, d), draw(metric, "float32", m, d, seed=1), metric)


@pytest.mark.parametrize("processor", FEATURES)
@pytest.mark.parametrize(
    ("metric", "precision"), [("euclidean", "float32"), ("cosine", "float64"), ("jaccard", "float32")]
)
def test_other_processors(monkeypatch, processor, metric, precision):
    use_processor(monkeypatch, processor)
    check_everything(draw(metric, precision, 67, 99), draw(metric, precision, 135, 99, seed=1), metric)


@pytest.mark.parametrize("metric", ["sqeuclidean", "jaccard"])
@pytest.mark.parametrize("max_memory", [1, 2**16, 2**19])
def test_little_memory_changes_no_answer(metric, max_memory):
    x, y = draw(metric, "float32", 70, 100), draw(metric, "float32", 150, 100, seed=1)
    x, y = (xd.pack_bits(rows) if metric == "jaccard" else rows for rows in (x, y))
    values = xd.cdist(x, y, metric)
    assert_close(xd.cdist(x, y, metric, max_memory=max_memory), values)
    found = xd.knn(x, y, k=5, metric=metric, max_memory=max_memory)
    np.testing.assert_array_equal(found, xd.knn(x, y, k=5, metric=metric))


@pytest.mark.parametrize("selection", ["materialise", "streaming"])
def test_batches_run_in_one_pass(selection):
    x, y = draw("euclidean", "float32", 300, 9, 5), draw("euclidean", "float32", 300, 21, 5, seed=1)
    for left, right in ((x, y), (x[:1], y), (x, y[:1])):
        values = exact(left, right, "euclidean")
        assert_close(xd.cdist(left, right), values)
        with following(selection=selection):
            np.testing.assert_array_equal(xd.knn(left, right, k=3).values, np.sort(values)[..., :3])


def test_a_formula_with_no_tiling():
    x, y = draw("", "float64", 40, 30), draw("", "float64", 70, 30, seed=1)

    def spread(xp, a, b):
        gap = xp.abs(a - b)
        return xp.sum(gap / (1 + xp.max(gap, axis=-1, keepdims=True)), axis=-1, keepdims=True)

    class Spread(type(xd.measure("manhattan"))):
        def bind(self, setting):
            return self.weighted(setting, Formula(spread))

    check_everything(x, y, Spread())


@pytest.mark.parametrize("n", [1, 8])
def test_a_million_terms_keep_their_accuracy(n):
    x, y = np.zeros((n, 10**6), np.float32), np.full((3, 10**6), 0.1, np.float32)
    np.testing.assert_allclose(xd.cdist(x, y, "manhattan"), 100000.0015, rtol=2e-6)


def test_a_self_search_computes_each_pair_once_and_ranks_it_for_both():
    has_int8 = has_int8_dot(cpu.load().machine)
    for metric, d, prefilter in (("cosine", 16, "int8"), ("manhattan", 3, None)):
        rows = np.round(draw(metric, "float32", 2100, d) * 2)
        rows[5, 0], labels = np.nan, np.arange(2100) % 50
        for options in ({"k": 4}, {"k": 4, "exclude": (labels, labels)}, {"radius": 0.4}):
            call = xd.knn if "k" in options else xd.within
            with following(each_pair_once=True, prefilter=prefilter if has_int8 else None):
                found = call(rows, metric=metric, **options)
            expected = call(rows.copy(), rows, metric=metric, mask=~np.eye(2100, dtype=bool), **options)
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("metric", ["jaccard", xd.measure("tversky", alpha=0.9, beta=0.1), "yule"])
def test_pruning_by_bit_counts_loses_nothing(metric):
    rng = np.random.default_rng(0)
    y = rng.random((1500, 170)) < rng.random((1500, 1)) ** 3
    x = y[:70] ^ (rng.random((70, 170)) < 0.01)
    values, index = exact(x, y, metric), xd.Index(y, metric)
    plans = [{"prefilter": "popcount", "keeps_prepared": kept} for kept in (False, True)]
    assert_searches_match(
        values, lambda call, **bound: getattr(xd, call)(x, y, metric=metric, **bound), plans
    )
    assert_searches_match(values[:2], lambda call, **bound: getattr(index, call)(x[:2], **bound), plans)


def fingerprints(count, bits):
    """Families of sparse rows, among which are empty rows, copies, and runs of rows too dense to fold."""
    rng = np.random.default_rng(bits)
    rows = (rng.random((count // 8, bits)) < rng.uniform(5, 60, (count // 8, 1)) / bits).repeat(8, axis=0)
    rows = rng.permutation(rows ^ (rng.random(rows.shape) < 3 / bits))
    rows[3:6], rows[40:44], rows[60:63] = False, rows[7], rng.random((3, bits)) < 0.5
    rows[100:400] |= rng.random((300, bits)) < 0.4
    return rows


@pytest.mark.parametrize(
    ("metric", "bits", "processor"),
    [
        ("jaccard", 2048, "host"),
        (xd.measure("tversky", alpha=0.9, beta=0.1), 881, "host"),
        ("yule", 520, "avx2"),
        ("hamming", 1061, "baseline"),
    ],
)
def test_folding_bits_loses_nothing(metric, bits, processor, monkeypatch):
    use_processor(monkeypatch, processor)
    y = fingerprints(1496, bits)[:-3]
    x, index = y[:67], xd.Index(y, metric)
    values = exact(x, y, metric)
    with following(folded_bits=True, prefilter="popcount", selection="streaming"):
        assert_searches_match(values, lambda call, plan, **bound: getattr(index, call)(x, **bound), [None])
        assert_searches_match(
            values, lambda call, plan, **bound: getattr(xd, call)(x, y, metric=metric, **bound), [None]
        )


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"exclude": (np.arange(1496) % 3,) * 2}, {"each_pair_once": True}),
        ({"groups": np.arange(1496) // 333}, {}),
        ({"mask": np.arange(1496) % 5 > 0}, {}),
    ],
)
def test_folded_bits_among_themselves_with_filters(options, fields):
    rows = fingerprints(1496, 1024)
    for search in (partial(xd.knn, k=4), partial(xd.within, min_similarity=0.6)):
        with following(folded_bits=True, prefilter=None, **fields):
            found = search(rows, metric="dice", **options)
        expected = search(rows, metric="dice", plan={"folded_bits": False}, **options)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_only_sparse_bits_are_folded_unasked():
    rows = np.random.default_rng(0).integers(256, size=(50_000, 256), dtype=np.uint8)
    for packed, folds in ((rows, False), (rows * (rows < 20), True)):
        bits = xd.Bits(packed, 2048, bitorder="big")
        assert xd.explain(bits[:100], bits, "tanimoto", k=3).plan.folded_bits is folds


def test_a_sample_that_misleads_costs_no_neighbour():
    y = draw("", "float32", 9000, 4) + 10
    y[::127] -= 10
    y[::31] -= 10
    x, mask = draw("", "float32", 40, 4), np.random.default_rng(0).random((40, 9000)) < 0.9
    values = np.where(mask, exact(x, y, "euclidean"), np.inf)
    for k in (20, 100):
        with following(sampled_thresholds=True):
            found = xd.knn(x, y, k=k, mask=mask)
        np.testing.assert_array_equal(found.indices, np.argsort(values, axis=1, kind="stable")[:, :k])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("processor", ["host", "avx2"])
@pytest.mark.parametrize("metric", ["euclidean", "jaccard"])
def test_nothing_is_touched_past_the_end(monkeypatch, processor, metric):
    use_processor(monkeypatch, processor)
    x, y = draw(metric, "float32", 67, 99), draw(metric, "float32", 135, 99, seed=1)
    values, mask = exact(x, y, metric), before_a_guard_page(np.ones((67, 135), bool))
    if metric == "jaccard":
        x, y = (
            xd.Bits(before_a_guard_page(np.packbits(rows, axis=1)), 99, bitorder="big") for rows in (x, y)
        )
    else:
        x, y = map(before_a_guard_page, (x, y))
    assert_close(xd.cdist(x, y, metric, out=before_a_guard_page(values * 0)), values)
    square = xd.cdist(y, None, metric, out=before_a_guard_page(np.zeros((135, 135), np.float32)))
    condensed = xd.pdist(y, metric, out=before_a_guard_page(np.zeros(135 * 67, np.float32)))
    np.testing.assert_array_equal(condensed, square[np.triu_indices(135, 1)])
    assert_searches_match(
        values, lambda call, **bound: getattr(xd, call)(x, y, metric=metric, mask=mask, **bound)
    )


def test_kernels_compile_for_arm(monkeypatch):
    llvm = pytest.importorskip("llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    engine, listings = CpuEngine(Machine("arm64-apple-macos", "apple-m1", frozenset({"neon", "dotprod"}))), {}
    nothing, compiler = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 0), llvm.create_mcjit_compiler

    def print_only(module, target):
        # The thread pool is still compiled for this processor.
        if module.triple != engine.machine.triple:
            return compiler(module, target)
        (name,) = (function.name for function in module.functions if not function.is_declaration)
        listings[name] = listings.get(name, "") + target.emit_assembly(module)
        address = ctypes.cast(nothing, ctypes.c_void_p).value
        return SimpleNamespace(finalize_object=lambda: None, get_function_address=lambda name: address)

    monkeypatch.setattr(llvm, "create_mcjit_compiler", print_only)
    monkeypatch.setattr(cpu, "load", lambda: engine)
    for metric, params in (("cosine", {}), ("minkowski", {"p": 1.7}), ("jaccard", {})):
        x = draw(metric, "float32", 100, 99)
        xd.cdist(x, x[:50], metric, **params)
        xd.within(x, x[:90], radius=0.5, metric=metric, **params)
        with following(selection="streaming", tiles="packed"):
            xd.within(x, x[:90], radius=0.5, metric=metric, **params)
    x = draw("cosine", "float32", 100, 99)
    with following(selection="streaming", prefilter="int8"):
        xd.within(x, x[:90], radius=0.5)
    assert "sdot" in listings["prefiltered_stream"]
    assert "fmla" in listings["tiled"]
    assert "cnt" in listings["tiled_stream"]
