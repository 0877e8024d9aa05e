"""A search to a stated recall reaches it, and what it returns is exact and in order."""

import math
import pickle

import numpy as np
import pytest
from support.files import description

import xpdist as xd
from xpdist._partition.calibration import Evidence

FORCED = {"plan": {"partition": True}}


def clustered(count, seed, features=12):
    """Overlapping clusters of unequal sizes, which are the same for every seed."""
    centres, rng = np.random.default_rng(99).normal(size=(40, features)), np.random.default_rng(seed)
    return (
        centres[(rng.random(count) ** 3 * 40).astype(int)] + rng.normal(size=(count, features)) / 2
    ).astype("f4")


QUERIES, CORPUS = clustered(600, 0), clustered(2000, 1)


def share_found(found, exact):
    return np.mean(np.asarray(found.values) <= np.asarray(exact.values)[:, -1:])


def check_lists(found, queries, corpus, metric=None, allowed=True, recall=0.9):
    """The lists are full, in order, allowed and exact, and some neighbours but not too many were missed."""
    values, indices = found
    matrix = np.where(allowed, xd.cdist(queries, corpus, metric), np.inf)
    assert indices.min() >= 0
    np.testing.assert_allclose(values, np.take_along_axis(matrix, indices, 1), rtol=1e-4, atol=1e-5)
    assert ((np.diff(values) > 0) | ((np.diff(values) == 0) & (np.diff(indices) > 0))).all()
    last = np.sort(matrix, axis=1)[:, indices.shape[1] - 1, None]
    reached = np.mean(np.take_along_axis(matrix, indices, 1) <= last)
    assert recall <= reached < 1
    return reached


def test_every_backend_can_be_forced_to_partition(backend):
    queries, corpus = QUERIES[:150], CORPUS[:300]
    found = xd.knn(backend.asarray(queries), backend.asarray(corpus), k=4, recall=0.7, **FORCED)
    assert found.recall == pytest.approx(
        check_lists(backend.numpy(found), queries, corpus, recall=0.7), abs=0.06
    )


@pytest.mark.parametrize("metric", ["cosine", "manhattan", "dot", "canberra"])
def test_measures(metric):
    check_lists(xd.knn(QUERIES, CORPUS, k=5, metric=metric, recall=0.9, **FORCED), QUERIES, CORPUS, metric)


@pytest.mark.parametrize("options", [{}, {"max_memory": 2**20}, {"threads": 1}], ids=str)
def test_ties_go_by_index_and_options_change_nothing(options):
    queries, corpus = np.round(QUERIES[:, :6]), np.round(CORPUS[:, :6])
    found = xd.knn(queries, corpus, k=5, recall=0.9, **FORCED, **options)
    check_lists(found, queries, corpus)
    if "max_memory" not in options:
        np.testing.assert_array_equal(
            found.indices, xd.knn(queries, corpus, k=5, recall=0.9, **FORCED).indices
        )


@pytest.mark.parametrize("shape", [(2000,), (600, 2000)])
def test_masks(shape):
    mask = np.random.default_rng(0).random(shape) < 0.2
    check_lists(xd.knn(QUERIES, CORPUS, k=5, mask=mask, recall=0.9, **FORCED), QUERIES, CORPUS, allowed=mask)


@pytest.mark.parametrize("labels", [None, np.arange(2000) % 3])
def test_a_graph_leaves_each_row_out_of_its_own_list(labels):
    allowed = ~np.eye(2000, dtype=bool) if labels is None else labels[:, None] != labels
    check_lists(xd.knn(CORPUS, k=5, exclude=labels, recall=0.9, **FORCED), CORPUS, CORPUS, allowed=allowed)


def test_a_query_whose_cells_have_too_few_rows_is_searched_exactly():
    mask = np.ones((600, 2000), bool)
    mask[7] = np.arange(2000) % 400 == 0
    found = xd.knn(QUERIES, CORPUS, k=5, mask=mask, recall=0.9, **FORCED)
    assert sorted(found.indices[7]) == [0, 400, 800, 1200, 1600]
    check_lists(found, QUERIES, CORPUS, allowed=mask)


@pytest.mark.parametrize("radius", [2.0, np.linspace(1.5, 2.2, 600)], ids=["one", "each"])
def test_within(radius):
    found, exact = (xd.within(QUERIES, CORPUS, radius=radius, recall=each, **FORCED) for each in (0.8, None))
    pairs, true = (dict(zip(map(tuple, each.edges().T), each.values, strict=True)) for each in (found, exact))
    assert pairs.items() < true.items()
    assert len(pairs) / len(true) >= 0.8
    assert found.recall == pytest.approx(len(pairs) / len(true), abs=0.03)
    crowded = np.diff(exact.offsets).argmax()
    np.testing.assert_array_equal(found.row(crowded).indices, exact.row(crowded).indices)


