"""k-means, k-medoids, silhouettes and farthest points, against their definitions and other libraries."""

import pickle
import tracemalloc

import numpy as np
import pytest

import xpdist as xd
from xpdist.cluster import farthest_points, kmeans, kmedoids, silhouette


def blobs(n, k, d=4, seed=0, spread=4):
    rng = np.random.default_rng(seed)
    labels = rng.integers(k, size=n)
    return rng.standard_normal((n, d)) + spread * rng.standard_normal((k, d))[labels], labels


def grid(n, side=6, d=3):
    """Rows with many ties, and many copies."""
    return np.random.default_rng(0).integers(side, size=(n, d)).astype(float)


def iris():
    return pytest.importorskip("sklearn.datasets").load_iris(return_X_y=True)


def frame(n=90):
    rng = np.random.default_rng(0)
    age = np.where(rng.random(n) < 0.1, np.nan, rng.integers(18, 80, n))
    columns = {"age": age, "town": rng.choice(["ayr", "bath", "cork"], n), "spend": rng.lognormal(size=n)}
    return pytest.importorskip("pandas").DataFrame(columns)


def sparse(n=90):
    rng = np.random.default_rng(0)
    return pytest.importorskip("scipy.sparse").csr_array(rng.random((n, 30)) * (rng.random((n, 30)) < 0.3))


def bits(n=90):
    return xd.Bits(np.random.default_rng(0).integers(256, size=(n, 4), dtype=np.uint8), 32, bitorder="little")


KINDS = {
    "ties": lambda: (grid(90), "manhattan"),
    "frame": lambda: (frame(), "gower"),
    "sparse": lambda: (sparse(), "cosine"),
    "bits": lambda: (bits(), "tanimoto"),
    "learnt": lambda: (blobs(90, 3)[0], "mahalanobis"),
    "not 0 from itself": lambda: (bits(), "russellrao"),
    "custom": lambda: (blobs(90, 3)[0], xd.custom(lambda xp, a, b: xp.abs(a - b) ** 0.5)),
}


def max_min(matrix, k, start):
    picks, values = list(start), [np.inf] * len(start)
    gaps = matrix(picks).min(axis=0)
    while len(picks) < k:
        gaps[picks] = -np.inf
        picks.append(gaps.argmax())
        values.append(gaps.max())
        gaps = np.minimum(gaps, matrix(picks[-1:])[0])
    return picks, values


def least_loss_after_a_swap(matrix, medoids):
    rests = (matrix[np.delete(medoids, j)].min(axis=0, initial=np.inf) for j in range(len(medoids)))
    return min(np.minimum(matrix, rest).sum(axis=1).min() for rest in rests)


def plain_silhouette(matrix, labels):
    same = labels[:, None] == labels
    a = np.where(same & ~np.eye(len(labels), dtype=bool), matrix, 0).sum(axis=1) / (same.sum(axis=1) - 1)
    means = [np.where(labels == each, np.inf, matrix[:, labels == each].mean(axis=1)) for each in set(labels)]
    b = np.min(means, axis=0)
    return (b - a) / np.maximum(a, b)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_rows_gives_what_its_matrix_does(kind):
    x, metric = KINDS[kind]()
    matrix = xd.cdist(x, x, xd.measure(metric).fit(x) if kind == "learnt" else metric).astype(float)
    labels, medoids, loss = kmedoids(x, 4, metric)
    assert loss == pytest.approx(matrix[medoids].min(axis=0).sum())
    np.testing.assert_allclose(matrix[medoids[labels], np.arange(90)], matrix[medoids].min(axis=0), atol=1e-6)
    assert least_loss_after_a_swap(matrix, medoids) >= loss * (1 - 1e-6)
    np.testing.assert_allclose(silhouette(x, labels, metric), plain_silhouette(matrix, labels), atol=1e-5)
    picks, values = max_min(matrix.__getitem__, 20, [5])
    found = farthest_points(x, 20, metric, start=5)
    assert found.indices.tolist() == picks
    np.testing.assert_allclose(found.distances, values, rtol=1e-6)


