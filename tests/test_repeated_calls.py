"""A call that is like an earlier one skips its checks, and must still answer for its own rows."""

import numpy as np
import pytest
from support.cases import every_case

import xpdist as xd
from xpdist._calls.recent import MOST_REMEMBERED, REPLAYS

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
        REPLAYS.clear()
        np.testing.assert_array_equal(repeated, call(*second, **case.keywords(first[0])))


@pytest.mark.parametrize("metric", ["cosine", "dot", "tanimoto"])
@pytest.mark.parametrize("form", [np.float32, np.int64, np.float16, np.asfortranarray])
def test_a_repeat_converts_its_own_rows(metric, form):
    first, second = (list(map(form, 9 * np.random.default_rng(seed).random((2, 9, 4)))) for seed in (0, 1))
    similar = lambda x, y, **keywords: xd.knn(x, y, k=8, similarity=True, **keywords)  # noqa: E731
    for call in (*CALLS, xd.paired, similar):
        call(*first, metric=metric)
        repeated = call(*second, metric=metric)
        REPLAYS.clear()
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
    for n in range(1, 2 * MOST_REMEMBERED):
        xd.paired(np.ones((n, 1)), np.ones((n, 1)))
    assert 0 < len(REPLAYS) <= MOST_REMEMBERED


def test_gower_is_repeated_only_with_what_it_was_fitted_on(backend):
    narrow, wide = backend.asarray([[0.0], [1], [2]]), backend.asarray([[0.0], [1], [4]])
    plain = xd.Gower()
    for measure, expected in (
        (plain, [0.5, 0.25]),
        (plain.fit(narrow), [0.5, 0.5]),
        (plain.fit(wide), [0.25, 0.25]),
    ):
        assert [backend.numpy(xd.cdist(rows, rows, measure))[0, 1] for rows in (narrow, wide)] == expected