def test_similarities_and_a_bound_on_them():
    found, exact = (
        xd.knn(QUERIES, CORPUS, k=5, min_similarity=0.9, recall=each, **FORCED) for each in (0.8, 1)
    )
    assert (
        0.8
        <= np.sum(found.values >= np.nanmin(exact.values, 1, initial=2)[:, None]) / np.sum(exact.indices >= 0)
        < 1
    )
    assert not (found.values < 0.9).any()


def test_undefined_rows_are_passed_over():
    queries, corpus = QUERIES.copy(), CORPUS.copy()
    queries[::50], corpus[::7], corpus[1] = np.nan, np.nan, np.inf
    found, defined = xd.knn(queries, corpus, k=5, recall=0.9, **FORCED), np.arange(600) % 50 > 0
    check_lists(
        [each[defined] for each in found], queries[defined], corpus, allowed=np.isfinite(corpus[:, 0])
    )
    assert np.isnan(found.values[~defined]).all()


@pytest.mark.parametrize(
    ("queries", "corpus", "given"),
    [
        (QUERIES, CORPUS, {}),
        (QUERIES[:20], CORPUS, FORCED),
        (QUERIES[:0], CORPUS, FORCED),
        (QUERIES, CORPUS, {"farthest": True, **FORCED}),
        (QUERIES, CORPUS, {"groups": (np.arange(600) % 2, np.arange(2000) % 2), **FORCED}),
        (QUERIES[None], CORPUS[None], FORCED),
        (QUERIES > 0, CORPUS > 0, {"metric": "jaccard", **FORCED}),
    ],
    ids=["small", "few queries", "no queries", "farthest", "groups", "batches", "bits"],
)
def test_what_cannot_gain_or_be_proved_is_exact(queries, corpus, given):
    found = xd.knn(queries, corpus, k=3, recall=0.9, **given)
    np.testing.assert_array_equal(found.indices, xd.knn(queries, corpus, k=3, **given).indices)
    assert found.recall == 1


def test_a_radius_that_finds_next_to_nothing_is_exact():
    found = xd.within(np.concatenate([QUERIES, CORPUS[:3]]), CORPUS, radius=0, recall=0.9, **FORCED)
    assert (found.indices.tolist(), found.recall) == ([0, 1, 2], 1)


def test_a_large_search_skips_rows_unasked_but_not_in_noise():
    if xd.explain(CORPUS).engine != "cpu":
        pytest.skip("only the CPU's engine skips rows unasked")
    rows = clustered(16_000, 2, 64)
    assert 0.8 < xd.knn(rows, k=5, metric="manhattan", recall=0.8).recall < 1
    noise = np.random.default_rng(0).normal(size=rows.shape).astype("f4")
    assert xd.knn(noise, k=5, recall=0.95).recall == 1


@pytest.mark.parametrize("recall", [0, 95, -1, math.nan, "high", True])
def test_a_recall_is_a_share(recall):
    for search in (
        lambda: xd.knn(CORPUS, k=1, recall=recall),
        lambda: xd.Index(CORPUS).within(radius=1, recall=recall),
    ):
        with pytest.raises((TypeError, ValueError), match=f"recall must be .* not {recall!r}"):
            search()