def test_results_are_in_the_library_of_the_rows(backend):
    x, truth = blobs(24, 2, spread=9)
    rows, groups = backend.asarray(x), backend.asarray(truth)
    for call in (kmeans, kmedoids):
        found, expected = call(rows, 2), call(x, 2)
        np.testing.assert_array_equal(backend.numpy(found.labels), expected.labels)
        np.testing.assert_allclose(backend.numpy(found[1]), expected[1])
        assert found.loss == pytest.approx(expected.loss)
    np.testing.assert_allclose(backend.numpy(silhouette(rows, groups)), silhouette(x, truth))
    for given, host in (({}, {}), ({"groups": groups}, {"groups": truth})):
        np.testing.assert_allclose(
            backend.numpy(farthest_points(rows, 3, **given)), farthest_points(x, 3, **host)
        )


@pytest.mark.parametrize("call", [kmeans, kmedoids])
def test_the_seed_alone_decides(call):
    x = blobs(600, 1)[0]
    first = pickle.loads(pickle.dumps(call(x, 9, seed=3)))
    np.testing.assert_array_equal(first.labels, call(x, 9, seed=3, threads=1, max_memory=2**20).labels)
    assert not np.array_equal(first.labels, call(x, 9, seed=4).labels)


@pytest.mark.parametrize("call", [kmeans, kmedoids])
def test_few_far_rows_among_many_equal_ones_get_their_clusters(call):
    x = np.zeros((60_000, 2), "float32")
    x[[7, 30_000, 59_999], 0], x[1::5000, 1] = (1e3, -1e3, 2e3), 1
    assert call(x, 5).loss == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="k=6 is more than the 5 distinct rows"):
        call(x, 6)


@pytest.mark.parametrize("k", [1, 2, 25, 60])
def test_no_swap_improves_the_medoids(k):
    x = blobs(60 if k == 60 else 500, 7)[0]
    found = kmedoids(x, k)
    assert len(set(found.medoids)) == k
    assert least_loss_after_a_swap(xd.cdist(x), found.medoids) >= found.loss * (1 - 1e-12)


def test_medoids_are_as_good_as_fasterpams():
    peer, x = pytest.importorskip("kmedoids"), iris()[0]
    ours = [kmedoids(x, 6, "manhattan", seed=seed).loss for seed in range(8)]
    theirs = [peer.fasterpam(xd.cdist(x, x, "manhattan"), 6, random_state=seed).loss for seed in range(8)]
    assert np.mean(ours) <= 1.005 * np.mean(theirs)


def test_medoids_from_samples_are_near_the_best_in_linear_memory():
    x, truth = blobs(12_000, 5, d=12)
    best = sum(xd.reduce(x[truth == each]).min() for each in range(5))
    kmedoids(x[:5000], 5)
    tracemalloc.start()
    found, peak = kmedoids(x, 5, max_memory=2**23), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.loss <= 1.005 * best
    assert peak < 2**24


def test_means_are_where_scikit_learn_stays():
    x = iris()[0]
    found = kmeans(x, 5)
    theirs = (
        pytest.importorskip("sklearn.cluster").KMeans(5, init=kmeans(x, 5, rounds=0).centroids, tol=0).fit(x)
    )
    np.testing.assert_array_equal(found.labels, theirs.labels_)
    np.testing.assert_allclose(found.centroids, theirs.cluster_centers_)
    assert found.loss == pytest.approx(theirs.inertia_)


