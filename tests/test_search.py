"""knn and within against the reference, with filters, ties and hard data."""

import itertools

import numpy as np
import pytest
from support.cases import Case, assert_ordered, every_case, main_cases

import xpdist as xd


def all_paired(backend, a, b, **keywords):
    """The matrix of exactly the values that search must return and judge by."""
    return backend.numpy(xd.paired(a[:, None, :], b[None, :, :], **keywords))


def check_matches(found, values, inside, descending=False):
    assert found.offsets.dtype == found.indices.dtype == np.int64
    assert found.offsets.tolist() == [0, *np.cumsum(inside.sum(1))]
    for query, (start, stop) in enumerate(itertools.pairwise(found.offsets)):
        own, indices = found.values[start:stop], found.indices[start:stop]
        assert sorted(indices) == np.flatnonzero(inside[query]).tolist()
        np.testing.assert_array_equal(own, values[query, indices])
        if descending:
            assert (np.diff(own) <= 0).all()
        else:
            assert_ordered(own, indices)


@every_case
def test_knn_finds_the_true_neighbours(backend, dtype, case):
    x, y = case.draw(dtype, (9, 12), (140, 12))
    found = xd.knn(backend.asarray(x), backend.asarray(y), k=6, **case.keywords(x))
    case.check_neighbours(backend.numpy(found), x, y)


@every_case
def test_within_is_inclusive_on_the_values_of_paired(backend, case):
    x, y = case.draw("float32", (7, 12), (60, 12))
    a, b, keywords = backend.asarray(x), backend.asarray(y), case.keywords(x)
    values = all_paired(backend, a, b, **keywords)
    radius = np.sort(values, axis=None)[50]
    check_matches(backend.numpy(xd.within(a, b, radius=radius, **keywords)), values, values <= radius)


@pytest.mark.parametrize("name", ["cosine", "tanimoto", "dot", "jaccard"])
def test_searches_by_similarity(backend, dtype, name):
    a, b = map(backend.asarray, Case(name, {}).draw(dtype, (7, 20), (60, 20)))
    values = all_paired(backend, a, b, metric=name, similarity=True)
    least = np.sort(values, axis=None)[-50]
    check_matches(
        backend.numpy(xd.within(a, b, min_similarity=least, metric=name)), values, values >= least, True
    )
    found = backend.numpy(xd.knn(a, b, k=5, metric=name, similarity=True))
    np.testing.assert_array_equal(found.indices, np.argsort(-values, stable=True)[:, :5])
    np.testing.assert_array_equal(found.values, np.take_along_axis(values, found.indices, 1))


@main_cases
@pytest.mark.parametrize("k", [1, 33, 270])
def test_any_k_gives_the_values_of_paired(backend, case, k):
    x, y = case.draw("float32", (3, 37), (270, 37))
    a, b = backend.asarray(x), backend.asarray(y)
    found, values = (
        backend.numpy(xd.knn(a, b, k=k, metric=case.name)),
        all_paired(backend, a, b, metric=case.name),
    )
    case.check_neighbours(found, x, y)
    np.testing.assert_array_equal(found.values, np.take_along_axis(values, found.indices, 1))


@main_cases
@pytest.mark.parametrize(
    ("stored", "max_memory"), [("float32", None), ("float32", 30_000), ("int16", 30_000)]
)
def test_filters_combine_in_a_self_search(backend, case, stored, max_memory):
    x = np.round(case.draw("float32", (50, 16))[0] * 20)
    mask, labels = np.random.default_rng(1).random((50, 50)) < 0.7, np.arange(50) % 7
    allowed = mask & (labels[:, None] != labels[::-1]) & ~np.eye(50, dtype=bool)
    a = backend.asarray(x, stored)
    keywords = {
        "metric": case.name,
        "mask": mask,
        "exclude": (labels, labels[::-1]),
        "max_memory": max_memory,
    }
    case.check_neighbours(backend.numpy(xd.knn(a, k=4, **keywords)), x, x, allowed)
    values = all_paired(backend, a, a, metric=case.name)
    radius = np.quantile(values, 0.1, method="lower")
    check_matches(
        backend.numpy(xd.within(a, radius=radius, **keywords)), values, allowed & (values <= radius)
    )


@pytest.mark.parametrize("shape", [(30,), (4, 1), (1, 30), (2, 1, 30), (2, 4, 30)])
def test_batches_and_masks_broadcast(backend, shape):
    case = Case("euclidean", {})
    x, y = case.draw("float32", (2, 4, 3), (30, 3))
    mask = np.random.default_rng(0).random(shape) < (0.6 if shape[-1] > 1 else 2)
    found = xd.knn(backend.asarray(x), backend.asarray(y), k=3, mask=backend.asarray(mask))
    case.check_neighbours(backend.numpy(found), x, y, mask)


