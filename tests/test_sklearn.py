"""The estimators pass scikit-learn's checks, and stand in for its own."""

import pickle

import numpy as np
import pytest

import xpdist as xd

pytest.importorskip("sklearn")

from scipy.sparse import csr_matrix
from sklearn import neighbors
from sklearn.base import clone
from sklearn.cluster import DBSCAN, HDBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap, trustworthiness
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from xpdist.sklearn import KNeighborsTransformer, NearestNeighbors, RadiusNeighborsTransformer

X, LABELS = make_blobs(120, n_features=4, centers=3, cluster_std=1.5, random_state=0)
QUERIES = X[::7] + 0.3


@parametrize_with_checks([NearestNeighbors(), KNeighborsTransformer(), RadiusNeighborsTransformer()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("queries", [QUERIES, None], ids=["queries", "self"])
@pytest.mark.parametrize(
    ("params", "radius"),
    [
        ({}, 2),
        ({"p": 1, "n_jobs": -1}, 4),
        ({"metric": "cosine", "n_jobs": 1}, 0.01),
        ({"metric": "seuclidean", "metric_params": {"V": [1.0, 2, 3, 4]}}, 1.5),
    ],
)
def test_searches_equal_scikit_learns(params, radius, queries):
    ours, theirs = (
        kind(n_neighbors=4, radius=radius, **params).fit(X)
        for kind in (NearestNeighbors, neighbors.NearestNeighbors)
    )
    np.testing.assert_allclose(ours.kneighbors(queries), theirs.kneighbors(queries), atol=1e-12)
    np.testing.assert_array_equal(ours.kneighbors(queries, 2, False), theirs.kneighbors(queries, 2, False))
    found, expected = ours.radius_neighbors(queries), theirs.radius_neighbors(queries, sort_results=True)
    for part, right in zip(found, expected, strict=True):
        assert (part.dtype, part.shape) == (right.dtype, right.shape)
        assert list(map(len, part)) == list(map(len, right))
        np.testing.assert_allclose(np.concatenate(part), np.concatenate(right), atol=1e-12)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("kind", [KNeighborsTransformer, RadiusNeighborsTransformer])
def test_graphs_equal_scikit_learns(kind, mode):
    ours, theirs = (each(mode=mode).fit(X) for each in (kind, getattr(neighbors, kind.__name__)))
    graph, expected = ours.transform(X), theirs.transform(X)
    assert type(graph) is type(expected)
    # A row's distance of 0 to itself must be stored.
    np.testing.assert_array_equal(graph.indptr, expected.indptr)
    np.testing.assert_allclose(graph.toarray(), expected.toarray())
    np.testing.assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())


def test_ahead_of_dbscan():
    pipeline = make_pipeline(RadiusNeighborsTransformer(radius=2.5), DBSCAN(2.5, metric="precomputed"))
    np.testing.assert_array_equal(pipeline.fit_predict(X), DBSCAN(2.5).fit_predict(X))


@pytest.mark.parametrize(
    ("kind", "reach", "read"),
    [
        (neighbors.KNeighborsRegressor, {"n_neighbors": 6}, lambda model: model.predict(QUERIES)),
        (neighbors.RadiusNeighborsClassifier, {"radius": 3}, lambda model: model.predict(QUERIES)),
        (neighbors.RadiusNeighborsRegressor, {"radius": 3}, lambda model: model.predict(QUERIES)),
        (neighbors.LocalOutlierFactor, {"n_neighbors": 6}, lambda model: model[-1].negative_outlier_factor_),
        (Isomap, {"n_neighbors": 45}, lambda model: model[-1].dist_matrix_),
    ],
)
def test_ahead_of_the_other_estimators_in_the_manual(kind, reach, read):
    transformer = RadiusNeighborsTransformer if "radius" in reach else KNeighborsTransformer
    target = LABELS.astype(float)
    ours = make_pipeline(transformer(**reach), kind(metric="precomputed", **reach)).fit(X, target)
    np.testing.assert_allclose(read(ours), read(make_pipeline(kind(**reach)).fit(X, target)))


def test_hdbscan_takes_the_whole_matrix():
    labels = HDBSCAN(metric="precomputed", copy=True).fit_predict(xd.cdist(X))
    np.testing.assert_array_equal(labels, HDBSCAN(copy=True).fit_predict(X))


def test_ahead_of_tsne():
    tsne = TSNE(
        perplexity=10, metric="precomputed", init="random", max_iter=300, random_state=0, method="barnes_hut"
    )
    embedded = make_pipeline(KNeighborsTransformer(n_neighbors=31), tsne).fit_transform(X)
    assert trustworthiness(X, embedded) > 0.9


def test_ahead_of_a_classifier_in_a_grid_search():
    classifier = neighbors.KNeighborsClassifier(metric="precomputed")
    pipeline = make_pipeline(KNeighborsTransformer(), classifier)
    ours = GridSearchCV(pipeline, {"kneighborstransformer__p": [1, 3]}, cv=3).fit(X, LABELS)
    theirs = GridSearchCV(neighbors.KNeighborsClassifier(), {"p": [1, 3]}, cv=3).fit(X, LABELS)
    np.testing.assert_array_equal(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(QUERIES), theirs.predict(QUERIES))


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("metric", ["gower", xd.Gower(weights={"colour": 2})], ids=["name", "object"])
def test_gower_on_a_frame(library, metric):
    colours = [None if row % 9 == 0 else "rgb"[label] for row, label in enumerate(LABELS)]
    frame = pytest.importorskip(library).DataFrame({"size": X[:, 0], "colour": colours})
    train, test = frame[:90], frame[90:]
    classifier = neighbors.KNeighborsClassifier(1, metric="precomputed")
    pipeline = clone(make_pipeline(KNeighborsTransformer(metric=metric), classifier)).fit(train, LABELS[:90])
    nearest = xd.knn(test, train, k=1, metric=metric).indices[:, 0]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(test), LABELS[nearest])
    assert list(pipeline.feature_names_in_) == ["size", "colour"]
    with pytest.raises(TypeError, match=r"'colour'.*gower"):
        NearestNeighbors().fit(frame)