@pytest.mark.parametrize("together", [1, 10], ids=["independent", "all or none"])
@pytest.mark.parametrize(("recall", "queries"), [(0.9, 60), (0.95, 300), (0.99, 1200)])
def test_the_cutoff_that_a_sample_proves_falls_short_once_in_a_hundred_at_most(recall, queries, together):
    # With uniform needs, the true recall at a cutoff is that cutoff.
    rng, counts = np.random.default_rng(0), np.full(queries, 10)
    samples = (rng.random(10 * queries // together).repeat(together) for _ in range(200))
    cutoffs = np.array([Evidence(counts, needs).proven_cutoff(recall) or 1 for needs in samples])
    assert np.mean(cutoffs < recall) <= 0.01
    assert np.median(cutoffs) < 1


@pytest.mark.parametrize("kind", ["clusters", "noise", "duplicates", "unlike", "a few unlike"])
def test_the_promise_holds_for_every_seed(kind):
    for seed in range(8):
        rng, queries, corpus = (
            np.random.default_rng(seed),
            clustered(600, 2 * seed),
            clustered(2000, 2 * seed + 1),
        )
        if kind == "noise":
            queries, corpus = (rng.normal(size=rows.shape).astype("f4") for rows in (queries, corpus))
        elif kind == "duplicates":
            corpus = corpus[rng.integers(150, size=2000)]
        elif kind != "clusters":
            queries[: 600 if kind == "unlike" else 60] *= -2
        found = xd.knn(queries, corpus, k=5, recall=0.9, **FORCED)
        assert share_found(found, xd.knn(queries, corpus, k=5)) >= 0.9


def calibrated(corpus=CORPUS, sample=None, **given):
    index = xd.Index(corpus, **given, **FORCED)
    index.calibrate(clustered(800, 3) if sample is None else sample, k=5, recall=0.9)
    return index


def one_by_one(index, queries, k=5):
    found = [index.knn(queries[start : start + 60], k=k, recall=0.9) for start in range(0, len(queries), 60)]
    assert all(math.isnan(each.recall) for each in found)
    return xd.Neighbours(*map(np.concatenate, zip(*found, strict=True)))


@pytest.mark.parametrize("k", [1, 5])
def test_a_calibrated_index_serves_few_queries_at_a_time(k):
    index = calibrated()
    found = one_by_one(index, QUERIES, k)
    check_lists(found, QUERIES, CORPUS)
    np.testing.assert_array_equal(index.knn(QUERIES[9:10], k=k, recall=0.9).indices, found.indices[9:10])


@pytest.mark.parametrize(
    "given",
    [{"k": 6}, {"recall": 0.999}, {"recall": None}, {"only": range(0, 2000, 2)}, {"radius": 3}],
    ids=str,
)
def test_a_small_call_that_the_calibration_does_not_cover_is_exact(given):
    given = {"k": 5, "recall": 0.9} | given
    found = calibrated().knn(QUERIES[:20], **given)
    np.testing.assert_array_equal(
        found.indices, xd.Index(CORPUS).knn(QUERIES[:20], **given | {"recall": 1}).indices
    )
    assert found.recall == 1


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [("euclidean", "float32"), ("euclidean", "float16"), ("cosine", "float32"), ("dot", "float32")],
)
def test_a_sample_from_the_corpus_does_not_flatter_the_calibration(metric, dtype):
    unit = CORPUS / np.linalg.norm(CORPUS, axis=1, keepdims=True)
    sample, queries = (
        (CORPUS if metric == "cosine" else unit)[:800],
        QUERIES / np.linalg.norm(QUERIES, axis=1)[:, None],
    )
    index = calibrated(unit.astype(dtype), sample, metric=metric)
    assert share_found(one_by_one(index, queries, 1), index.knn(queries, k=1)) >= 0.9


def test_short_lists_within_a_radius_are_not_searched_again():
    radius = float(np.median(xd.knn(QUERIES, CORPUS, k=3).values[:, -1]))
    given = {"k": 50, "radius": radius, "pad": True}
    found, exact = xd.knn(QUERIES, CORPUS, recall=0.9, **given, **FORCED), xd.knn(QUERIES, CORPUS, **given)
    is_short, counts = exact.indices[:, -1] < 0, [(each.indices >= 0).sum(axis=1) for each in (found, exact)]
    assert 0.9 <= (counts[0] / np.maximum(counts[1], 1))[is_short & (counts[1] > 0)].mean() < 1


def test_a_large_batch_notices_that_it_is_unlike_the_sample():
    index, unlike = calibrated(sample=CORPUS + 0.05), -clustered(10_000, 4)
    assert share_found(one_by_one(index, unlike[:600], 1), index.knn(unlike[:600], k=1)) < 0.6
    assert 0.9 <= share_found(index.knn(unlike, k=1, recall=0.9), index.knn(unlike, k=1)) < 1
    assert index.knn(CORPUS - 0.001, k=1, recall=0.9).recall == 1


@pytest.mark.parametrize("change", ["a few", "growth", "drift", "neighbours removed", "replaced"])
def test_changes_keep_the_recall(change):
    index, rng = calibrated(), np.random.default_rng(0)
    if change == "a few":
        index.add(CORPUS[:9].astype("f8") + 0.1)
        index.remove(3)
    elif change == "growth":
        for seed in range(4):
            index.add(clustered(1500, 10 + seed))
    elif change == "drift":
        index.remove(np.arange(1900))
        index.add(rng.normal(size=(2000, 12)).astype("f4"))
    elif change == "neighbours removed":
        index.remove(np.unique(index.knn(QUERIES[:25], k=4).indices))
    else:
        index.add(rng.normal(size=(1000, 12)).astype("f4"), ids=np.arange(1000), replace=True)
    found, exact = index.knn(QUERIES, k=5, recall=0.9), index.knn(QUERIES, k=5)
    assert 0.9 <= share_found(found, exact) < 1
    assert np.isin(found.indices, index.ids).all()
    assert 0.9 <= share_found(index.knn(k=5, recall=0.9), index.knn(k=5)) < 1


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_file_keeps_the_calibration(mmap, dtype, tmp_path):
    queries, corpus, sample = ((rows * 20).astype(dtype) for rows in (QUERIES, CORPUS, clustered(800, 3)))
    (index := calibrated(corpus, sample)).save(tmp_path / "index")
    with xd.config(plan={"partition": True, "prefilter": "int8"}):
        for copy in xd.load(tmp_path / "index", mmap=mmap), pickle.loads(pickle.dumps(index)):
            np.testing.assert_array_equal(
                one_by_one(copy, queries).indices, one_by_one(index, queries).indices
            )
    assert "survey.v1" in description(tmp_path / "index")["contents"]["calibration"]


def test_a_file_holds_no_removed_row_as_a_centre(tmp_path):
    index = calibrated(metric="canberra")
    index.save(tmp_path / "index")
    with np.load(tmp_path / "index") as archive:
        centre = archive["calibration/centres"][0]
    index.remove(index.knn(centre[None], k=1).indices[0])
    index.save(tmp_path / "index")
    assert centre.tobytes() not in (tmp_path / "index").read_bytes()
    with xd.config(**FORCED):
        loaded = xd.load(tmp_path / "index", mmap=True)
        assert 0.9 <= share_found(one_by_one(loaded, QUERIES), loaded.knn(QUERIES, k=5)) < 1


def test_calibrate_refuses_what_it_could_not_promise():
    with pytest.raises(ValueError, match="copy=True"):
        calibrated(copy=False)
    with pytest.raises(ValueError, match="sample_queries has no rows"):
        calibrated(sample=QUERIES[:0])
    with pytest.raises(ValueError, match="has 3 features"):
        calibrated(sample=QUERIES[:, :3])


def test_gradients_reach_the_neighbours_that_were_found():
    torch = pytest.importorskip("torch")
    queries, corpus = (torch.tensor(rows, requires_grad=True) for rows in (QUERIES, CORPUS))
    found = xd.knn(queries, corpus, k=5, recall=0.9, **FORCED)
    again = (queries[:, None] - corpus[found.indices]).norm(dim=-1)
    assert found.recall < 1
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), (queries, corpus)) for each in (found.values, again))
    )


