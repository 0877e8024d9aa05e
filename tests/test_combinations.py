"""Features in the combinations that whole jobs need, from several threads, against plain NumPy."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processors import before_a_guard_page
from support.reference import REFERENCES

import xpdist as xd

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
FORCED = {"plan": {"partition": True}}


def blobs(rng, count, features=11):
    centres = np.random.default_rng(7).normal(size=(15, features))
    return (centres[rng.integers(15, size=count)] + rng.normal(size=(count, features)) / 3).astype("f4")


def matrix(x, y, metric):
    return REFERENCES[metric].distance(x[:, None].astype(float), y[None].astype(float))


def in_threads(job, seeds=range(6)):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda seed: job(np.random.default_rng(seed)), seeds))


def mapped_index(path, rng, metric):
    rows, tenants = blobs(rng, 1500).astype("f2"), rng.integers(3, size=1500)
    index = xd.Index(rows, metric, groups=tenants)
    with xd.config(**FORCED):
        index.calibrate(blobs(rng, 600), k=4, recall=0.9)
        index.save(path)
    return xd.load(path, mmap=True), rows, tenants


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_recall_with_groups_and_removals_on_a_mapped_float16_index(metric, tmp_path):
    index, rows, tenants = mapped_index(tmp_path / "index", np.random.default_rng(0), metric)
    shares = itertools.count()

    def serve(rng):
        # Each job removes rows of its own, while the others search.
        index.remove(gone := np.arange(next(shares), 300, 6))
        queries, asking = before_a_guard_page(blobs(rng, 250)), rng.integers(3, size=250)
        truth = matrix(queries, rows, metric)
        for given, allowed in [
            ({"groups": False}, np.ones(truth.shape, bool)),
            ({"groups": asking}, asking[:, None] == tenants),
            ({"exclude": asking}, asking[:, None] != tenants),
        ]:
            values, ids = index.knn(queries, k=4, recall=0.9, **given, **FORCED)
            assert np.take_along_axis(allowed, ids, 1).all()
            assert not np.isin(ids, gone).any()
            np.testing.assert_allclose(values, np.take_along_axis(truth, ids, 1), rtol=1e-4, atol=1e-5)
            # The rows that nobody removes give a bound that holds in every state of the index.
            last = np.sort(np.where(allowed, truth, np.inf)[:, 300:], axis=1)[:, 3:4]
            assert np.mean(values <= last + 1e-5) >= 0.9

    in_threads(serve)
    np.testing.assert_array_equal(index.rows(), rows[300:])


@pytest.mark.parametrize("kind", ["bits", "frame"])
def test_reductions_over_bits_and_frames(kind):
    pd = pytest.importorskip("pandas") if kind == "frame" else None

    def job(rng):
        n, m = rng.integers(1, 90, size=2)
        if kind == "bits":
            x, y = (rng.random((count, 77)) < 0.3 for count in (n, m))
            d = 1 - (x[:, None] & y).sum(2) / (x[:, None] | y).sum(2)
            packed = (before_a_guard_page(np.packbits(each, axis=1)) for each in (x, y))
            rows, metric = [xd.Bits(each, 77, bitorder="big") for each in packed], "tanimoto"
        else:
            x, y = ({"size": rng.random(count), "kind": rng.choice(list("abc"), count)} for count in (n, m))
            gaps = abs(x["size"][:, None] - y["size"]) / np.ptp(np.append(x["size"], y["size"]))
            d = (gaps + (x["kind"][:, None] != y["kind"])) / 2
            rows, metric = [pd.DataFrame(x), pd.DataFrame(y)], "gower"
        left, right, bias = rng.integers(3, size=n), rng.integers(3, size=m), rng.random(m)
        mask, values = before_a_guard_page(rng.random((n, m)) < 0.7), before_a_guard_page(rng.random((m, 3)))
        given = {"groups": (left, right), "mask": mask, "bias": bias, "kernel": lambda xp, d: -3 * d}
        given["max_memory"] = rng.choice([2**16, 2**26]).item()
        scores = np.where(mask & (left[:, None] == right), bias - 3 * d, -np.inf)
        found = xd.reduce(*rows, metric, op="logsumexp", **given)
        np.testing.assert_allclose(found, np.logaddexp.reduce(scores, axis=1), atol=1e-5)
        found = xd.reduce(*rows, metric, values=values, **given)
        np.testing.assert_allclose(found, np.nan_to_num(scores, neginf=0) @ values, atol=1e-4)

    in_threads(job)


def test_clustering_in_little_memory():
    graphs = pytest.importorskip("scipy.sparse.csgraph")

    def job(rng):
        x = before_a_guard_page(blobs(rng, rng.integers(150, 300)).astype(float))
        d, small = matrix(x, x, "manhattan"), {"metric": "manhattan", "max_memory": 2**17}
        labels = xd.cluster.dbscan(x, radius=4, min_samples=1, **small).labels
        np.testing.assert_array_equal(labels, graphs.connected_components(d <= 4)[1])
        tree = xd.cluster.spanning_tree(x, **small)
        np.testing.assert_allclose(tree.weights, np.sort(graphs.minimum_spanning_tree(d).data))
        leaders = xd.cluster.leaders(x, radius=6, **small).indices
        assert (d[leaders].min(axis=0) <= 6).all()
        assert (d[np.ix_(leaders, leaders)] <= 6).sum() == len(leaders)
        labels, medoids, loss = xd.cluster.kmedoids(x, 5, **small)
        np.testing.assert_array_equal(labels, d[medoids].argmin(axis=0))
        assert loss == pytest.approx(d[medoids].min(axis=0).sum())
        picks = xd.cluster.farthest_points(x, 9, **small).indices
        assert picks[1:].tolist() == np.minimum.accumulate(d[picks]).argmax(axis=1)[:-1].tolist()

    in_threads(job, range(3))


def test_interrupted_jobs_leave_their_answers_unchanged(tmp_path):
    rng = np.random.default_rng(0)
    (index, *_), queries = mapped_index(tmp_path / "index", rng, "cosine"), blobs(rng, 200)
    index.remove(np.arange(100))
    calls = [
        lambda index: index.knn(queries, k=4, recall=0.9, groups=False, **FORCED).ids,
        lambda _: xd.reduce(queries, op="min", groups=np.arange(200) % 4, max_memory=2**16),
        lambda _: xd.cluster.dbscan(queries, radius=1.2).labels,
    ]
    for call in calls:
        expected, stopped = call(index), 0
        (fresh := xd.load(tmp_path / "index", mmap=True)).remove(np.arange(100))
        for after in np.unique(np.geomspace(1, 20_000, 60).astype(int)):
            events = itertools.count()

            def interrupt(frame, event, _, after=after, events=events):
                # Python itself discards an exception that strikes while a generator is being collected.
                is_ours = "xpdist" in frame.f_code.co_filename and not frame.f_code.co_flags & 0x20
                if event == "call" and is_ours and next(events) == after:
                    raise KeyboardInterrupt

            try:
                sys.setprofile(interrupt)
                call(fresh)
            except KeyboardInterrupt:
                stopped += 1
            finally:
                sys.setprofile(None)
        assert stopped > 10
        with ThreadPoolExecutor(1) as pool:
            np.testing.assert_array_equal(pool.submit(call, fresh).result(), expected)
