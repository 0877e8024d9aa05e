"""Butina, leaders, DBSCAN, spanning trees and HDBSCAN, against their definitions and other libraries."""

import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd
from xpdist.cluster import butina, dbscan, hdbscan, leaders, spanning_tree

nan = np.nan


def grid_rows(count=160, seed=0):
    """Whole numbers in blobs of several densities, with many ties and copies."""
    rng = np.random.default_rng(seed)
    blob = rng.integers(5, size=count)
    centres, spreads = rng.integers(40, size=(5, 3)), np.array([0.5, 1, 1.5, 2, 9])
    return np.round(centres[blob] + rng.normal(size=(count, 3)) * spreads[blob, None])


def plain_leaders(near, order):
    leader = np.full(len(near), -1)
    for row in order:
        if leader[row] < 0:
            leader[near[row] & (leader < 0)] = leader[row] = row
    return leader


def assert_leaders(found, near):
    assert_array_equal(found.indices, np.unique(plain_leaders(near, range(len(near)))))


def assert_butina(found, near):
    counts = (near | np.eye(len(near), dtype=bool)).sum(1)
    order = sorted(range(len(near)), key=lambda row: (counts[row], row), reverse=True)
    leader = plain_leaders(near, order)
    assert found.indices.tolist() == [row for row in order if leader[row] == row]
    assert_array_equal(found.indices[found.labels], leader)


def assert_dbscan(found, distances, radius, min_samples):
    near = (distances <= radius) | np.eye(len(distances), dtype=bool)
    core, labels = near.sum(1) >= min_samples, np.full(len(near), -1)
    for row in np.flatnonzero(core):
        front, label = [row] if labels[row] < 0 else [], labels.max() + 1
        while len(front):
            labels[front] = label
            front = np.flatnonzero(near[front].any(0) & core & (labels < 0))
    border = ~core & (near & core).any(1)
    labels[border] = labels[np.where(near & core, distances, np.inf)[border].argmin(1)]
    assert_array_equal(found.core, core, strict=True)
    assert_array_equal(found.labels, labels, strict=True)


def assert_tree(found, distances, min_samples=1):
    count = len(distances)
    if min_samples > 1:
        cores = np.sort(distances + np.diag(np.full(count, np.inf)), axis=1)[:, min_samples - 2]
        distances = np.maximum(distances, np.maximum.outer(cores, cores))
    best, outside, weights = distances[0], np.arange(count) > 0, []
    while outside.any():
        row = np.flatnonzero(outside)[np.nanargmin(best[outside])]
        weights.append(best[row])
        best, outside[row] = np.fmin(best, distances[row]), False
    assert_allclose(found.weights, np.sort(weights), 1e-6, 1e-12)
    assert_allclose(found.weights, distances[tuple(found.edges.T)], 1e-6, 1e-12)
    assert found.linkage()[-1, 3] == count


def assert_all(x, radius, metric, on_host=lambda found: found, distances=None, **options):
    distances = xd.cdist(x, metric=metric) if distances is None else distances
    given = {"radius": radius, "metric": metric, **options}
    assert_leaders(on_host(leaders(x, **given)), distances <= radius)
    assert_butina(on_host(butina(x, **given)), distances <= radius)
    assert_dbscan(on_host(dbscan(x, min_samples=4, **given)), distances, radius, 4)
    assert_tree(on_host(spanning_tree(x, min_samples=4, metric=metric, **options)), distances, 4)


def test_every_backend(backend):
    x = grid_rows(60)
    distances = abs(x[:, None] - x).sum(-1)
    assert_all(backend.asarray(x), 5, "manhattan", backend.numpy, distances)


@pytest.mark.parametrize("radius", [0, 1, 3, 7, 20, np.inf])
@pytest.mark.parametrize("seed", range(2))
def test_ties_and_copies_in_many_small_searches(radius, seed):
    x = grid_rows(seed=seed)
    distances = xd.cdist(x, metric="manhattan")
    given = {"radius": radius, "metric": "manhattan", "max_memory": 2**16}
    assert_leaders(leaders(x, **given), distances <= radius)
    assert_butina(butina(x, **given), distances <= radius)
    for min_samples in 1, 2, 6, 30, 500:
        found = dbscan(x, radius=radius, metric="manhattan", min_samples=min_samples)
        assert_dbscan(found, distances, radius, min_samples)