def test_fingerprints():
    bits = xd.pack_bits(np.random.default_rng(0).random((30, 70)) < 0.3)
    searcher = NearestNeighbors(metric="tanimoto").fit(bits)
    assert searcher.n_features_in_ == 70
    np.testing.assert_array_equal(searcher.kneighbors(bits[:3]), xd.knn(bits[:3], bits, k=5))


@pytest.mark.parametrize("params", [{}, {"p": 1}, {"metric": "cosine"}])
def test_sparse_rows(params):
    rows = X * (X > -2)
    found = NearestNeighbors(**params).fit(csr_matrix(rows)).kneighbors(csr_matrix(QUERIES))
    np.testing.assert_allclose(found[0], xd.knn(QUERIES, rows, k=5, **params).values, atol=1e-12)


def test_changing_the_rows_after_fit_changes_nothing():
    rows = X.copy()
    searcher = NearestNeighbors().fit(rows)
    rows[:] = 0
    np.testing.assert_array_equal(searcher.kneighbors(QUERIES), xd.knn(QUERIES, X, k=5))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (NearestNeighbors(n_neighbors=0), "n_neighbors"),
        (NearestNeighbors(radius=-1), "radius"),
        (KNeighborsTransformer(mode="weights"), "mode"),
        (RadiusNeighborsTransformer(metric="cosin"), "unknown metric"),
        (RadiusNeighborsTransformer(device="gpu"), "device"),
    ],
)
def test_bad_parameters_are_refused_by_fit(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)


def test_too_many_neighbours():
    with pytest.raises(ValueError, match=r"n_samples = 120 .* lower n_neighbors"):
        NearestNeighbors(n_neighbors=120).fit(X).kneighbors()


@pytest.mark.parametrize("metric", ["minkowski", "gower"])
def test_tensors_give_what_arrays_give(metric):
    tensor = pytest.importorskip("torch").tensor(X, requires_grad=True)
    found, expected = (KNeighborsTransformer(metric=metric).fit_transform(rows) for rows in (tensor, X))
    np.testing.assert_array_equal(found.toarray(), expected.toarray())


def test_the_default_that_is_not_used_may_be_none():
    assert NearestNeighbors(n_neighbors=1, radius=None).fit(X).kneighbors(X[3:4])[1].tolist() == [[3]]
    assert NearestNeighbors(n_neighbors=None, radius=0).fit(X).radius_neighbors(X[3:4])[1][0].tolist() == [3]
    with pytest.raises(ValueError, match=r"use sklearn\.neighbors"):
        NearestNeighbors(metric="precomputed").fit(X)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("metric", ["minkowski", "hamming"])
def test_a_column_of_vectors(library, metric):
    frame = pytest.importorskip(library).DataFrame({"vector": X.tolist()})
    for rows in frame, frame["vector"]:
        searcher = NearestNeighbors(metric=metric).fit(rows)
        assert searcher.n_features_in_ == 4
        for queries in rows[:3], X[:3]:
            np.testing.assert_array_equal(searcher.kneighbors(queries), xd.knn(X[:3], X, k=5, metric=metric))


@pytest.mark.parametrize("params", [{}, {"metric": None}])
def test_booleans_count_as_numbers(params):
    found = NearestNeighbors(**params).fit(X > 0).kneighbors()
    np.testing.assert_array_equal(found, xd.knn(X > 0, k=5, metric="euclidean"))


@pytest.mark.parametrize(("p", "sparse"), [(1, True), (2, True), (3, False)])
def test_the_tags_say_which_orders_take_sparse_rows(p, sparse):
    for params in {"p": p}, {"metric_params": {"p": p}}, {"metric": xd.measure("minkowski", p=p)}:
        assert get_tags(NearestNeighbors(**params)).input_tags.sparse is sparse


def test_a_frame_keeps_its_names_for_weights_and_its_long_integers():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [0.0, 1, 9], "b": [0.0, 9, 1]})
    fitted = NearestNeighbors(n_neighbors=2, metric_params={"w": {"b": 0, "a": 1}}).fit(frame)
    assert fitted.kneighbors(frame[:1])[1].tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="would round"):
        NearestNeighbors(n_neighbors=1).fit(frame.assign(a=2**60 + np.array([0, 1, 5]))).kneighbors()
