"""Rows on the host run on another device, and work of any size stays within its memory."""

import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest
from support.cases import Case, main_cases

import xpdist as xd
from xpdist._base.devices import find_gpu
from xpdist._engines.reductions.store import _above
from xpdist._run import placement


@pytest.fixture
def elsewhere(backend, monkeypatch):
    """Makes the backend stand in for the GPU that device="cuda" finds."""
    if backend.library == "numpy":
        pytest.skip("NumPy is the host")
    if backend.library == "jax" or not backend.has_float64:
        pytest.skip("its own arrays are worked on by the host")
    monkeypatch.setattr(placement, "find_device", lambda *_: (backend.xp, backend.device))
    monkeypatch.setattr(placement, "is_cuda", lambda xp, device: xp is backend.xp)
    return backend


@main_cases
@pytest.mark.parametrize("max_memory", [None, 30_000])
def test_host_rows_run_on_the_device_and_come_back(elsewhere, case, max_memory):
    x, y = case.draw("float32", (6, 20), (110, 20))
    y.flags.writeable = False
    mask, labels = np.random.default_rng(0).random((6, 110)) < 0.8, (np.arange(6), np.arange(110) % 9)
    with xd.config(device="cuda", max_memory=max_memory):
        assert xd.explain(x, y, case.name).engine == elsewhere.engine
        case.check_matrix(xd.cdist(x, y, case.name), x, y)
        np.testing.assert_allclose(
            xd.pdist(x, case.name), case.matrix(x, x)[np.triu_indices(6, 1)], atol=1e-4
        )
        found = xd.knn(x, y, k=60, metric=case.name, mask=mask, exclude=labels)
        case.check_neighbours(found, x, y, mask & (labels[0][:, None] != labels[1]))
        values = xd.paired(x[:, None], y, case.name)
        matches = xd.within(x, y, radius=np.median(values), metric=case.name)
    inside = np.sort(values)[np.sort(values) <= np.median(values)]
    np.testing.assert_array_equal(matches.values, inside)
    np.testing.assert_array_equal(
        values[np.repeat(np.arange(6), np.diff(matches.offsets)), matches.indices], inside
    )


@pytest.mark.parametrize("max_memory", [None, 30_000])
def test_compact_rows_are_sent_to_the_device_as_they_are(elsewhere, max_memory):
    rows = np.random.default_rng(0).integers(-128, 128, (60, 12), "int8")
    options = {"device": "cuda", "max_memory": max_memory}
    found, expected = (xd.Index(y, **options).knn(rows[:3], k=4) for y in (rows, rows.astype("float32")))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.skip_backends("triton-interpreter", reason="it has many blocks")
@pytest.mark.parametrize("max_memory", [None, 9000])
def test_host_rows_are_reduced_on_the_device(elsewhere, max_memory):
    x, y, bias = Case("euclidean", {}).draw("float64", (6, 3), (60, 3), (60,))
    given = {"kernel": lambda xp, d: d / -3, "bias": bias, "groups": (np.arange(6) % 2, np.arange(60) % 2)}
    for form in ({"op": "softmax", "values": y}, {"op": "mean", "by": np.arange(60) % 3}):
        found = xd.reduce(x, y, device="cuda", max_memory=max_memory, **given, **form)
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, xd.reduce(x, y, **given, **form), rtol=1e-10)


def test_an_index_on_a_device_answers_in_numpy(elsewhere):
    case = Case("cosine", {"w": lambda width: np.arange(width) / 2})
    (y,) = case.draw("float32", (40, 6))
    index = xd.Index(y, device="cuda", **case.keywords(y))
    for _ in range(2):
        case.check_neighbours(index.knn(k=3), y, y, ~np.eye(40, dtype=bool))
    np.testing.assert_allclose(index.knn(y, k=1, similarity=True).values, 1)


@pytest.mark.parametrize("packed", [False, True])
def test_a_mapped_corpus_is_streamed_to_the_queries(elsewhere, tmp_path, packed):
    case = Case("jaccard" if packed else "euclidean", {})
    x, y = case.draw("float32", (4, 64), (300, 64))
    np.save(tmp_path / "corpus.npy", np.packbits(y != 0, axis=1) if packed else y)
    corpus = np.load(tmp_path / "corpus.npy", mmap_mode="r")
    corpus = xd.Bits(corpus, 64, bitorder="big") if packed else corpus
    queries, max_memory = elsewhere.asarray(xd.pack_bits(x) if packed else x), 8_000 if packed else 100_000
    for search in (
        xd.Index(corpus, case.name).knn,
        lambda q, **kw: xd.knn(q, corpus, metric=case.name, **kw),
    ):
        case.check_neighbours(elsewhere.numpy(search(queries, k=5, max_memory=max_memory)), x, y)