def test_the_start_finds_every_one_of_many_clusters():
    x, truth = blobs(6000, 300, d=8, spread=200)
    assert len(set(zip(kmeans(x, 300).labels, truth, strict=True))) == 300


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", ["sparse", "bits", "frame", "weights"])
def test_means_of_other_kinds_of_rows(kind, metric):
    x = {
        "sparse": sparse,
        "bits": bits,
        "frame": lambda: frame()[["spend"]].assign(one=1),
        "weights": sparse,
    }[kind]()
    dense = np.asarray(x.unpack() if kind == "bits" else x if kind == "frame" else x.toarray(), float)
    w = np.arange(30.0) if kind == "weights" else None
    labels, centroids, loss = kmeans(x, 4, metric, w=w)
    distances = xd.cdist(dense, centroids, metric, w=w) ** (2 if metric == "euclidean" else 1)
    assert loss == pytest.approx(distances.min(axis=1).sum(), rel=1e-5)
    if metric == "cosine":
        dense /= xd.cdist(dense, 0 * dense[:1], w=w)
    means = np.stack([dense[labels == each].mean(axis=0) for each in range(4)])
    np.testing.assert_allclose(xd.paired(means, centroids, metric), 0, atol=1e-5)


def test_silhouettes_equal_scikit_learns():
    (x, labels), metrics = iris(), pytest.importorskip("sklearn.metrics")
    labels[[3, 77]], labels[100] = -1, -7
    found, kept = silhouette(x, labels, max_memory=2**13), labels != -1
    np.testing.assert_allclose(found[kept], metrics.silhouette_samples(x[kept], labels[kept]), atol=1e-8)
    assert np.isnan(found[~kept]).all()
    np.testing.assert_allclose(silhouette(x, [None if each == -1 else f"c{each}" for each in labels]), found)
    assert silhouette(np.ones((4, 2)), [0, 0, 1, 1]).tolist() == [0] * 4


@pytest.mark.parametrize("start", [[0], [4000, 17, 2]])
@pytest.mark.parametrize("side", [5, 40])
def test_many_picks_break_ties_by_index_and_never_repeat(side, start):
    x = grid(5000, side)
    picks, values = max_min(lambda some: xd.cdist(x[some], x, "manhattan"), 300, start)
    np.testing.assert_array_equal(farthest_points(x, 300, "manhattan", start=start), (picks, values))


def test_picks_are_as_spread_as_rdkits():
    pickers = pytest.importorskip("rdkit.SimDivFilters.rdSimDivPickers")
    from rdkit import Chem, RDConfig
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    molecules = Chem.SmilesMolSupplier(f"{RDConfig.RDDataDir}/NCI/first_5K.smi", "\t", titleLine=False)
    prints = [GetMorganGenerator(fpSize=512).GetFingerprint(molecules[i]) for i in range(1200)]
    x = np.array([np.frombuffer(each.ToBitString().encode(), "u1") == ord("1") for each in prints])
    theirs = pickers.MaxMinPicker().LazyBitVectorPick(prints, len(prints), 150, firstPicks=[3, 9])
    assert farthest_points(x, 150, "tanimoto", start=[3, 9]).indices.tolist() == list(theirs)


@pytest.mark.parametrize("n", [90, 3000])
def test_each_group_gets_its_own_picks(n):
    x, groups = grid(n), np.random.default_rng(1).choice(np.array(["b", "a", "c", None]), n)
    groups[[1, 2, 3]], groups[[8, 5]] = "tiny", "b"
    found = farthest_points(x, 9, groups=groups, start=[8, 5], pad=True)
    for place, label in enumerate(["a", "b", "c", "tiny"]):
        numbers = np.flatnonzero(groups == label)
        k, start = min(9, len(numbers)), np.searchsorted(numbers, [8, 5]) if label == "b" else 0
        alone = farthest_points(x[numbers], k, start=start)
        assert found.indices[place].tolist() == [*numbers[alone.indices], *[-1] * (9 - k)]
        np.testing.assert_allclose(found.distances[place], [*alone.distances, *[np.nan] * (9 - k)])


GAPS = [[1, np.nan], [np.nan, 2], [3, 4]]


