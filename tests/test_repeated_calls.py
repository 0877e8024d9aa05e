"""A call that is like an earlier one skips its checks, and must still answer for its own rows."""

import itertools
import weakref

import numpy as np
import pytest
from support.cases import every_case

import xpdist as xd
from xpdist._base.arrays import to_numpy
from xpdist._base.cache import CACHE, MOST_KEPT

CALLS = (
    xd.cdist,
    lambda x, y, **keywords: xd.cdist(x[None, ...], **keywords),
    lambda x, y, **keywords: xd.pdist(x, **keywords),
    lambda x, y, **keywords: xd.knn(x, y, k=2, **keywords).values,
    lambda x, y, **keywords: xd.knn(x, k=2, **keywords).indices,
)


@every_case
def test_a_repeat_equals_a_first_call(case):
    first, second = (case.draw("float32", (9, 4), (9, 4), seed=seed) for seed in (0, 1))
    for call in (*CALLS, xd.paired):
        call(*first, **case.keywords(first[0]))
        repeated = call(*second, **case.keywords(first[0]))
        CACHE.clear()
        np.testing.assert_array_equal(repeated, call(*second, **case.keywords(first[0])))


@pytest.mark.parametrize("metric", ["cosine", "dot", "tanimoto"])
@pytest.mark.parametrize("form", [np.float32, np.int64, np.float16, np.asfortranarray])
def test_a_repeat_converts_its_own_rows(metric, form):
    first, second = (list(map(form, 9 * np.random.default_rng(seed).random((2, 9, 4)))) for seed in (0, 1))
    similar = lambda x, y, **keywords: xd.knn(x, y, k=8, similarity=True, **keywords)  # noqa: E731
    for call in (*CALLS, xd.paired, similar):
        call(*first, metric=metric)
        repeated = call(*second, metric=metric)
        CACHE.clear()
        np.testing.assert_array_equal(repeated, call(*second, metric=metric))
    index = xd.Index(second[1], metric)
    index.knn(first[0], k=8, similarity=True)
    np.testing.assert_array_equal(index.knn(second[0], k=8, similarity=True), similar(*second, metric=metric))
    np.testing.assert_array_equal(index.knn(second[0], k=8), xd.knn(*second, k=8, metric=metric))


def test_repeats_stay_in_their_library(backend):
    x, y = backend.asarray([[0.0], [1], [3]]), backend.asarray([[5.0], [7], [9]])
    for call in (*CALLS, xd.paired):
        np.testing.assert_array_equal(backend.numpy(call(x, y)), backend.numpy(call(x, y)))


def test_what_is_learnt_from_the_rows_is_learnt_again():
    x = np.array([[0.0], [1], [3]])
    for call in CALLS:
        np.testing.assert_allclose(call(x, x, metric="seuclidean"), call(9 * x, 9 * x, metric="seuclidean"))


def test_a_repeat_is_still_refused_for_its_values_layout_or_options():
    x = np.array([[0.0, 1], [3, 5]])
    assert xd.cdist(x, p=1)[0, 1] == xd.cdist(np.asfortranarray(x), p=1)[0, 1] == 7
    with pytest.raises(TypeError, match="p must be a plain number"):
        xd.cdist(x, p=True)
    with xd.config(dtype="float32"):
        assert xd.cdist(x, p=1).dtype == "float32"
    for metric, wrong in (("jensenshannon", -x), ("haversine", x * 50)):
        xd.cdist(x / 5, metric=metric)
        with pytest.raises(ValueError, match="x "):
            xd.cdist(wrong, metric=metric)
    xd.cdist(np.uint8(x > 2), metric="tanimoto")
    with pytest.raises(ValueError, match="x is uint8"):
        xd.cdist(np.uint8(x), metric="tanimoto")


def test_only_so_many_calls_are_remembered():
    for n in range(1, MOST_KEPT * 2 // 3):
        xd.paired(np.ones((n, 1)), np.ones((n, 1)))
    assert 0 < len(CACHE) <= MOST_KEPT


def test_gower_is_repeated_only_with_what_it_was_fitted_on(backend):
    narrow, wide = backend.asarray([[0.0], [1], [2]]), backend.asarray([[0.0], [1], [4]])
    plain = xd.Gower()
    for measure, expected in (
        (plain, [0.5, 0.25]),
        (plain.fit(narrow), [0.5, 0.5]),
        (plain.fit(wide), [0.25, 0.25]),
    ):
        assert [backend.numpy(xd.cdist(rows, rows, measure))[0, 1] for rows in (narrow, wide)] == expected


def _searches(search, queries, m):
    """Each kind of search that can be repeated. `search` is a module or an index."""
    n, given = queries[0].shape[0], {"k": 2}
    yield search.knn(*queries, **given)
    yield search.knn(*queries, k=m + 1, pad=True)
    for mask in (np.arange(m) > 0, np.arange(m) != np.arange(n)[:, None], np.arange(n)[:, None] % 2 == 0):
        yield search.knn(*queries, **given, mask=mask, pad=True)
    yield search.knn(*queries, **given, exclude=(np.arange(n), np.arange(m)))
    yield search.within(*queries, radius=0.1 * m)
    yield search.within(*queries, radius=0.5, exclude=(np.arange(n), np.arange(m)))


def _assert_same(found, expected):
    for one, other in zip(list(found), list(expected), strict=True):
        for field, other_field in zip(one, other, strict=True):
            np.testing.assert_array_equal(to_numpy(field), to_numpy(other_field))


def test_searches_of_other_sizes_and_filters_equal_unprepared_ones(backend):
    rng = np.random.default_rng(0)
    for n, m in ((3, 5), (3, 5), (1, 9), (7, 4)):
        rows = [backend.asarray(rng.random((count, 3))) for count in (n, m)]
        with xd.config(progress=True):
            expected = list(_searches(xd, rows, m))
        _assert_same(_searches(xd, rows, m), expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "jaccard", "hamming"])