@pytest.mark.parametrize("min_samples", [1, 2, 5, 40, 160])
@pytest.mark.parametrize("seed", range(3))
def test_trees_with_ties_and_copies(min_samples, seed):
    x = grid_rows(seed=seed)
    found = spanning_tree(x, min_samples=min_samples, metric="manhattan")
    assert_tree(found, xd.cdist(x, metric="manhattan"), min_samples)


def test_well_separated_clusters_are_searched_across():
    rng = np.random.default_rng(0)
    x = rng.permutation(np.repeat(rng.uniform(0, 30, (20, 3)), 120, 0) + rng.normal(size=(2400, 3)) * 0.1)
    distances = xd.cdist(x, metric="manhattan")
    assert_tree(spanning_tree(x, metric="manhattan"), distances)
    assert_dbscan(dbscan(x, radius=11, metric="manhattan"), distances, 11, 5)


def test_a_link_behind_outliers_with_great_core_distances():
    # The rows nearest to each clump are outliers, whose edges weigh more than the longer one between clumps.
    rng, spokes = np.random.default_rng(0), np.eye(40)[2:]
    clumps = np.repeat([0, 1.3], 30)[:, None] * np.eye(40)[0] + rng.normal(size=(60, 40)) * 0.001
    x = np.r_[clumps, clumps[0] + spokes * 1.2, clumps[-1] + spokes * 1.2]
    for min_samples in 20, 33:
        assert_tree(spanning_tree(x, min_samples=min_samples), xd.cdist(x), min_samples)


@pytest.mark.parametrize("kind", ["bits", "sparse", "frame", "custom", "dot", "seuclidean", "gaps"])
def test_kinds_of_rows_and_measures(kind):
    x, sets = grid_rows(90), np.random.default_rng(0).random((60, 11)) < 0.3
    sets = np.r_[sets, sets[:20], np.zeros((3, 11), bool)]
    if kind == "bits":
        assert_all(xd.pack_bits(sets), np.float32(0.6), None)
    elif kind == "sparse":
        assert_all(pytest.importorskip("scipy.sparse").csr_array(sets), np.float32(0.6), "jaccard")
    elif kind == "frame":
        columns = {"size": x[:, 0], "kind": np.array([*"abc"])[x[:, 1].astype(int) % 3], "id": range(90)}
        assert_all(pytest.importorskip("pandas").DataFrame(columns), 0.11, xd.Gower(ignore=["id"]))
    elif kind == "custom":
        assert_all(x, 5, xd.custom(lambda xp, a, b: xp.abs(a - b)), max_memory=2**17)
    elif kind == "dot":
        assert_all(sets * 1.0, -3, "dot")
    elif kind == "seuclidean":
        assert_all(x, 0.4, "seuclidean", max_memory=2**17)
    else:
        x[:10, :2] = x[10:20, 2] = nan
        assert_all(x, 3.1, "nan_euclidean")


def test_a_least_similarity_includes_pairs_exactly_on_it():
    bits = xd.pack_bits(np.random.default_rng(0).random((100, 12)) < 0.4)
    similar = xd.similarity(bits, metric="tanimoto")
    assert (similar == 0.6).any()
    assert_leaders(leaders(bits, min_similarity=0.6), similar >= 0.6)
    assert_butina(butina(bits, min_similarity=0.6), similar >= 0.6)
    assert_dbscan(dbscan(bits, min_similarity=0.6), -similar, -0.6, 5)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_very_few_rows(count):
    x, zeros = np.ones((count, 2)), [0] * count
    assert leaders(x, radius=1).indices.tolist() == zeros[:1]
    assert butina(x, radius=1).labels.tolist() == dbscan(x, radius=1, min_samples=1).labels.tolist() == zeros
    assert spanning_tree(x).linkage().tolist() == [[0, 1, 0, 2]] * (count - 1)


