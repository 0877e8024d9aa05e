"""Groups, candidates, selective masks, bounds and listed pairs, against the whole matrix of exact values."""

import tracemalloc

import numpy as np
import pytest
from support.cases import main_cases
from support.searches import check_knn, check_within, exact_matrix

import xpdist as xd


def drawn(seed, n=23, m=90, d=5, lead=()):
    """Small whole numbers, which make many ties."""
    rng = np.random.default_rng(seed)
    return rng, *(rng.integers(0, 4, (*lead, count, d)).astype("float32") for count in (n, m))


def manhattan(x, y):
    return np.abs(x[..., :, None, :] - y[..., None, :, :]).sum(-1)


def random_filters(rng, n, m, alone):
    """Some of the arguments that choose pairs, and the pairs that they allow."""
    given, allowed = {}, ~np.eye(n, m, dtype=bool) if alone else np.ones((n, m), bool)
    for name, kinds, compare in (("groups", 6, np.equal), ("exclude", 4, np.not_equal)):
        if rng.random() < (0.7 if name == "groups" else 0.3):
            left, right = rng.integers(-1, kinds, n), rng.integers(-1, kinds + 1, m)
            left, right = (np.sort(left), np.sort(right)) if rng.random() < 0.3 else (left, right)
            is_one = alone and rng.random() < 0.6
            given[name] = left if is_one else (left, right)
            allowed &= compare(left[:, None], left if is_one else right)
    if rng.random() < 0.4:
        given["mask"] = (rng.random(m) < rng.choice([0, 0.1, 0.9])) & (
            rng.random(rng.choice([1, n]))[:, None] < 0.9
        )
        allowed &= given["mask"]
    if rng.random() < 0.3:
        given["candidates"] = rng.integers(-1, m, (n, rng.choice([0, 1, 40])))
        allowed &= (given["candidates"][:, :, None] == np.arange(m)).any(1)
    return given, allowed


def on(backend, given):
    return {
        name: tuple(map(backend.asarray, value)) if isinstance(value, tuple) else backend.asarray(value)
        for name, value in given.items()
    }


@pytest.mark.parametrize("seed", range(24))
def test_filters_combine(backend, seed):
    if backend.name == "triton-interpreter" and seed > 7:
        pytest.skip("the interpreter is slow")
    rng, x, y = drawn(seed, d=600 if seed % 4 == 1 else 5)
    alone = seed % 3 == 0
    x = y if alone else x
    x, y = (rows.astype("int16") for rows in (x, y)) if seed % 5 == 2 else (x, y)
    given, allowed = random_filters(rng, len(x), len(y), alone)
    exact, rows = manhattan(x, y), [y] if alone else [x, y]
    options = {
        "metric": "manhattan",
        **on(backend, given),
        **({"max_memory": 30_000} if seed % 4 == 2 else {}),
    }
    rows, radii = (
        [backend.asarray(each) for each in rows],
        np.sort(exact)[:, 30] + rng.integers(-1, 2, len(x)),
    )
    check_knn(backend.numpy(xd.knn(*rows, k=4, pad=True, **options)), exact, allowed)
    found = backend.numpy(xd.within(*rows, radius=backend.asarray(radii), **options))
    check_within(found, exact, radii[:, None], allowed)


@pytest.mark.parametrize("seed", range(30))
def test_filters_combine_in_an_index_of_several_segments(seed):
    rng, x, y = drawn(seed, d=700)
    alone, index = seed % 2 == 0, xd.Index(y[:70], "manhattan")
    index.add(y[70:].astype("float16"))
    x = y if alone else x
    given, allowed = random_filters(rng, len(x), len(y), alone)
    exact, queries = xd.cdist(x, y, "manhattan"), None if alone else x
    check_knn(index.knn(queries, k=3, pad=True, **given), exact, allowed)
    check_within(index.within(queries, radius=860, **given), exact, 860, allowed)