def test_a_growing_index_answers_as_one_search_does(metric):
    rng = np.random.default_rng(0)
    corpus, queries = rng.integers(3, size=(40, 6)).astype("float32"), rng.random((3, 6), "float32").round()
    index = xd.Index(corpus[:20], metric)
    for dtype, more in zip(["float32"] * 5 + ["int8", "float32"], [5, 1, 1, 3, 8, 1, 1], strict=True):
        index.add(corpus[len(index) : len(index) + more].astype(dtype))
        whole = xd.Index(corpus[: len(index)], metric, progress=True)
        for _ in range(2):
            _assert_same(_searches(index, [queries], len(index)), _searches(whole, [queries], len(index)))


def test_other_sizes_are_still_checked():
    x = np.arange(12.0).reshape(6, 2)
    xd.knn(x, x, k=4), xd.knn(x, k=4), xd.paired(x, x), xd.knn(x, x, k=2, mask=np.ones(6, bool))
    for call in (lambda: xd.knn(x, x[:3], k=4), lambda: xd.knn(x[:4], k=4)):
        with pytest.raises(ValueError, match="k=4 is more than the 3 rows"):
            call()
    with pytest.raises(ValueError, match="same number of rows"):
        xd.paired(x, x[:3])
    with pytest.raises(ValueError, match="mask has shape"):
        xd.knn(x, x[:5], k=2, mask=np.ones(6, bool))
    with pytest.raises(ValueError, match="the 1 rows that the filters leave"):
        xd.knn(x, x, k=2, mask=np.arange(6) < 1)
    xd.cdist(x, x), xd.pdist(x)
    assert (xd.cdist(x[:0], x).shape, xd.pdist(x[:1]).shape) == ((0, 6), (0,))
    assert xd.paired(x, x[:1]).tolist() == xd.cdist(x, x[:1])[:, 0].tolist()
    with pytest.raises(ValueError, match="would take"):
        xd.cdist(*[np.empty((2**22, 2))] * 2)


def test_weights_that_change_in_place_are_read_again(backend):
    x = backend.asarray([[0.0, 0], [1, 2]])
    for w in ([1.0, 1.0], np.ones(2)):
        assert backend.numpy(xd.cdist(x, p=1, w=w))[0, 1] == 3
        w[1] = 5
        assert backend.numpy(xd.cdist(x, p=1, w=w))[0, 1] == 11
        w[1] = -1
        with pytest.raises(ValueError, match=r"w\[1\]"):
            xd.cdist(x, p=1, w=w)


def test_bits_are_repeated_in_their_own_order():
    rows = np.random.default_rng(0).random((5, 16)) < 0.5
    big, little = (xd.Bits(np.packbits(rows, 1, order), 16, bitorder=order) for order in ("big", "little"))
    for x, y in itertools.product((big, little, rows), repeat=2):
        np.testing.assert_array_equal(xd.cdist(x, y, "jaccard"), xd.cdist(rows, rows, "jaccard"))
        assert xd.paired(x[0], y[1], "jaccard") == xd.cdist(rows, rows, "jaccard")[0, 1]


@every_case
def test_no_rows_are_held_after_a_call(case):
    for call in (*CALLS, xd.paired):
        x, y = (rows.copy() for rows in case.draw("float32", (9, 4), (9, 4)))
        call(x, y, **case.keywords(x))
        held = weakref.ref(x), weakref.ref(y)
        del x, y
        assert [ref() for ref in held] == [None, None]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_first_call_on_each_shape_gives_the_bits_of_later_ones(metric):
    rng = np.random.default_rng(0)
    for n, m in np.exp(rng.uniform(0.5, 6, (40, 2))).astype(int).tolist():
        x, y = rng.random((n, 45), "float32"), rng.random((m, 45), "float32")
        for call, given in ((xd.cdist, (x, y)), (xd.cdist, (x,)), (xd.pdist, (x,))):
            first, second = (call(*given, metric=metric) for _ in range(2))
            np.testing.assert_array_equal(first, second)
            np.testing.assert_allclose(first, call(*given, metric=metric, engine="portable"), 1e-5, 1e-6)


@pytest.mark.parametrize("copy", [True, False])
def test_indexes_that_share_a_measure_and_a_corpus_keep_their_own_options(copy):
    rows, measure = np.arange(12, dtype="float32").reshape(6, 2), xd.measure("euclidean")
    for dtype in ("float32", "float64") * 2:
        assert xd.Index(rows, measure, copy=copy, dtype=dtype).knn(rows, k=1).values.dtype == dtype