def test_rows_that_cannot_be_compared_count_as_farthest():
    assert farthest_points(GAPS, 3, "nan_euclidean").indices.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kmedoids(x, 0), "k must be a whole number"),
        (lambda x: kmeans(x, 13), "more than the 12 rows"),
        (lambda x: kmeans(x[:0], 1), "more than the 0 rows"),
        (lambda x: kmeans(x, 2, "manhattan"), "kmedoids takes any measure"),
        (lambda x: kmeans(GAPS, 2), "row 0 of x is at a distance of NaN"),
        (lambda x: kmeans(x * 1e200, 2), "rescale them"),
        (lambda x: kmedoids(x, 2, seed=-1), "seed must be"),
        (lambda x: kmedoids(x, 2, "dot"), "negative under 'dot'"),
        (lambda x: kmedoids(GAPS, 1, "nan_euclidean"), "nan under 'nan_euclidean'"),
        (lambda x: kmedoids(x > 2, 2, "tversky", alpha=1, beta=0.1), "not symmetric"),
        (lambda x: silhouette(GAPS, [0, 0, 1], "nan_euclidean"), "nan under 'nan_euclidean'"),
        (lambda x: silhouette(x, [0] * 11 + [-1]), "at least 2 clusters"),
        (lambda x: silhouette(x, [0, 1]), "each of 12 rows"),
        (lambda x: farthest_points(x, 13), "12 rows of x"),
        (lambda x: farthest_points(x, 2, groups=[0] * 11 + [1]), "1 rows of the smallest group"),
        (lambda x: farthest_points(x, 2, start=[1, 2, 3]), "count towards it"),
        (lambda x: farthest_points(x, 3, start=[1, 1]), "distinct row numbers"),
        (lambda x: farthest_points(x, 3, start=12), "from 0 to 11"),
    ],
)
def test_bad_arguments_say_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message):
        call(grid(12))


@pytest.mark.parametrize(
    ("call", "unit"), [(kmeans, "rounds"), (kmedoids, "candidates"), (farthest_points, "picks")]
)
def test_progress_shows_only_when_asked_for(call, unit, capsys):
    call(grid(50), 3)
    assert not capsys.readouterr().err
    call(grid(50), 3, progress=True)
    assert unit in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "large"), [("float32", 1.7e9), ("float64", 1.7e18)])
def test_a_large_constant_feature_moves_no_mean(backend, dtype, large):
    rows = np.column_stack([np.arange(1000) % 3 * 10, np.full(1000, large)]).astype(dtype)
    found = kmeans(backend.asarray(rows), 3)
    assert (found.loss, sorted(backend.numpy(found.centroids).tolist())) == (0, rows[:3].tolist())


def test_the_means_of_many_sparse_rows_are_accurate():
    labels = np.repeat([0, 1, 2], [70_000, 20_000, 10_000])
    rows = np.column_stack([labels, np.full(len(labels), 2020)]).astype("float32")
    assert kmeans(pytest.importorskip("scipy.sparse").csr_array(rows), 3).loss == 0


@pytest.mark.parametrize("scale", [1e-39, 3e38])
def test_cosine_means_do_not_depend_on_the_scale(scale):
    rows = np.random.default_rng(0).random((6, 3))
    expected = kmeans(rows, 2, "cosine").loss
    assert kmeans((rows * scale).astype("float32"), 2, "cosine").loss == pytest.approx(expected, rel=1e-4)


def test_autocast_changes_no_mean():
    torch = pytest.importorskip("torch")
    rows = torch.tensor(np.random.default_rng(0).random((200, 4)), dtype=torch.float32)
    with torch.autocast("cpu"):
        found = kmeans(rows, 3)
    assert torch.equal(found.centroids, kmeans(rows, 3).centroids)


def test_a_masked_start_is_refused():
    with pytest.raises(TypeError, match="mask would be ignored"):
        farthest_points(np.eye(3), 3, start=np.ma.array([1, 2], mask=[0, 1]))
