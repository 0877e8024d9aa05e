"""Dask arrays give lazy results that equal those of one process."""

import os
import signal
import time

import numpy as np
import pytest

import xpdist as xd

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

RNG = np.random.default_rng(0)
# Few distinct values give many ties, which every merge must settle by index.
X, Y = (RNG.integers(4, size=(count, 5)).astype(np.float32) for count in (11, 41))
Y[3, 1] = np.nan
X_CHUNKS, Y_CHUNKS = ((4, 0, 7), (2, 3)), ((5, 1, 0, 9, 2, 3, 4, 6, 4, 7), (1, 4))


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def lazy(x=X, y=Y):
    return da.from_array(x, X_CHUNKS), da.from_array(y, Y_CHUNKS)


def assert_same(found, expected, rtol=0):
    assert all(isinstance(part, da.Array) for part in found)
    for promised, part, right in zip(found, dask.compute(*found), expected, strict=True):
        assert promised.dtype == part.dtype == right.dtype
        assert promised.shape == part.shape == right.shape
        np.testing.assert_allclose(part, right, rtol=rtol)


@pytest.mark.parametrize(
    ("call", "keywords"),
    [
        (xd.cdist, {}),
        (xd.cdist, {"p": 3, "w": [1, 2, 0, 1, 1], "dtype": "float64"}),
        (xd.cdist, {"metric": "tversky", "alpha": 1, "beta": 0}),
        (xd.similarity, {}),
    ],
)
def test_matrices(call, keywords):
    x, y = lazy()
    assert_same([call(x, y, **keywords)], [call(X, Y, **keywords)], rtol=1e-5)
    assert_same([call(x, **keywords)], [call(X, **keywords)], rtol=1e-5)
    assert_same([call(X.tolist(), y, **keywords)], [call(X.tolist(), Y, **keywords)], rtol=1e-5)


def test_a_matrix_of_one_operand_is_exactly_symmetric():
    matrix = xd.cdist(da.from_array(RNG.normal(size=(50, 9)), (17, 4)), metric="cosine").compute()
    np.testing.assert_array_equal(matrix, matrix.T)
    assert not matrix.diagonal().any()