@main_cases
def test_measures_take_groups_candidates_and_farthest(backend, case):
    if backend.name == "triton-interpreter" and case.name not in ("euclidean", "tanimoto", "dot"):
        pytest.skip("the interpreter is slow")
    x, y = case.draw("float32", (6, 12), (40, 12))
    keywords, rows, rng = (
        case.keywords(x),
        [backend.asarray(each) for each in (x, y)],
        np.random.default_rng(0),
    )
    exact = backend.numpy(xd.paired(rows[0][:, None, :], rows[1][None, :, :], **keywords))
    groups, candidates = (rng.integers(3, size=6), rng.integers(3, size=40)), rng.integers(40, size=(6, 9))
    found = xd.knn(*rows, k=3, groups=groups, **keywords)
    check_knn(backend.numpy(found), exact, groups[0][:, None] == groups[1])
    found = xd.knn(*rows, k=3, candidates=candidates, **keywords)
    check_knn(backend.numpy(found), exact, (candidates[:, :, None] == np.arange(40)).any(1))
    found = backend.numpy(xd.knn(*rows, k=3, farthest=True, **keywords))
    check_knn(found._replace(values=-found.values), -exact)


@pytest.mark.parametrize("shared", [False, True])
def test_batches_may_have_their_own_groups_and_candidates(backend, shared):
    rng, x, y = drawn(0, n=7, m=30, lead=(2, 3))
    y = y[0, 0] if shared else y
    exact, rows = manhattan(x, y), (backend.asarray(x), backend.asarray(y))
    for labels in ((3, 7), (2, 1, 30)), ((7,), (30,)):
        left, right = (rng.integers(3, size=shape) for shape in labels)
        found = xd.knn(*rows, k=3, metric="manhattan", groups=(left, right), pad=True)
        check_knn(backend.numpy(found), exact, left[..., None] == right[..., None, :])
    candidates = rng.integers(-1, 30, (3, 7, 8))
    found = xd.knn(*rows, k=3, metric="manhattan", candidates=candidates, pad=True)
    check_knn(backend.numpy(found), exact, (candidates[..., None] == np.arange(30)).any(-2))


def test_a_missing_label_is_in_no_group():
    rows, labels = np.arange(6.0)[:, None], ["b", None, "a", "b", None, "a"]
    assert xd.knn(rows, k=1, groups=labels, pad=True).indices[:, 0].tolist() == [3, -1, 5, 0, -1, 2]
    found = xd.within(rows[:3], rows, radius=9, groups=([1.5, np.nan, 7], [np.nan, 1.5, 2, 1.5, np.nan, 0]))
    assert found.edges().tolist() == [[1, 3], [0, 0]]
    assert xd.knn(rows, k=1, exclude=labels).indices[:, 0].tolist() == [1, 0, 1, 2, 3, 4]


def test_frames_bits_and_sparse_rows_are_gathered():
    pd, sparse = pytest.importorskip("pandas"), pytest.importorskip("scipy.sparse")
    rng, _, y = drawn(3, m=1300, d=9)
    frame = pd.DataFrame({"a": y[:, 0], "b": np.array(list("pqrs"))[y[:, 1].astype(int)], "c": y[:, 2] > 1})
    kinds = (
        (frame, xd.Gower().fit(frame)),
        (xd.pack_bits(y > 1), "tanimoto"),
        (sparse.csr_array(y), "manhattan"),
    )
    labels, i, j = rng.integers(40, size=1300), rng.integers(1300, size=50), rng.integers(1300, size=50)
    for rows, metric in kinds:
        for given in {"groups": labels}, {"mask": labels == 3}, {"candidates": np.tile(j[:9], (1300, 1))}:
            allowed = labels[:, None] == labels if "groups" in given else given.get("mask")
            allowed = np.isin(np.arange(1300), j[:9]) if allowed is None else allowed
            found = xd.knn(rows, k=3, metric=metric, **given)
            every = xd.paired(rows, rows, metric, pairs=(np.arange(60)[:, None], np.arange(1300)))
            some = xd.Neighbours(found.values[:60], found.indices[:60])
            check_knn(some, every, (allowed & ~np.eye(1300, dtype=bool))[:60])
        matrix = xd.cdist(rows, rows, metric)
        np.testing.assert_allclose(xd.paired(rows, rows, metric, pairs=(i, j)), matrix[i, j], atol=1e-6)
        farthest = xd.knn(rows, k=1, metric=metric, farthest=True).values[:, 0]
        np.testing.assert_allclose(farthest, matrix.max(1), atol=1e-6)