def test_auto_falls_back_and_cuda_says_what_is_missing():
    assert xd.cdist([[0.0]], [[2.0]], device="auto").tolist() == [[2]]
    with pytest.raises(ValueError, match="device must be"):
        xd.cdist([[0.0]], device="gpu")
    with pytest.raises(ValueError, match="device='auto' falls back"):
        xd.cdist([[0.0]], device="cuda:99" if find_gpu() else "cuda")


def test_device_does_not_silently_ignore_a_tensor():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="moves only host data"):
        xd.cdist(torch.ones(1, 1), device="cuda")
    assert xd.cdist(torch.ones(1, 1), device="auto") == 0


def test_out_may_be_a_memory_map(tmp_path):
    case = Case("euclidean", {})
    (x,) = case.draw("float32", (50, 3))
    square = np.lib.format.open_memmap(tmp_path / "square.npy", "w+", "float32", (50, 50))
    condensed = np.lib.format.open_memmap(tmp_path / "condensed.npy", "w+", "float32", (1225,))
    xd.cdist(x, out=square).flush()
    xd.pdist(x, out=condensed).flush()
    case.check_matrix(np.load(tmp_path / "square.npy"), x, x)
    case.check_matrix(xd.squareform(np.load(tmp_path / "condensed.npy")), x, x)


def test_condensed_offsets_pass_32_bits():
    assert _above(92_683, 92_683) == 4_295_022_903


CALLS = {
    "cdist": lambda x, y, **keywords: xd.cdist(x, y[:2000], **keywords),
    "pdist": lambda x, y, **keywords: xd.pdist(y[:500], **keywords),
    "paired": lambda x, y, **keywords: xd.paired(y, y[::-1], **keywords),
    "knn": lambda x, y, **keywords: xd.knn(x, y, k=5, **keywords).values,
    "within": lambda x, y, **keywords: xd.within(x, y, radius=0.01, **keywords).values,
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("name", "stored"), [("euclidean", "float32"), ("cosine", "int16"), ("jaccard", "bool")]
)
@pytest.mark.parametrize("engine", ["fused", "portable"])
def test_scratch_stays_within_max_memory(engine, name, stored, call):
    rng, limit = np.random.default_rng(0), 2**20
    counts = (40, 60_000) if engine == "fused" else (8, 6_000)
    x, y = (rng.integers(-2, 3, size=(rows, 64)).astype(stored) for rows in counts)
    # Compiling allocates too, and only once.
    CALLS[call](x, y, metric=name, engine=engine, max_memory=limit)
    tracemalloc.start()
    try:
        result = CALLS[call](x, y, metric=name, engine=engine, max_memory=limit)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes <= limit


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on data is Linux's")
def test_a_result_beyond_a_memory_cap_raises_with_its_size():
    code = """
        import resource, numpy as np, psutil, xpdist as xd
        xd.within(np.zeros((300, 1)), radius=1)
        cap = psutil.Process().memory_info().data + 2**30
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        for call in (xd.cdist, lambda rows: xd.within(rows, radius=1)):
            try:
                call(np.zeros((100_000, 1), "float32"))
            except ValueError as error:
                print(error)
    """
    run = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, check=True
    )
    matrix, matches = run.stdout.splitlines()
    assert "37.25 GiB" in matrix
    assert "within() finds about" in matches
    assert "GiB" in matches


@pytest.mark.parametrize("metric", [xd.Gower(nominal=[0, 1]), "seuclidean", "hamming"])
def test_learning_from_the_corpus_stays_within_max_memory(metric):
    corpus, limit = np.random.default_rng(0).integers(50, size=(60_000, 16)), 2**21
    xd.knn(corpus[:9], corpus, k=1, metric=metric, max_memory=limit)
    tracemalloc.start()
    try:
        found = xd.knn(corpus[:9], corpus, k=1, metric=metric, max_memory=limit)
        assert tracemalloc.get_traced_memory()[1] <= limit
    finally:
        tracemalloc.stop()
    assert found.indices[:, 0].tolist() == list(range(9))


@pytest.mark.parametrize("dtype", ["float64", "datetime64[s]", "U2"])
def test_labels_to_exclude_take_no_more_than_their_codes(dtype):
    corpus, limit = np.arange(300_000.0)[:, None], 2**21
    labels = (np.arange(len(corpus)) // 2 % 90).astype(dtype)
    queries, exclude = corpus[-2:], (labels[-2:], labels)
    xd.knn(queries, corpus, k=1, exclude=exclude, max_memory=limit)
    tracemalloc.start()
    try:
        found = xd.knn(queries, corpus, k=1, exclude=exclude, max_memory=limit)
        assert tracemalloc.get_traced_memory()[1] <= limit + 8 * len(corpus)
    finally:
        tracemalloc.stop()
    assert found.indices.tolist() == [[len(corpus) - 3]] * 2


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1] - sum(np.asarray(each).nbytes for each in result)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["float32", "int16"])
def test_leading_axes_that_broadcast_stay_within_the_memory_allowed(kind):
    rng, limit = np.random.default_rng(0), 2**21
    x, y = ((rng.random(shape) * 99).astype(kind) for shape in ((12, 1, 1, 64), (4, 1500, 64)))
    mask, labels = (
        rng.random((4, 1, 1500)) < 0.9,
        (np.arange(12)[:, None, None], rng.integers(12, size=(4, 1500))),
    )
    index = xd.Index(y)
    with xd.config(max_memory=limit):
        for call in (
            lambda: xd.knn(x, y, k=2, mask=mask, exclude=labels),
            lambda: index.knn(x, k=2),
            lambda: [xd.cdist(x, y)],
            lambda: [xd.paired(x, y)],
        ):
            assert peak_bytes(call) <= limit


