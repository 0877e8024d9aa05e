"""SciPy's sparse matrices as rows."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from support.cases import CASES, Case, assert_within
from support.processors import before_a_guard_page, use_processor
from support.reference import amounts

import xpdist as xd
from xpdist._engines.sparse import kernels
from xpdist._engines.sparse.listed import ListedPairs

sp = pytest.importorskip("scipy.sparse")

SPARSE_CASES = [case for case in CASES if xd.measures()[case.name].sparse]
MAIN = ["cosine", "euclidean", "manhattan", "dot", "jaccard"]
SMALL_PANELS = {"panel_rows": 32}
PAIR_BY_PAIR = {"method": "pair by pair"}


@pytest.fixture(params=["auto", "portable"])
def engine(request):
    with xd.config(engine=request.param, plan=SMALL_PANELS):
        assert xd.explain(sp.eye_array(2)).engine == {"auto": "cpu"}.get(request.param, "portable")
        yield


def draw(dtype, n, m, width=30, case=None):
    """Rows among which are empty ones, a full one, a duplicate and a near-duplicate."""
    rng = np.random.default_rng(n)
    x, y = (rng.normal(size=(count, width)) * (rng.random((count, width)) < 0.2) for count in (n, m))
    x[0], y[3], x[1] = 0, 0, 1000 + rng.random(width)
    y[5], y[6], y[7] = x[2], x[1], x[1] + 0.25 * (np.arange(width) == 4)
    if case and case.reference.draw is amounts:
        x, y = abs(x), abs(y)
    return x.astype(dtype), y.astype(dtype)


@pytest.mark.parametrize("case", SPARSE_CASES, ids=str)
def test_every_call_matches_the_reference_and_the_others(engine, dtype, case):
    x, y = draw(dtype, 9, 60, case=case)
    a, b, keywords = sp.csr_array(x), sp.csr_array(y), case.keywords(x)
    matrix = xd.cdist(a, b, **keywords)
    case.check_matrix(matrix, x, y)
    for plan in (SMALL_PANELS, PAIR_BY_PAIR):
        np.testing.assert_array_equal(xd.paired(a, b[:9], plan=plan, **keywords), np.diag(matrix))
    nearest = xd.knn(a, b, k=3, **keywords)
    np.testing.assert_array_equal(nearest.indices, np.argsort(matrix, kind="stable")[:, :3])
    np.testing.assert_array_equal(nearest.values, np.sort(matrix)[:, :3])
    radius = np.sort(matrix[2])[4]
    inside = xd.within(a, b, radius=radius, **keywords)
    np.testing.assert_array_equal(np.diff(inside.offsets), (matrix <= radius).sum(1))
    np.testing.assert_array_equal(inside.values, np.sort(matrix)[np.sort(matrix) <= radius])
    if xd.measures()[case.name].has_similarity:
        truth = case.reference.similarity(case.matrix(x, y))
        assert_within(xd.similarity(a, b, **keywords), truth, case.allowed_error(x, y))


@pytest.mark.parametrize("case", SPARSE_CASES, ids=str)
def test_rows_among_themselves(case):
    y = draw("float64", 9, 40, case=case)[1]
    b, keywords = sp.csr_array(y), {**case.keywords(y), "plan": SMALL_PANELS}
    square, info = xd.cdist(b, **keywords), xd.measures()[case.name]
    case.check_matrix(square, y, y)
    assert (np.diag(square)[np.abs(np.diag(case.matrix(y, y))) < 1e-15] == 0).all()
    assert info.range[0] <= np.nanmin(square) <= np.nanmax(square) <= info.range[1]
    assert not info.symmetric or np.array_equal(square, square.T, equal_nan=True)
    np.testing.assert_array_equal(xd.pdist(b, **keywords), square[np.triu_indices(40, 1)])


@pytest.mark.parametrize(("name", "max_memory"), [*((name, None) for name in MAIN), ("manhattan", 60_000)])
def test_filters(engine, name, max_memory):
    case, y = Case(name, {}), draw("float32", 9, 60)[1]
    mask, groups = np.random.default_rng(0).random((60, 60)) < 0.7, np.arange(60) % 4
    b, keywords = sp.csr_array(y), {"metric": name, "max_memory": max_memory}
    case.check_neighbours(xd.knn(b, k=2, **keywords), y, y, ~np.eye(60, dtype=bool))
    found = xd.knn(b, b, k=4, mask=mask, exclude=(groups, groups), **keywords)
    case.check_neighbours(found, y, y, mask & (groups[:, None] != groups))
    padded = xd.knn(b[:2], b, k=3, mask=np.arange(60) == 41, pad=True, **keywords)
    assert padded.indices.tolist() == [[41, -1, -1]] * 2
    assert xd.within(b, radius=np.inf, mask=mask, **keywords).offsets[-1] == mask.sum() - mask.trace()


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_every_format_and_dense_rows_on_either_side(layout, kind):
    x, y = draw("float64", 9, 12)
    a, b = map(getattr(sp, f"{layout}_{kind}"), (x, y))
    for left, right in ((a, b), (a, y), (x.tolist(), b)):
        found = xd.cdist(left, right, "manhattan")
        assert type(found) is np.ndarray
        Case("manhattan", {}).check_matrix(found, x, y)


@pytest.mark.parametrize("name", MAIN)
def test_duplicates_stored_zeros_and_disorder_are_read_but_not_tidied(name):
    parts = np.array([1.0, 2, 3, 0, 5, -5, 7]), np.array([3, 0, 3, 1, 2, 2, 0]), np.array([0, 4, 7])
    kept = [part.copy() for part in parts]
    a, x = sp.csr_array(parts, shape=(2, 4)), np.array([[2.0, 0, 0, 4], [7, 0, 0, 0]])
    Case(name, {}).check_matrix(xd.cdist(a, metric=name), x, x)
    Case(name, {}).check_matrix(xd.cdist(a.tocoo(), x, name), x, x)
    Case(name, {}).check_neighbours(xd.Index(a, name).knn(a, k=2), x, x)
    for part, before in zip((a.data, a.indices, a.indptr), kept, strict=True):
        np.testing.assert_array_equal(part, before)


@pytest.mark.parametrize(
    ("stored", "result"), [(bool, "float32"), ("uint8", "float32"), ("int64", "float64")]
)
def test_dtypes_are_as_for_arrays(stored, result):
    x = np.array([[10, 200, 0], [13, 204, 0], [0, 0, 1]]).astype(stored)
    for name in ("euclidean", "tanimoto"):
        truth = xd.cdist(x.astype(result), metric=name)
        np.testing.assert_allclose(xd.cdist(sp.csr_array(x), metric=name), truth, rtol=1e-4, strict=True)


@pytest.mark.parametrize("name", ["cosine", "tanimoto", "euclidean", "manhattan", "dot"])
def test_extreme_values_give_what_dense_rows_do(engine, name):
    x = np.array(
        [[3e200, 4e200, 0], [0, 4e200, 0], [3e-200, 0, 4e-200], [np.nan, 0, 0], [0, np.inf, 1], [0, 0, 0]]
    )
    x = np.concatenate([x, [[1e308, 0, 0], [1.5e308, 0, 0], [1, 2, 3]]])
    truth = xd.cdist(x, metric=name, engine="portable")
    np.testing.assert_allclose(xd.cdist(sp.csr_array(x), metric=name), truth, rtol=1e-12)
    np.testing.assert_allclose(
        xd.knn(sp.csr_array(x), x, k=9, metric=name).values, np.sort(truth), rtol=1e-12
    )


@pytest.mark.parametrize("name", ["cosine", "tanimoto", "jaccard"])
def test_long_lists_full_of_ties_are_those_of_the_matrix(engine, dtype, name):
    rows = np.random.default_rng(0).poisson(0.3, size=(150, 8)).astype(dtype)
    rows[[4, 90], 0] = np.nan
    b = sp.csr_array(rows)
    matrix, found = xd.cdist(b[:40], b, name), xd.knn(b[:40], b, k=149, metric=name)
    np.testing.assert_array_equal(found.indices, np.argsort(matrix, kind="stable")[:, :149])
    similar = xd.knn(b[:40], b, k=149, metric=name, similarity=True)
    truth = np.take_along_axis(xd.similarity(b[:40], b, name), similar.indices, 1)
    np.testing.assert_array_equal(similar.values, truth)


def test_long_rows_of_equal_values_stay_accurate():
    x = np.full((3, 200_000), 0.1)
    x[1, ::3], x[2, :50] = 0.7, 0
    for name in ("cosine", "euclidean", "manhattan", "dot"):
        Case(name, {}).check_matrix(xd.cdist(sp.csr_array(x), metric=name), x, x)


def test_a_feature_without_weight_is_not_read():
    assert xd.cdist(sp.csr_array([[0.0, 0]]), sp.csr_array([[3, np.inf]]), w=[1, 0]) == 3


def test_vectors_bits_and_empty_shapes():
    a = sp.csr_array([[1, 1, 0, 0, 0], [1, 0, 1, 1, 0]])
    assert xd.paired(a[0], a[1], "jaccard") == 0.75
    assert xd.paired(a, a[:1], "manhattan").tolist() == [0, 3]
    assert xd.contingency(a[0], a[1]) == (1, 1, 2, 1)
    assert xd.cdist(xd.pack_bits(a.toarray()), a).tolist() == [[0, 0.75], [0.75, 0]]
    assert xd.cdist(a[:0], a).shape == (0, 2)
    assert xd.cdist(a, a[:0]).shape == (2, 0)
    assert xd.knn(a[:0], a, k=1).indices.shape == (0, 1)
    assert xd.knn(a, a, k=0).indices.shape == (2, 0)
    assert xd.within(a[:0], a, radius=1).offsets.tolist() == [0]
    assert xd.within(a, a[:0], radius=1).offsets.tolist() == [0, 0, 0]
    assert xd.pdist(a[:1]).shape == (0,)
    assert not xd.cdist(a[:, :0]).any()
    assert xd.within(a, sp.csr_array((3, 5)), min_similarity=0.5).offsets.tolist() == [0, 0, 0]


def test_an_index_grows_and_takes_either_kind_of_rows(engine):
    case, (x, y) = Case("cosine", {}), draw("float32", 9, 60)
    index = xd.Index(sp.csc_array(y[:20]), "cosine")
    for added in (sp.coo_matrix(y[20:50]), y[50:]):
        index.add(added)
    for searched in (index, pickle.loads(pickle.dumps(index)), xd.Index(y, "cosine")):
        for queries in (sp.csr_array(x), x):
            case.check_neighbours(searched.knn(queries, k=5), x, y)
    case.check_neighbours(index.knn(k=2), y, y, ~np.eye(60, dtype=bool))
    found = index.within(sp.csr_array(x), min_similarity=0.5)
    np.testing.assert_array_equal(np.diff(found.offsets), (case.matrix(x, y) <= 0.5).sum(1))


@pytest.mark.parametrize("width", [10**9, 2**62])
def test_memory_follows_the_stored_values_and_not_the_features(width):
    rng, count, most = np.random.default_rng(0), 20_000, 2**22
    terms = rng.integers(300, size=count * 20)
    parts = rng.random(len(terms)), np.arange(0, len(terms) + 1, 20)
    narrow = sp.csr_array((parts[0], terms, parts[1]), shape=(count, 300))
    wide = sp.csr_array((parts[0], terms * (width // 300), parts[1]), shape=(count, width))
    truth, queries = xd.knn(narrow[:50], narrow, k=3, similarity=True), wide[:50]
    tracemalloc.start()
    found = xd.knn(queries, wide, k=3, similarity=True, max_memory=most)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, truth)
    assert peak < most


@pytest.mark.parametrize("call", [{}, {"k": 2}, {"radius": 1.0}], ids=str)
def test_explain_gives_a_plan_that_can_be_forced(call):
    rows = sp.eye_array(5)
    assert "takes method='inverted index', panel_rows=4096" in str(xd.explain(rows, **call))
    assert xd.explain(rows, plan=SMALL_PANELS, **call).plan.panel_rows == 32


def test_refusals_name_the_way_out():
    a = sp.eye_array(3)
    for metric in ("chebyshev", "mahalanobis", "gower", xd.custom(lambda xp, a, b: a - b)):
        with pytest.raises(ValueError, match=r"use one of .*cosine.*x\.toarray"):
            xd.cdist(a, metric=metric)
    with pytest.raises(ValueError, match="queries is sparse"):
        xd.Index(np.eye(3), "canberra").knn(a, k=1)
    with pytest.raises(ValueError, match="leading axes"):
        xd.cdist(np.ones((2, 2, 3)), a)
    with pytest.raises(TypeError, match="real numbers"):
        xd.cdist(a * 1j)


def words(count, seed, dtype="float64"):
    """Rows whose features run from those that all have to those that one has."""
    rng = np.random.default_rng(seed)
    terms = np.exp(rng.uniform(0, 9, count * 30)).astype(np.int64) * 7919
    rows = sp.csr_array(
        (rng.normal(size=len(terms)).astype(dtype), terms, np.arange(count + 1) * 30), (count, 2**27)
    )
    rows.sum_duplicates()
    return rows


@pytest.mark.parametrize("processor", ["host", "avx2"])
@pytest.mark.parametrize("name", ["cosine", "manhattan", "jaccard"])
def test_common_and_rare_features_give_the_bits_of_paired(monkeypatch, processor, name):
    use_processor(monkeypatch, processor)
    x, y = words(40, 0), words(1203, 1)
    y.data[[5, 9000]] = np.array([-1, -1]).view(float)
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    if sys.platform != "win32":
        for rows in (x, y):
            rows.data, rows.indices = before_a_guard_page(rows.data), before_a_guard_page(rows.indices)
    matrix = xd.cdist(x, y, name, threads=3)
    np.testing.assert_allclose(matrix, xd.cdist(x, y, name, engine="portable"), rtol=1e-12)
    np.testing.assert_array_equal(matrix[:1], xd.cdist(x[:1], y, name))
    np.testing.assert_array_equal(
        matrix[np.arange(1203) % 40, np.arange(1203)], xd.paired(x[np.arange(1203) % 40], y, name)
    )
    for found in (xd.knn(x, y, k=7, metric=name), xd.Index(y, name).knn(x, k=7)):
        np.testing.assert_array_equal(found.indices, np.argsort(matrix, kind="stable")[:, :7])


def test_features_that_share_a_bucket_are_told_apart():
    inverse = pow(kernels.MULTIPLIER, -1, 2**64)
    features = sorted(f for f in (inverse * step % 2**64 for step in range(1, 200)) if f < 2**62)[:20]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 20)) * (rng.random((300, 20)) < np.linspace(0.02, 0.9, 20))
    narrow = sp.csr_array(x)
    wide = sp.csr_array((narrow.data, np.array(features)[narrow.indices], narrow.indptr), (300, 2**62))
    np.testing.assert_array_equal(xd.cdist(wide[:50], wide), xd.cdist(narrow[:50], narrow))


def test_rows_of_negative_length_are_refused():
    with pytest.raises(ValueError, match="gives row 1 -1 values"):
        xd.cdist(sp.csr_array(([1.0, 2, 3], [0, 1, 2], [0, 3, 2, 3]), shape=(3, 3)))


@pytest.mark.parametrize(("p", "name"), [(1, "manhattan"), (2.0, "euclidean")])
def test_minkowski_is_taken_where_it_is_another_name_for_a_sparse_measure(p, name):
    rows = sp.csr_array(draw("float64", 9, 12)[1])
    truth = xd.cdist(rows, metric=name)
    np.testing.assert_array_equal(xd.cdist(rows, p=p), truth)
    index = xd.Index(rows, xd.measure("minkowski", p=p).fit(rows))
    np.testing.assert_array_equal(index.knn(rows, k=12).values, np.sort(truth))
    with pytest.raises(ValueError, match="x is sparse"):
        xd.cdist(rows, p=3)


@pytest.fixture
def recomputed(monkeypatch):
    """It gets the number of pairs each time that some are recomputed one by one."""
    counts, recompute = [], ListedPairs.recompute

    def counting(self, values, producer):
        counts.append(np.isnan(values).sum())
        return recompute(self, values, producer)

    monkeypatch.setattr(ListedPairs, "recompute", counting)
    return counts


@pytest.mark.parametrize("large", [[2000.5], [1.7e12, 2000.5, -3e5]], ids=["year", "several"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["cosine", "tanimoto", "euclidean", "sqeuclidean", "manhattan"])
def test_large_columns_are_neither_inexact_nor_recomputed_singly(recomputed, engine, name, weighted, large):
    rng = np.random.default_rng(0)
    x = rng.random((200, 20)) * (rng.random((200, 20)) < 0.3)
    x[:, : len(large)] = large + rng.integers(25, size=(200, len(large)))
    x[7], x[9, 0] = x[8], 0
    rows, measure = sp.csr_array(x), xd.measure(name, w=rng.random(20) + 0.5 if weighted else None)
    matrix = xd.cdist(rows, metric=measure)
    # Unit rows are themselves rounded, which limits how well the smallest angles are known.
    np.testing.assert_allclose(matrix, xd.cdist(x, metric=measure, engine="portable"), rtol=1e-11, atol=1e-29)
    matrix = xd.cdist(rows, rows, measure)
    np.testing.assert_array_equal(xd.Index(rows, measure).knn(rows, k=3).values, np.sort(matrix)[:, :3])
    radius = np.sort(matrix[0])[5]
    assert xd.within(rows, rows, radius=radius, metric=measure).offsets[-1] == (matrix <= radius).sum()
    assert sum(recomputed) < 10 * len(x)
    singly = xd.paired(rows[:-1], rows[1:], measure, plan=PAIR_BY_PAIR)
    np.testing.assert_array_equal(singly, np.diag(matrix, 1))


@pytest.mark.parametrize("name", ["jaccard", "rogerstanimoto"])
def test_a_large_weight_on_a_shared_feature_is_like_a_large_column(recomputed, name):
    rng = np.random.default_rng(0)
    x, w = rng.random((100, 40)) < 0.3, rng.random(40)
    x[:, 0], w[0] = True, 1e7
    rows = sp.csr_array(x)
    matrix = xd.cdist(rows, rows, name, w=w, dtype="float64")
    assert not sum(recomputed)
    np.testing.assert_allclose(matrix, xd.cdist(x, metric=name, w=w, dtype="float64"), rtol=1e-11)
    np.testing.assert_array_equal(
        xd.paired(rows[:-1], rows[1:], name, w=w, dtype="float64"), np.diag(matrix, 1)
    )


def test_negative_counts_are_refused_once_repeated_entries_are_added():
    x = sp.csr_array(([-1.0, 3, 1], [0, 0, 0], [0, 2, 3]), shape=(2, 4))
    assert xd.pdist(x, "ruzicka").tolist() == [0.5]
    with pytest.raises(ValueError, match="holds -2, but ruzicka takes no negative"):
        xd.pdist(-x, "ruzicka")