def test_the_farthest_rows_come_before_nan(backend):
    corpus = backend.asarray([[1.0, 0], [np.nan, 0], [-3, 0], [3, 0], [0, 2]])
    found = backend.numpy(xd.knn(backend.asarray([[0.0, 0]]), corpus, k=5, farthest=True))
    assert found.indices.tolist() == [[2, 3, 4, 0, 1]]
    found = backend.numpy(xd.knn(corpus[:1, :], corpus, k=5, farthest=True, similarity=True))
    assert found.indices.tolist() == [[2, 4, 0, 3, 1]]
    np.testing.assert_allclose(found.values, [[-1, 0, 1, 1, np.nan]], atol=1e-12)


def test_k_with_a_bound_pads(backend):
    _, x, y = drawn(1, n=5, m=12)
    exact, rows = exact_matrix(backend, x, y, "euclidean"), (backend.asarray(x), backend.asarray(y))
    for radius in float(exact[0, 0]), exact[:, 3]:
        found = backend.numpy(xd.knn(*rows, k=12, radius=radius))
        check_knn(found, exact, exact <= np.reshape(radius, (-1, 1)))
    assert xd.knn(*rows, k=20, radius=1).indices.shape == (5, 20)
    alike = exact_matrix(backend, x, y, "cosine", similarity=True)
    least = np.sort(alike)[:, -3]
    found = backend.numpy(xd.knn(*rows, k=12, min_similarity=least))
    np.testing.assert_array_equal((found.indices >= 0).sum(1), (alike >= least[:, None]).sum(1))
    np.testing.assert_array_equal(found.values[:, 0], alike.max(1))
    matches = backend.numpy(xd.within(*rows, min_similarity=least, groups=([0] * 5, [0] * 12)))
    np.testing.assert_array_equal(matches.indices, found.indices[found.indices >= 0])


@pytest.mark.parametrize("stored", ["float32", "int16"])
def test_listed_pairs(backend, stored):
    rng, x, y = drawn(2)
    exact, rows = exact_matrix(backend, x, y, "cosine"), [backend.asarray(each, stored) for each in (x, y)]
    for i, j in (rng.integers(-1, 23, (9, 1)), rng.integers(-1, 90, 30)), (3, [4, 5]), ([], []), (-1, 0):
        i, j = np.asarray(i, int), np.asarray(j, "int32")
        found = xd.paired(*rows, "cosine", pairs=(backend.asarray(i), j), max_memory=20_000)
        np.testing.assert_array_equal(backend.numpy(found), np.where((i < 0) | (j < 0), np.nan, exact[i, j]))


def test_results_become_graphs(backend):
    rows = backend.asarray([[0.0], [1], [3], [9]])
    for found in xd.knn(rows, k=2, radius=2), xd.within(rows, radius=2):
        assert backend.numpy(found.edges()).tolist() == [[1, 0, 2, 1], [0, 1, 1, 2]]
    assert backend.numpy(found.row(1)).indices.tolist() == [0, 2]
    assert found.row(-1).values.shape == (0,)
    with pytest.raises(IndexError, match="4 queries"):
        found.row(4)
    pytest.importorskip("scipy")
    graph = xd.knn(rows[:2, :], rows, k=2).to_scipy()
    assert (graph.nnz, graph.toarray().tolist()) == (4, [[0, 1, 0, 0], [1, 0, 0, 0]])