def test_infinite_distances_are_edges():
    x = np.r_[np.arange(20), np.arange(20)][:, None] * [0, 1] + np.repeat([-1e308, 1e308], 20)[:, None] * [
        1,
        0,
    ]
    assert spanning_tree(x, metric="manhattan").weights.tolist() == [1] * 38 + [np.inf]


def test_tensors_that_require_gradients():
    torch = pytest.importorskip("torch")
    x, w = torch.tensor(grid_rows(40), requires_grad=True), torch.ones(3, requires_grad=True)
    tree = spanning_tree(x, metric="manhattan", w=w)
    assert not tree.weights.requires_grad
    assert_array_equal(tree.weights, spanning_tree(grid_rows(40), metric="manhattan").weights)


@pytest.mark.parametrize("call", [butina, leaders, dbscan, xd.duplicates])
def test_memory_when_every_row_is_within_the_radius(call):
    x = np.random.default_rng(0).random((2000, 3))
    call(x[:500], radius=9, metric="manhattan", max_memory=2**22)
    tracemalloc.start()
    try:
        call(x, radius=9, metric="manhattan", max_memory=2**22)
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dbscan(x), TypeError, "exactly one of radius and min_similarity"),
        (lambda x: butina(x, radius=nan), ValueError, "radius must be a number"),
        (lambda x: butina(x, radius=[1] * 4), TypeError, "radius must be a plain number"),
        (lambda x: leaders(x, radius=-1), ValueError, "radius must be at least 0"),
        (lambda x: dbscan(x, radius=1, min_samples=0), ValueError, "min_samples"),
        (lambda x: dbscan(x[None], radius=1), ValueError, r"shape \(rows, features\)"),
        (lambda x: spanning_tree(x, min_samples=5), ValueError, "more than the 4 rows"),
        (lambda x: leaders(x * [[1], [1], [nan], [1]], radius=1), ValueError, "row 2 of x .* NaN"),
        (lambda x: butina(x, radius=1, metric="tversky", alpha=1, beta=0), ValueError, "not symmetric"),
        (lambda x: spanning_tree(x, metric=xd.custom(lambda xp, a, b: a - b)), ValueError, "not symmetric"),
        (lambda x: spanning_tree([[1, nan], [nan, 1]], metric="gower"), ValueError, "2 sets of rows"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(np.tri(4))


def test_progress_and_pickles(capsys):
    x = grid_rows(40)
    for call, given in (butina, {"radius": 3}), (leaders, {"radius": 3}), (spanning_tree, {}):
        quiet = call(x, **given)
        assert not capsys.readouterr().err
        opened = pickle.loads(pickle.dumps(call(x, progress=True, **given)))
        assert "100%" in capsys.readouterr().err
        assert type(opened) is type(quiet)
        assert_array_equal(opened[0], quiet[0])


def test_only_hdbscan_needs_an_extra():
    code = """if True:
        import sys
        sys.modules["scipy"] = sys.modules["sklearn"] = None
        import xpdist as xd
        with xd.config(engine="portable"):
            print(xd.cluster.spanning_tree([[0], [2]]).linkage().tolist())
            xd.cluster.hdbscan([[0], [2]])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "[[0.0, 1.0, 2.0, 2.0]]"
    assert "pip install 'xpdist[sklearn]'" in done.stderr


@pytest.fixture(scope="module")
def fingerprints():
    pytest.importorskip("rdkit")
    from rdkit import Chem, RDConfig
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()[:500]
    molecules = [Chem.MolFromSmiles(line.split()[0]) for line in lines + lines[:40:3]]
    return list(map(GetMorganGenerator(radius=2, fpSize=1024).GetFingerprint, molecules))


# Both libraries round a pair that is exactly on one of these radii alike.
@pytest.mark.parametrize("radius", [0.25, 0.5, 0.75, 0.875])
def test_against_rdkit(fingerprints, radius):
    from rdkit.DataStructs import BulkTanimotoSimilarity
    from rdkit.ML.Cluster import Butina
    from rdkit.SimDivFilters import LeaderPicker

    count = len(fingerprints)
    below = [1 - s for i in range(count) for s in BulkTanimotoSimilarity(fingerprints[i], fingerprints[:i])]
    assert radius in below
    theirs, ours = Butina.ClusterData(below, count, radius, True), butina(fingerprints, radius=radius)
    assert ours.indices.tolist() == [cluster[0] for cluster in theirs]
    assert [np.flatnonzero(ours.labels == label).tolist() for label in range(len(theirs))] == [
        sorted(cluster) for cluster in theirs
    ]
    picks = LeaderPicker().LazyBitVectorPick(fingerprints, count, radius)
    assert leaders(fingerprints, radius=radius).indices.tolist() == list(picks)


@pytest.fixture(scope="module")
def digits():
    return pytest.importorskip("sklearn.datasets").load_digits().data[:600]


def test_dbscan_against_scikit_learn(digits):
    from sklearn.cluster import DBSCAN

    theirs, ours = DBSCAN(90, metric="manhattan").fit(digits), dbscan(digits, radius=90, metric="manhattan")
    assert theirs.labels_.max() > 5
    assert_array_equal(np.flatnonzero(ours.core), theirs.core_sample_indices_)
    assert_array_equal(ours.labels[ours.core], theirs.labels_[ours.core])
    assert_array_equal(ours.labels < 0, theirs.labels_ < 0)


def test_linkage_against_scipy(digits):
    from scipy.cluster.hierarchy import cophenet, is_valid_linkage, linkage

    ours = spanning_tree(digits, metric="manhattan").linkage()
    assert is_valid_linkage(ours)
    assert_array_equal(cophenet(ours), cophenet(linkage(digits, "single", "cityblock")))
    untied = np.random.default_rng(0).random((200, 3))
    assert_allclose(spanning_tree(untied).linkage(), linkage(untied, "single"), 1e-12)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"cluster_selection_method": "leaf"},
        {"max_cluster_size": 20},
        {"allow_single_cluster": True, "min_cluster_size": 200},
    ],
)
def test_hdbscan_equals_scikit_learns_without_ties(digits, params):
    from sklearn.cluster import HDBSCAN
    from sklearn.metrics import adjusted_rand_score

    from xpdist.sklearn import HDBSCAN as OURS

    x = digits + np.random.default_rng(0).normal(size=digits.shape) * 0.01
    theirs, ours = HDBSCAN(min_samples=1, copy=True, **params).fit(x), OURS(min_samples=1, **params).fit(x)
    assert adjusted_rand_score(ours.labels_, theirs.labels_) == 1
    assert_allclose(ours.probabilities_, theirs.probabilities_, 1e-9)


def test_hdbscan_with_ties_and_copies(digits):
    from sklearn.cluster import HDBSCAN
    from sklearn.metrics import adjusted_rand_score

    x = np.r_[digits, digits[:50], digits[[7] * 30]]
    theirs, ours = HDBSCAN(10, copy=True).fit(x), hdbscan(x, min_cluster_size=10)
    assert ours.labels.max() > 5
    assert adjusted_rand_score(ours.labels, theirs.labels_) > 0.97
    assert np.median(abs(ours.probabilities - theirs.probabilities_)) < 1e-9
    assert_array_equal(ours.labels[600:650], ours.labels[:50])
    with pytest.raises(ValueError, match="distances of at least 0"):
        hdbscan(digits, metric="dot")
    with pytest.raises(ValueError, match="min_cluster_size"):
        hdbscan(digits, min_cluster_size=1)


def test_rows_that_differ_only_where_the_weight_is_zero_are_searched_once(monkeypatch):
    rows, searched = np.column_stack([np.arange(500) % 2, np.arange(500.0)]), []

    def counted(queries, *corpus, **arguments):
        searched.append(len(queries))
        return xd.knn(queries, *corpus, **arguments)

    monkeypatch.setattr("xpdist.cluster._searches.knn", counted)
    assert xd.cluster.dbscan(rows, radius=0.5, w=[1, 0]).labels.tolist() == rows[:, 0].tolist()
    assert max(searched) == 2
