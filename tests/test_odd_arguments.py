"""Arguments in the forms that other libraries hand over."""

import numpy as np
import pytest

import xpdist as xd

X = np.array([[0.0, 1, 2], [3, 4, 0], [1, 1, 1], [5, 0, 2]])
NEAREST = [[2], [2], [0], [2]]
NEAREST_OF_OTHER_PARITY = [[1], [2], [1], [2]]


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_as_out_is_filled_within_its_bounds():
    memory = np.full((20, 4), -1.0)
    out = np.asmatrix(memory[:4])
    assert xd.cdist(X, out=out) is out
    np.testing.assert_array_equal(memory, np.vstack([xd.cdist(X), np.full((16, 4), -1)]))


def test_a_broadcast_out_is_refused():
    with pytest.raises(ValueError, match="broadcast view"):
        xd.cdist(X, out=np.lib.stride_tricks.as_strided(np.zeros(4), (4, 4), (0, 8)))


@pytest.mark.parametrize("metric", ["euclidean", "jaccard", "hamming"])
def test_named_weights_follow_their_columns(pd, metric):
    frame, named = pd.DataFrame(X, columns=list("abc")), {"c": 5, "a": 1, "b": 0}
    expected = xd.cdist(X, metric=metric, w=[1, 0, 5])
    for w in (named, pd.Series(named)):
        np.testing.assert_allclose(xd.cdist(frame, frame[list("bca")], metric, w=w), expected, rtol=1e-12)
    index = xd.Index(frame[:1], metric, w=named)
    index.add(X[1:])
    np.testing.assert_allclose(index.knn(frame[list("cba")], k=4).values, np.sort(expected), rtol=1e-12)
    with pytest.raises(ValueError, match="matched by name"):
        xd.pdist(frame, metric, w={"a": 1, "b": 1, "z": 1})
    with pytest.raises(ValueError, match="different orders"):
        xd.cdist(frame, frame[list("bca")], metric, w=[1, 0, 5])


@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis"])
def test_a_measure_fitted_on_a_frame_knows_its_columns(pd, name):
    rows = np.random.default_rng(0).normal(size=(9, 3)) * [1, 10, 100]
    frame = pd.DataFrame(rows, columns=list("abc"))
    fitted = xd.measure(name).fit(frame)
    np.testing.assert_allclose(xd.pdist(frame[list("cab")], fitted), xd.pdist(rows, name), rtol=1e-10)


def test_numbered_weights_follow_their_positions():
    np.testing.assert_array_equal(xd.pdist(X, w={2: 5, 0: 1, 1: 0}), xd.pdist(X, w=[1, 0, 5]))


def test_added_rows_are_refused_under_their_own_name(pd):
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="'c' is in corpus but not in rows"):
        xd.Index(frame).add(frame[["a", "b"]])


def test_near_misses_name_the_way():
    with pytest.raises(TypeError, match=r"xd\.similarity"):
        xd.cdist(X, similarity=True)
    with pytest.raises(TypeError, match=r"finish\(xp, total\)"):
        xd.custom(lambda xp, a, b: (a - b) ** 2, np.sqrt)


def test_exclude_compares_labels_by_value(pd):
    def nearest(*labels):
        return xd.knn(X, k=1, exclude=labels).indices.tolist()

    ids = [2**60, 2**60 + 1, 2**60 + 2]
    assert nearest([*ids, np.nan], pd.Series([*ids, None], dtype="Int64")) == NEAREST
    days = pd.to_datetime(["2020-01-01", "2021-01-01"] * 2)
    assert nearest(days.to_numpy("M8[ns]"), list(days)) == NEAREST_OF_OTHER_PARITY
    for unlike in (days, np.array(list("abab"), "S")):
        with pytest.raises(TypeError, match="none would be equal"):
            nearest(unlike, list("abab"))


def test_bytes_are_not_compared_with_text():
    with pytest.raises(TypeError, match="bytes"):
        xd.cdist(np.array([["a"]], "S"), np.array([["a"]]), "hamming")


def test_nullable_columns_serve_as_masks_and_bits(pd):
    parity = np.arange(4) % 2
    mask = pd.DataFrame(parity[:, None] != parity).astype("boolean")
    assert xd.knn(X, k=1, mask=mask).indices.tolist() == NEAREST_OF_OTHER_PARITY
    np.testing.assert_array_equal(xd.pack_bits(pd.DataFrame(X).astype("Int64")).unpack(), X != 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda hidden: xd.pdist(X, w=hidden),
        lambda hidden: xd.knn(X[:3], k=1, mask=hidden > 0),
        lambda hidden: xd.knn(X[:3], k=1, exclude=(hidden, hidden)),
        xd.pack_bits,
        xd.squareform,
    ],
)
def test_a_mask_of_a_masked_array_is_never_ignored(call):
    with pytest.raises(TypeError, match="masked array"):
        call(np.ma.array([1, 2, 3], mask=[0, 1, 0]))


def test_bits_are_not_taken_for_empty_rows():
    bits = xd.pack_bits(X)
    with pytest.raises(TypeError, match="list of Bits"):
        xd.pdist([bits[0], bits[1]])
    with pytest.raises(TypeError, match="unpack"):
        np.asarray(bits)


def test_numbers_may_be_arrays_with_no_axes():
    found = xd.knn(X, k=np.array(1), dtype="f4")
    assert (found.indices.tolist(), found.values.dtype) == (NEAREST, np.float32)
    with pytest.raises(ValueError, match="k must be"):
        xd.knn(X, k=np.float64("inf"))
    with pytest.raises(TypeError, match="radius"):
        xd.within(X, radius=np.array("3"))


def test_a_misspelled_option_is_named():
    with pytest.raises(TypeError, match="Did you mean 'max_memory'"):
        xd.pdist(X, max_memroy=2**20)


def test_matches_with_other_values_keep_their_shape():
    pytest.importorskip("scipy")
    graph = xd.within(X, radius=2)._replace(values=np.ones(2)).to_scipy()
    assert graph.toarray().tolist() == [[0, 0, 1, 0], [0] * 4, [1, 0, 0, 0], [0] * 4]


def test_tensors_that_cannot_be_read_are_refused(torch):
    rows = torch.tensor(X, requires_grad=True)
    with pytest.raises(TypeError, match="to_dense"):
        xd.pdist(rows.detach().to_sparse())
    with pytest.raises(TypeError, match="requires a gradient"):
        xd.pdist(X, w=rows[2])


def test_an_index_owns_its_weights(torch):
    w = torch.ones(3, dtype=torch.float64)
    index = xd.Index(torch.tensor(X), w=w)
    w[0] = 100
    np.testing.assert_array_equal(index.knn(k=1).values, xd.knn(X, k=1).values)