def test_an_index_keeps_no_copy_for_each_shape_of_queries():
    rng = np.random.default_rng(0)
    x, index = rng.random((9, 1, 1, 64), "float32"), xd.Index(y := rng.random((4, 1500, 64), "float32"))
    index.knn(x, k=1)
    tracemalloc.start()
    try:
        for count in range(1, 9):
            index.knn(x[:count], k=1)
        assert tracemalloc.get_traced_memory()[0] < y.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("max_memory", [2_000, 40_000])
def test_blocks_of_leading_axes_give_what_one_block_does(backend, max_memory):
    rng = np.random.default_rng(0)
    x, y = (backend.asarray(rng.integers(9, size=shape), "int16") for shape in ((3, 1, 4, 2), (2, 7, 2)))
    filters = {"mask": rng.random((2, 1, 7)) < 0.8, "exclude": (list("abca"), list("abcdabc")), "pad": True}
    index = xd.Index(y)
    for call in (
        lambda: (xd.cdist(x, y), xd.cdist(x), xd.pdist(x), xd.paired(x[..., :1, :], y)),
        lambda: xd.knn(x, y, k=3, **filters),
        lambda: index.knn(x, k=3, **filters),
        lambda: xd.knn(x, k=2),
    ):
        with xd.config(max_memory=max_memory):
            found = call()
        for one, other in zip(found, call(), strict=True):
            np.testing.assert_allclose(backend.numpy(one), backend.numpy(other), rtol=1e-6, strict=True)


@pytest.mark.parametrize("kind", ["int32", "float64", "datetime64[D]", "U2"])
def test_labels_and_rows_are_converted_within_the_memory_allowed(kind):
    limit, labels = 2**21, (np.arange(400_000) % 97).astype(kind)
    corpus = (np.arange(400_000, dtype="int32") % 97)[:, None]

    def search():
        return xd.knn(corpus[:3], corpus, k=1, exclude=(labels[:3], labels), max_memory=limit)

    assert peak_bytes(search) <= limit
    assert search().indices.ravel().tolist() == [1, 0, 1]


@pytest.mark.skip_backends("triton-interpreter", reason="the interpreter holds arrays of its own")
@pytest.mark.skip_backends("array_api_strict", reason="their memory counts as the host's")
def test_few_blocks_wait_on_the_host_to_be_sent(elsewhere):
    limit, rows = 2**21, np.random.default_rng(0).integers(9, size=(60_000, 32), dtype="int8")
    assert peak_bytes(lambda: xd.knn(rows[:2], rows, k=1, device="cuda", max_memory=limit)) <= limit


@pytest.mark.parametrize(("metric", "kind"), [("haversine", "float32"), ("euclidean", "int8")])
def test_long_lists_are_merged_and_rounded_within_the_memory_allowed(metric, kind):
    limit, rows = 2**21, np.random.default_rng(0).random((60_000, 2)).astype(kind)
    assert peak_bytes(lambda: xd.knn(rows[:600], rows, k=200, metric=metric, max_memory=limit)) <= limit


@pytest.mark.parametrize("cause", ["broadcast", "groups", "float16"])
def test_the_bias_and_values_of_a_sum_are_gathered_within_max_memory(cause):
    rng, limit = np.random.default_rng(0), 2**20
    x, y = rng.random((6, 1, 2, 4), "float32"), rng.random((2, 3000, 4), "float32")
    x, labels = x if cause == "broadcast" else x[0], rng.integers(2, size=3000)
    values = rng.random((2, 3000, 64)).astype("float16" if cause == "float16" else "float32")
    given = {"bias": y[..., 0], "values": values, "groups": ([1, 0], labels) if cause == "groups" else None}
    scores = xd.cdist(x, y) + y[:, None, :, 0]
    scores *= cause != "groups" or labels == [[1], [0]]
    np.testing.assert_allclose(xd.reduce(x, y, max_memory=limit, **given), scores @ values, rtol=2e-5)
    assert peak_bytes(lambda: [xd.reduce(x, y, max_memory=limit, **given)]) <= limit