ROWS = np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"groups": [0, 0, 1, 1], "corpus": ROWS}, "groups must be a tuple"),
        ({"groups": [0, 1]}, "groups must hold one label for each of 4 rows"),
        ({"groups": (list("abcd"), [1, 2, 3, 4])}, "groups has text for the queries but numbers"),
        ({"groups": [0, 0, 0, 1]}, "0 rows that the filters leave for query 3"),
        ({"candidates": [[1], [4], [0], [0]]}, "candidates holds 4, but there are 4 rows"),
        ({"candidates": [[1], [-2], [0], [0]]}, "candidates holds -2"),
        ({"candidates": [[1.0]] * 4}, "integers"),
        ({"candidates": [1, 2, 3, 0]}, r"shape \(4, c\)"),
        ({"candidates": [[1], [1], [0], [0]]}, "0 rows that the filters leave for query 1"),
        ({"farthest": True, "radius": 1}, "farthest=True takes no radius"),
        ({"similarity": True, "radius": 1}, "use min_similarity"),
        ({"radius": 1, "min_similarity": 0.5}, "exactly one"),
        ({"radius": [1, 2]}, r"shape \(4,\) with one for each query"),
        ({"radius": [1, 2, np.nan, 3]}, "not NaN"),
    ],
)
def test_bad_choices_raise(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xd.knn(ROWS, k=1, **given)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([[0], [1]], "pass tuple"),
        (([0, 1], [0, 1, 2]), "do not broadcast"),
        (([0], [4]), r"pairs\[1\] holds 4"),
        (([True], [1]), "integers"),
    ],
)
def test_bad_pairs_raise(pairs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xd.paired(ROWS, ROWS, pairs=pairs)


def test_chosen_rows_are_not_all_copied():
    rng = np.random.default_rng(0)
    corpus, limit = rng.random((20_000, 128), "float32"), 2**21
    numbers, labels = rng.integers(20_000, size=(200, 300)), rng.integers(50, size=20_000)
    calls = (
        lambda: xd.knn(corpus[:200], corpus, k=2, candidates=numbers, max_memory=limit),
        lambda: xd.knn(corpus, k=1, groups=labels, max_memory=limit),
        lambda: xd.paired(corpus, corpus, pairs=(numbers[:50, :1], numbers[:50]), max_memory=limit),
    )
    for call in calls:
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * limit


def test_dask_chooses_the_same_pairs():
    da = pytest.importorskip("dask.array")
    for seed in range(12):
        rng, x, y = drawn(seed)
        x = y if seed % 2 else x
        given, allowed = random_filters(rng, len(x), len(y), x is y)
        rows = [da.from_array(each, (10 if each is y else 15, -1)) for each in ([y] if x is y else [x, y])]
        rows = [rows[0].rechunk((40, -1))] if x is y else rows
        exact, radii = xd.cdist(x, y, "manhattan"), rng.integers(2, 7, len(x))
        found = xd.knn(*rows, k=4, metric="manhattan", radius=radii, **given)
        check_knn(xd.Neighbours(*da.compute(*found)), exact, allowed & (exact <= radii[:, None]))
        check_within(
            xd.within(*rows, radius=radii, metric="manhattan", **given), exact, radii[:, None], allowed
        )
    found = xd.knn(*rows, k=2, metric="manhattan", farthest=True)
    np.testing.assert_array_equal(found.values.compute()[:, 0], exact.max(1))
    found, expected = (xd.within(each, min_similarity=0.9) for each in (rows[0], y))
    assert all(map(np.array_equal, found, expected))


def test_a_negative_label_equals_no_unsigned_one():
    labels = np.array([-1]), np.array([2**64 - 1], "uint64")
    assert xd.knn([[0]], [[1]], k=1, groups=labels, pad=True).indices == -1
