"""Rows whose memory, container or integers could be misread are read rightly, or refused."""

import numpy as np
import pytest

import xpdist as xd

X = np.random.default_rng(0).random((6, 4), dtype=np.float32)
CALLS = {
    "cdist": xd.cdist,
    "paired": xd.paired,
    "knn": lambda x, y, **keywords: xd.knn(x, y, k=2, **keywords).values,
    "within": lambda x, y, **keywords: xd.within(x, y, radius=1e3, **keywords).values,
    "index": lambda x, y, **keywords: xd.Index(y, **keywords).knn(x, k=2).values,
    "pdist": lambda x, y, **keywords: xd.pdist(y, **keywords),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def assert_same_first_and_repeated(call, x, odd, plain):
    """The repeated calls follow ones on ordinary rows, whose work they could reuse."""
    first, expected = call(x, odd), [call(x, plain) for _ in range(3)][-1]
    for found in (first, *(call(x, odd) for _ in range(3))):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=1e-6)


@every_call
def test_tensors_whose_memory_is_not_their_values(torch, call):
    x, y = torch.tensor(X), torch.tensor(X[::-1].copy())
    leaf = torch.ones(7, 4, requires_grad=True)
    (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    shifted = torch.frombuffer(bytearray(b"\0" + y.numpy().tobytes()), dtype=torch.float32, offset=1)
    for odd, plain in [
        (zeros[:6], 0 * y),
        (zeros[1:], 0 * y),
        (torch._neg_view(y), -y),
        (torch.complex(x, y).conj().imag, -y),
        (shifted.reshape(6, 4), y),
        (y.as_subclass(type("Subclass", (torch.Tensor,), {})), y),
    ]:
        assert_same_first_and_repeated(call, x, odd, plain)


@every_call
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_misaligned_and_byte_swapped_arrays(call, dtype):
    x = (100 * X).astype(dtype)
    shifted = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(x.shape)
    for odd in (x[::-1], shifted, shifted[::-1], x.astype(x.dtype.newbyteorder())):
        assert_same_first_and_repeated(call, x, odd, np.array(odd, dtype, order="C"))


@every_call
def test_tensors_without_their_memory_are_refused(torch, call):
    x = torch.tensor(X)
    freed, shrunk, strided = x.clone(), torch.ones(7, 4)[1:], torch.ones(6, 8)[:, ::2]
    for tensor, size in ((freed, 0), (shrunk, 96), (strided, 96)):
        tensor.untyped_storage().resize_(size)

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments):
            return NotImplemented

    for _ in range(3):
        for tensor in (freed, shrunk, strided):
            with pytest.raises(ValueError, match="freed or shrunk"):
                call(x, tensor)
        for tensor in (torch._to_functional_tensor(x), torch.Tensor._make_wrapper_subclass(Wrapper, x.shape)):
            with pytest.raises(TypeError, match="memory of its own"):
                call(x, tensor)
        call(x, x + 1)


def test_freed_bits_and_weights_and_a_fake_corpus_are_refused(torch):
    x, w, packed = torch.tensor(X), torch.ones(4), torch.ones(3, 2, dtype=torch.uint8)
    bits = xd.Bits(packed, 16, bitorder="big")
    for tensor in (w, packed):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^w has .* freed or shrunk"):
        xd.cdist(x, w=w)
    with pytest.raises(ValueError, match=r"^x has .* freed or shrunk"):
        xd.cdist(bits)
    with pytest.raises(TypeError, match="y is a fake tensor"):
        xd.cdist(x, torch._subclasses.FakeTensorMode().from_tensor(x))


@pytest.mark.parametrize("copy", [lambda rows: rows.astype("float64"), lambda rows: rows.copy()[:, :]])
def test_a_copy_of_a_memory_map_is_no_memory_map(tmp_path, copy):
    np.save(tmp_path / "rows.npy", X)
    rows = copy(np.load(tmp_path / "rows.npy", mmap_mode="r"))
    index = xd.Index(rows)
    rows[:] = 0
    assert index.knn(X, k=1).indices[:, 0].tolist() == list(range(6))


NANOSECONDS = 1_700_000_000 * 10**9 + np.array([[0], [100], [1]])