@pytest.mark.parametrize(
    "keywords",
    [
        {"k": 0},
        {"k": 7, "metric": "manhattan"},
        {"k": 41},
        {"k": 50, "pad": True},
        {"k": 7, "similarity": True},
        {"k": 9, "mask": RNG.random((11, 41)) < 0.2, "pad": True},
        {"k": 9, "mask": RNG.random((11, 1)) < 0.5, "pad": True, "similarity": True},
        {"k": 3, "mask": (np.arange(41) % 3 == 0).tolist()},
        {"k": 3, "exclude": (np.arange(11) % 2, np.arange(41) % 2)},
        {"k": 30, "exclude": (["a"] * 10 + [np.nan], ["a", np.nan] * 20 + ["b"]), "pad": True},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_search(keywords):
    assert_same(xd.knn(*lazy(), **keywords), xd.knn(X, Y, **keywords))


def test_search_with_lazy_filters_and_host_queries():
    mask, labels = RNG.random((11, 41)) < 0.7, (np.arange(11) % 5, np.arange(41) % 5)
    filters = {"mask": da.from_array(mask, 6), "exclude": tuple(da.from_array(side, 8) for side in labels)}
    assert_same(xd.knn(X, lazy()[1], k=3, **filters), xd.knn(X, Y, k=3, mask=mask, exclude=labels))


@pytest.mark.parametrize("keywords", [{"k": 40}, {"k": 41, "pad": True, "mask": np.arange(41) > 4}])
def test_rows_are_left_out_of_their_own_lists(keywords):
    assert_same(xd.knn(da.from_array(Y, (15, 2)), **keywords), xd.knn(Y, **keywords))


def test_fingerprints():
    x, y = (xd.pack_bits(RNG.random((count, 37)) < 0.3) for count in (11, 41))
    chunked = [xd.Bits(side, 37, bitorder="big") for side in lazy(x.packed, y.packed)]
    assert_same(xd.knn(x, chunked[1], k=5, similarity=True), xd.knn(x, y, k=5, similarity=True))
    assert_same([xd.cdist(*chunked)], [xd.cdist(x, y)])


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", xd.Gower(nominal=[0])], ids=str)
def test_measures_are_fitted_once_over_all_chunks(metric):
    x, y = 9 * RNG.normal(size=X.shape), RNG.normal(size=Y.shape) + np.arange(41)[:, None]
    x[:, 0], y[:, 0] = X[:, 0], Y[:, 0]
    x[:, 4] += 1e9
    y[:, 4] += 1e9
    y[5:7, 2] = np.nan
    assert_same([xd.cdist(*lazy(x, y), metric)], [xd.cdist(x, y, metric)], rtol=1e-10)
    assert_same(xd.knn(*lazy(x, y), k=4, metric=metric), xd.knn(x, y, k=4, metric=metric), rtol=1e-10)


def test_a_feature_that_is_constant_over_all_chunks_has_no_variance():
    y = RNG.normal(size=Y.shape)
    y[:, 2] = 0.1
    with pytest.raises(ValueError, match="feature 2 has variance 0"):
        xd.cdist(lazy(y=y)[1], metric="seuclidean").compute()


def never_computed():
    def refuse(chunk):
        raise AssertionError("a chunk was computed")

    return lazy()[1].map_blocks(refuse, meta=Y[:0, :0])


def test_nothing_is_computed_until_asked():
    assert xd.knn(never_computed(), k=2, metric="gower").indices.shape == (41, 2)
    assert xd.cdist(X, never_computed(), "mahalanobis").shape == (11, 41)


def test_options_hold_in_tasks_and_each_task_has_one_thread(monkeypatch):
    from xpdist._engines.portable import PortableEngine

    threads, run = [], PortableEngine.run

    def spy(engine, job, *rest):
        threads.append(job.threads)
        return run(engine, job, *rest)

    monkeypatch.setattr(PortableEngine, "run", spy)
    with xd.config(engine="portable", dtype="float64"):
        result = xd.cdist(*lazy())
    assert result.compute(scheduler="threads").dtype == np.float64
    assert set(threads) == {1}


def test_results_that_differ_only_in_a_parameter_are_kept_apart():
    x, y = lazy()
    measures = [xd.measure("minkowski", p=1), xd.measure("minkowski", p=3), "gower", xd.Gower(nominal=[1])]
    assert_same([xd.cdist(x, y, m) for m in measures], [xd.cdist(X, Y, m) for m in measures], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: xd.cdist(X[:, :4], y), "4 features"),
        (lambda y: xd.cdist(y, "cosine"), "did you mean"),
        (lambda y: xd.cdist(y, metric="cosin"), "unknown metric"),
        (lambda y: xd.cdist(y, w=[1, 2]), "w has 2 entries"),
        (lambda y: xd.cdist(y, out=np.empty((41, 41))), "store"),
        (lambda y: xd.cdist(y[None]), r"shape \(rows, features\)"),
        (lambda y: xd.cdist(y[y[:, 0] > 0]), "compute_chunk_sizes"),
        (lambda y: xd.knn(y, k=41), "more than the 40 rows"),
        (lambda y: xd.knn(y, k=1, mask=np.ones(3, bool)), "does not broadcast"),
        (lambda y: xd.knn(y, k=1, exclude=([1], [1])), "one label for each of 41"),
        (lambda y: xd.Index(y), "corpus is a Dask array"),
        (lambda y: xd.pdist(y), "x is a Dask array"),
        (lambda y: xd.squareform(y[:3, 0]), "d is a Dask array"),
    ],
)
def test_bad_calls_raise_at_once(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(never_computed())


def test_a_filter_that_leaves_too_few_rows_names_the_query():
    mask = np.ones((11, 41), bool)
    mask[9, 2:] = False
    with pytest.raises(ValueError, match="the 2 rows that the filters leave for query 9"):
        xd.knn(*lazy(), k=3, mask=mask).indices.compute()


# Starting and stopping a cluster leaves sockets for the garbage collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_cluster_survives_losing_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    victim, release = tmp_path / "victim", tmp_path / "release"

    def held_up(chunk, block_id=None):
        if block_id == (5, 0) and not release.exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            (tmp_path / "pid").replace(victim)
            time.sleep(60)
        return chunk

    x, y = lazy()
    found = xd.knn(x, y.map_blocks(held_up, meta=Y[:0, :0]), k=6, metric="gower")
    layout = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "local_directory": tmp_path}
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}, "silence_logs": 50}
    with distributed.LocalCluster(**layout, **quiet) as cluster, distributed.Client(cluster) as client:
        workers = set(client.run(os.getpid).values())
        futures = client.compute(list(found))
        deadline = time.monotonic() + 60
        while not victim.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        assert int(victim.read_text()) in workers
        release.touch()
        os.kill(int(victim.read_text()), getattr(signal, "SIGKILL", signal.SIGTERM))
        results = [future.result(timeout=60) for future in futures]
    for part, right in zip(results, xd.knn(X, Y, k=6, metric="gower"), strict=True):
        np.testing.assert_array_equal(part, right)


def test_a_lazy_result_gives_its_edges():
    rows = np.random.default_rng(0).random((6, 2))
    found = xd.knn(da.from_array(rows, chunks=(4, 2)), rows, k=2)
    np.testing.assert_array_equal(found.edges(), xd.knn(rows, rows, k=2).edges())