def test_mixed_tables(tmp_path):
    pd = pytest.importorskip("pandas")
    queries, corpus = (
        pd.DataFrame(r[:, :4], columns=list("abcd")).assign(e=np.where(r[:, 4] > 0, "x", "y"))
        for r in (QUERIES, CORPUS)
    )
    calibrated(corpus, queries[:400], metric="gower").save(tmp_path / "index")
    with xd.config(**FORCED):
        index = xd.load(tmp_path / "index")
        check_lists(one_by_one(index, queries), queries, corpus, index.measure)
        check_lists(xd.knn(queries, corpus, k=5, metric="gower", recall=0.9), queries, corpus, index.measure)


def test_the_estimators_pass_it_on():
    pytest.importorskip("sklearn")
    from xpdist.sklearn import KNeighborsTransformer, RadiusNeighborsTransformer

    for kind, given in (KNeighborsTransformer, {}), (RadiusNeighborsTransformer, {"radius": 2}):
        with xd.config(**FORCED):
            found, exact = (
                kind(mode="connectivity", recall=each, **given).fit_transform(CORPUS) for each in (0.8, None)
            )
        assert 0.8 <= found.multiply(exact).nnz / exact.nnz < 1
    with pytest.raises(ValueError, match="recall must be a share"):
        KNeighborsTransformer(recall=95).fit(CORPUS)


def test_the_rows_that_are_skipped_do_not_depend_on_the_threads():
    queries, corpus = clustered(5000, 0, 48), clustered(30_000, 1, 48)
    first, *others = (
        xd.knn(queries, corpus, k=10, metric="manhattan", recall=0.9, threads=t) for t in (1, 2, 9)
    )
    assert all(np.array_equal(found.indices, first.indices) for found in others)