@every_call
@pytest.mark.parametrize(
    ("rows", "keywords"),
    [
        (NANOSECONDS, {}),
        (-NANOSECONDS, {"metric": "manhattan", "w": [2]}),
        (NANOSECONDS.astype("uint64") * 10, {}),
        (NANOSECONDS - NANOSECONDS[0] + 1_700_000_000, {"dtype": "float32"}),
        ((NANOSECONDS - NANOSECONDS[0] + 2**24).astype("int32"), {"dtype": "float32"}),
    ],
)
def test_integers_that_would_round_are_refused(call, rows, keywords):
    for _ in range(3):
        with pytest.raises(ValueError, match=r"holds the integer -?\d+, which .* would round"):
            call(rows, rows, **keywords)
        call(rows % 7, rows % 7, **keywords)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_integers_that_would_round_are_refused_in_every_library(backend, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr("xpdist._base.arrays.readable_values", lambda array: None)
    for _ in range(3):
        assert backend.numpy(xd.pdist(backend.asarray(NANOSECONDS % 1000))).tolist() == [100, 1, 99]
        with pytest.raises(ValueError, match="would round"):
            xd.pdist(backend.asarray(NANOSECONDS))


def test_integers_that_would_round_are_refused_in_every_container(pd):
    sparse, da = pytest.importorskip("scipy.sparse"), pytest.importorskip("dask.array")
    frame = pd.DataFrame({"time": NANOSECONDS[:, 0], "size": 0.5})
    lists = NANOSECONDS.tolist(), [[time, 0.5] for (time,) in NANOSECONDS.tolist()]
    for rows in (frame, frame.convert_dtypes(), *lists, sparse.csr_array(NANOSECONDS)):
        with pytest.raises(ValueError, match="would round"):
            xd.pdist(rows)
    with pytest.raises(ValueError, match="would round"):
        xd.cdist(da.from_array(NANOSECONDS)).compute()
    with pytest.raises(ValueError, match="y holds the integer"):
        xd.cdist([[1.7e18]], NANOSECONDS)
    with pytest.raises(ValueError, match="y holds the integer"):
        xd.cdist([[0, 1, 2]], NANOSECONDS.T, "correlation")


def test_large_integers_that_lose_nothing_still_work():
    assert xd.pdist(2**60 + np.array([[0], [1024]])).tolist() == [1024]
    assert xd.pdist(np.array([[1_700_000_000], [1_700_000_001]], "int32")).tolist() == [1]
    np.testing.assert_allclose(xd.cdist([[5]], NANOSECONDS), 1.7e18)
    np.testing.assert_allclose(xd.pdist(NANOSECONDS, "gower"), [1, 0.01, 0.99])
    assert xd.pdist(NANOSECONDS, "hamming").tolist() == [1, 1, 1]
    assert xd.pdist(NANOSECONDS, "jaccard").tolist() == xd.pdist(NANOSECONDS, "cosine").tolist() == [0, 0, 0]
    assert xd.contingency(NANOSECONDS)[0].all()


def test_lists_of_masked_rows_are_refused():
    rows, flags = np.ma.masked_greater(X, 0.9), np.ma.masked_array(np.ones((6, 6), bool), np.eye(6))
    for call in (
        lambda: xd.cdist(list(rows)),
        lambda: xd.cdist([[0, 0, 0, 0], *rows]),
        lambda: xd.cdist([list(rows), list(rows)]),
        lambda: xd.pack_bits(list(rows)),
        lambda: xd.cdist(X, w=[1, 1, 1, np.ma.masked]),
        lambda: xd.knn(X, k=1, mask=list(flags)),
        lambda: xd.knn(X[None], k=1, exclude=([flags[0]], [flags[0]])),
    ):
        with pytest.raises(TypeError, match="mask would be ignored"):
            call()
    np.testing.assert_array_equal(xd.cdist(list(np.ma.masked_array(X))), xd.cdist(X))


def test_a_list_of_series_is_matched_by_name(pd):
    frame = pd.DataFrame(X.astype(float), columns=list("abcd"))
    rows = [row if place % 2 else row[::-1] for place, (_, row) in enumerate(frame.iterrows())]
    expected = xd.cdist(frame)
    np.testing.assert_allclose(xd.cdist(rows), expected)
    np.testing.assert_allclose(xd.cdist(rows[::2], frame), expected[::2])
    np.testing.assert_allclose(xd.cdist(rows[::2], rows[1::2]), expected[::2, 1::2])


def test_series_that_cannot_be_matched_are_refused(pd):
    named, numbered = pd.Series([True, False], ["a", "b"]), pd.Series([1.0, 2.0])
    for call in (
        lambda: xd.cdist([numbered, numbered[::-1]]),
        lambda: xd.cdist([named, named.rename({"b": "c"})], metric="hamming"),
        lambda: xd.knn(X[:2], X[:2], k=1, mask=[named, named[::-1]]),
        lambda: xd.knn([X[:2]] * 2, k=1, exclude=([named, named[::-1]], [0, 1])),
        lambda: xd.cdist(X[:, :2], metric="mahalanobis", VI=[numbered, numbered[::-1]]),
    ):
        with pytest.raises(ValueError, match="list of Series whose labels differ"):
            call()
    series = pd.Series([0, 3, 7])
    assert xd.pdist([series[:2], series[1:]]).tolist() == [5]


@every_call
def test_booleans_have_no_default_metric(call):
    flags = X > 0.5
    for rows in (flags, flags.tolist()):
        with pytest.raises(ValueError, match=r"tanimoto.*hamming.*euclidean"):
            call(rows, rows)
    np.testing.assert_allclose(call(flags, flags, p=2), call(flags * 1.0, flags * 1.0), rtol=1e-6)


def test_booleans_in_tables_and_beside_numbers_are_numbers(pd):
    flags = np.array([[True, False], [True, True]])
    assert xd.pdist(pd.DataFrame(flags)).tolist() == [1]
    assert xd.cdist(flags, [[1.0, 3.0]]).tolist() == [[3], [2]]
    assert xd.duplicates(flags, radius=1)[0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="no default metric"):
        xd.similarity(flags)


def test_rdkit_fingerprints_are_bits(pd):
    structures = pytest.importorskip("rdkit.DataStructs")
    prints = [structures.CreateFromBitString(text) for text in ("1100", "1010", "1110")]
    expected = [structures.BulkTanimotoSimilarity(each, prints) for each in prints]
    for rows in (prints, pd.Series(prints)):
        np.testing.assert_allclose(xd.similarity(rows), expected, rtol=1e-6)
    np.testing.assert_allclose(xd.paired(prints[0], prints, similarity=True), expected[0], rtol=1e-6)


@every_call
def test_a_column_of_vectors_is_rows(pd, call):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    arrow = pa.array(list(X))
    for column in (
        pd.Series(list(X), list("uvwxyz")),
        pd.Series(X.tolist()),
        pd.Series(map(tuple, X)),
        pd.Series(list(X)).to_numpy(),
        pd.Series(arrow, dtype=pd.ArrowDtype(arrow.type)),
        pl.Series(list(X)),
        pl.Series(X),
        arrow,
        pa.chunked_array([arrow[:2], arrow[2:]]),
        pa.FixedSizeListArray.from_arrays(X.ravel(), 4),
        pa.FixedShapeTensorArray.from_numpy_ndarray(X),
    ):
        np.testing.assert_allclose(call(column, column), call(X, X), rtol=1e-5)


def test_a_column_with_missing_or_ragged_vectors_is_refused(pd):
    with pytest.raises(ValueError, match="position 1 is missing"):
        xd.cdist(pd.Series([[1, 2], None]))
    with pytest.raises(ValueError, match="same length"):
        xd.cdist(pd.Series([[1, 2], [3]]))


def test_a_list_of_tensors_keeps_its_gradients(torch):
    x = torch.tensor(X, requires_grad=True)
    (expected,) = torch.autograd.grad(xd.pdist(x).sum(), x)
    for rows in (list(x), [list(x)], [list(row) for row in x]):
        torch.testing.assert_close(torch.autograd.grad(xd.pdist(rows).sum(), x)[0], expected)
    with pytest.raises(ValueError, match="same shape"):
        xd.cdist([x[0], x[1, :2]])
    with pytest.raises(TypeError, match="same place"):
        xd.cdist(list(x), X)
    for operands in ((list(x.detach()), X), (X, list(x.detach()))):
        np.testing.assert_array_equal(xd.cdist(*operands), xd.cdist(X, X))


def test_a_list_of_arrays_stays_on_its_device(backend):
    x = backend.asarray(X)
    found = xd.cdist([x[place, ...] for place in range(6)], x)
    assert found.device == x.device
    np.testing.assert_allclose(backend.numpy(found), xd.cdist(X), rtol=1e-5)