@pytest.mark.parametrize(("left", "right"), [((3,), (3,)), ((), (2,)), ((2, 1), (3,))])
def test_each_batch_searches_its_own_corpus(backend, left, right):
    case = Case("cosine", {})
    x, y = case.draw("float32", (*left, 5, 3), (*right, 40, 3))
    case.check_neighbours(
        backend.numpy(xd.knn(backend.asarray(x), backend.asarray(y), k=2, metric="cosine")), x, y
    )


def test_padding_comes_after_nan(backend):
    query, rows = backend.asarray([[0.0]]), backend.asarray([[np.nan], [1], [np.inf], [2]])
    found = backend.numpy(xd.knn(query, rows, k=6, mask=[True, False, True, True], pad=True))
    assert found.indices.tolist() == [[3, 2, 0, -1, -1, -1]]
    np.testing.assert_array_equal(found.values, [[2, np.inf, np.nan, np.nan, np.nan, np.nan]])
    with pytest.raises(ValueError, match=r"k=4 is more than the 3 rows .* query 0.*pad=True"):
        xd.knn(query, rows, k=4, mask=[True, False, True, True])


@pytest.mark.parametrize(
    "labels",
    [
        (["a", "b"], ["a", "b", "c"]),
        ([1.0, 2.0], [1, 2, 3]),
        ([0.25, 0.5], [0.25, 0.5, np.nan]),
        (["a", "b"], ["a", "b", None]),
        ([2**53, 2**53 + 1], [2**53, 2**53 + 1, 0]),
    ],
)
def test_exclude_compares_labels_by_value(labels):
    assert xd.knn([[0], [0]], [[0], [1], [2]], k=2, exclude=labels).indices.tolist() == [[1, 2], [0, 2]]


def test_a_missing_label_excludes_nothing():
    for missing in (None, np.nan):
        assert xd.knn([[0]], [[0], [1]], k=1, exclude=([missing], [missing, "a"])).indices == 0


def hard_rows(kind, rng, count):
    rows = rng.normal(size=(count, 32))
    centres = np.random.default_rng(5).normal(size=(3, 32))
    match kind:
        case "tight clusters":
            return centres[np.sort(rng.integers(3, size=count))] + 1e-3 * rows
        case "equal rows":
            return np.tile(centres[0], (count, 1))
        case "giant row":
            rows[1] *= 1e12
        case "giant column":
            rows[:, 2] *= 1e6
        case "offset":
            rows += 1e4
        case "tiny" | "huge":
            rows *= 1e-30 if kind == "tiny" else 1e30
        case "not finite":
            rows[[0, 3], [1, 4]] = np.nan, np.inf
        case "empty rows":
            rows[::3] = 0
    return rows


HARD = [
    "tight clusters",
    "equal rows",
    "giant row",
    "giant column",
    "offset",
    "tiny",
    "huge",
    "not finite",
    "empty rows",
]


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("name", ["euclidean", "cosine", "tanimoto"])
def test_hard_data(backend, name, kind):
    case, rng = Case(name, {}), np.random.default_rng(0)
    x, y = (hard_rows(kind, rng, count).astype("float32") for count in (5, 150))
    if kind == "not finite" and name != "euclidean":
        y[3] = x[3] = np.nan
    if kind == "not finite":
        y[3] = -y[3]
    a, b = backend.asarray(x), backend.asarray(y)
    case.check_matrix(backend.numpy(xd.cdist(a, b, name)), x, y)
    case.check_neighbours(backend.numpy(xd.knn(a, b, k=7, metric=name)), x, y)


def test_matches_as_csr_keep_zero_distances_and_the_corpus_size():
    pytest.importorskip("scipy")
    found = xd.within([[0], [9]], [[1], [0], [50]], radius=1)
    graph = found.to_scipy()
    assert (graph.shape, graph.indices.tolist(), graph.data.tolist()) == ((2, 3), [1, 0], [0, 1])
    graph.sort_indices()
    assert found.indices.tolist() == [1, 0]


def test_equal_similarities_go_by_index_unless_they_hide_a_difference(backend):
    # These similarities round together more often than their distances do.
    angles = np.linspace(0.30001, 0.3, 300)
    corpus = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype("float32")
    query, corpus = backend.asarray(np.array([[1, 0]], "float32")), backend.asarray(corpus)
    for found in (xd.knn(query, corpus, k=300, similarity=True), xd.within(query, corpus, min_similarity=0)):
        values, indices = (backend.numpy(field).ravel() for field in found[:2])
        assert len(set(values)) < 100
        np.testing.assert_array_equal(np.lexsort((indices, -values)), np.arange(300))
    near = backend.asarray(np.array([[1, 2e-5], [1, 1e-5]], "float32"))
    assert backend.numpy(xd.knn(query, near, k=2, similarity=True).indices).tolist() == [[1, 0]]
