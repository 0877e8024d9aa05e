"""Cases on which other libraries are silently wrong. Gower's are with its other tests."""

import math

import numpy as np
import pytest
from support.cases import Case

import xpdist as xd

NAN, INF = math.nan, math.inf


def by_every_route(backend, a, b, dtype, similarity=False, **keywords):
    """The value of one pair through each call, alone and among enough rows to reach the tiled kernels."""
    x, y = backend.asarray([a] * 33, dtype), backend.asarray([b] * 40, dtype)
    matrix = xd.similarity if similarity else xd.cdist
    results = [
        matrix(x[:1, :], y[:1, :], **keywords),
        matrix(x, y, **keywords),
        xd.paired(x[0, :], y[0, :], similarity=similarity, **keywords),
        xd.knn(x[:5, :], y, k=2, similarity=similarity, **keywords).values,
    ]
    if not similarity:
        results.append(xd.pdist(backend.asarray([a, b], dtype), **keywords))
    return np.concatenate([backend.numpy(result).ravel() for result in results])


EXACT = {
    "cancellation": ([30000, 30000], [30003, 30004], "float32", {}, 5),
    "cancellation in float64": ([1e9, 1e9], [1e9 + 3, 1e9 + 4], "float64", {}, 5),
    "cancellation with weights": ([30000, 30000], [30003, 30002], "float32", {"w": [3, 2.25]}, 6),
    "unsigned wrap-around": ([10, 200], [13, 204], "uint8", {}, 5),
    "uint8 products": ([1] * 300, [1] * 300, "uint8", {"metric": "dot", "similarity": True}, 300),
    "boolean products": ([1] * 257, [1] * 257, "bool", {"metric": "dot", "similarity": True}, 257),
    "cosine with itself": ([2, 3], [2, 3], "float32", {"similarity": True}, 1),
    "cosine of a tiny row": ([3e-10, 4e-10], [3, 4], "float32", {"similarity": True}, 1),
    "cosine of a huge row": ([3e20, 4e20], [3, 4], "float32", {"similarity": True}, 1),
    "cosine of the extremes": ([3e-310, 4e-310], [3e307, 4e307], "float64", {"similarity": True}, 1),
    "cosine of opposites": (
        [2, 3, 7],
        [-2, -3, -7],
        "float32",
        {"metric": "cosine", "empty": 0},
        pytest.approx(2),
    ),
    "cosine of disjoint rows": ([1, 1, 3, 0, 0], [0, 0, 0, 7, 1], "float32", {"similarity": True}, 0),
    "cosine of an empty row": ([0, 0], [3, 4], "float32", {"similarity": True}, 0),
    "cosine of two empty rows": ([0, 0], [0, 0], "float64", {"metric": "cosine"}, 1),
    "empty sets a similarity": ([0, 0], [3, 4], "float32", {"metric": "cosine", "empty": 0.75}, 0.25),
    "tanimoto of empty rows": ([0, 0], [0, 0], "float32", {"metric": "tanimoto"}, 1),
    "tanimoto of empty bits": ([0, 0], [0, 0], "bool", {"metric": "tanimoto"}, 1),
    "jaccard of empty rows": ([0, 0], [0, 0], "bool", {"metric": "jaccard"}, 0),
    "zero weight on infinity": ([0, 0], [3, INF], "float32", {"w": [1, 0]}, 3),
    "zero weight on nan": ([0, NAN], [3, 1], "float64", {"p": INF, "w": [1, 0]}, 3),
    "infinity": ([INF, 1], [0, 0], "float32", {}, INF),
    "infinity to a power": ([INF, 1], [0, 0], "float32", {"p": 1.7}, INF),
    "equal rows to a power": ([1.5, 1e-30], [1.5, 1e-30], "float32", {"p": 1.7}, 0),
    "no features": ([], [], "float32", {}, 0),
    "no features to a maximum": ([], [], "float64", {"p": INF}, 0),
    "products that overflow": ([2.0**100, 2.0**100], [2.0**40, -(2.0**40)], "float32", {"metric": "dot"}, 0),
}


@pytest.mark.parametrize(("a", "b", "stored", "keywords", "expected"), EXACT.values(), ids=EXACT)
def test_exact_values(backend, a, b, stored, keywords, expected):
    assert by_every_route(backend, a, b, stored, **keywords).tolist() == [expected] * (
        1332 + ("similarity" not in keywords)
    )


CLOSE = {
    "a high power": ([0, 0], [3, 4], "float32", {"p": 100}, 4),
    "a higher power": ([0, 0], [3, 4], "float64", {"p": 1000}, 4),
    "a high power of little": ([0, 0], [0.003, 0.004], "float32", {"p": 100}, 0.004),
    "a high weighted power": ([0, 0], [3, 4], "float32", {"p": 100, "w": [1, 2.0**-100]}, 3),
    "huge squares": ([0, 0], [3e20, 4e20], "float32", {}, 5e20),
    "tiny squares": ([0, 0], [3e-30, 4e-30], "float32", {}, 5e-30),
    "huge squares in float64": ([0, 0], [3e200, 4e200], "float64", {}, 5e200),
    "tiny squares in float64": ([0, 0], [3e-200, 4e-200], "float64", {}, 5e-200),
    "a tiny gap in ordinary rows": ([1, 0], [1, 5e-30], "float32", {}, 5e-30),
    "huge cubes": ([0, 0, 0], [3e15, 4e15, 5e15], "float32", {"p": 3}, 6e15),
    "a large weight on a tiny gap": ([0], [1e-25], "float32", {"w": [1e30]}, 1e-10),
    "a small weight on a huge gap": ([0], [1e25], "float32", {"w": [1e-30]}, 1e10),
    "tanimoto by products": (
        [3, 0, 1],
        [2, 1, 0],
        "float32",
        {"metric": "tanimoto", "similarity": True},
        2 / 3,
    ),
    "tanimoto of huge rows": ([3e30, 0, 1e30], [2e30, 1e30, 0], "float32", {"metric": "tanimoto"}, 1 / 3),
    "tanimoto of tiny rows": ([3e-30, 0, 1e-30], [2e-30, 1e-30, 0], "float32", {"metric": "tanimoto"}, 1 / 3),
    "tanimoto of opposites": (
        [1, 2],
        [-1, -2],
        "float64",
        {"metric": "tanimoto", "similarity": True},
        -1 / 3,
    ),
    "jaccard reads sets": ([3, 0, 1], [2, 1, 0], "float32", {"metric": "jaccard", "similarity": True}, 1 / 3),
    "nan in a maximum": ([NAN, 1], [0, 0], "float32", {"metric": "chebyshev"}, NAN),
    "nan to a power": ([NAN, 1], [0, 0], "float64", {"p": 1.7}, NAN),
    "nan beside an empty row": ([NAN, 1], [0, 0], "float32", {"metric": "cosine"}, NAN),
    "infinity less infinity": ([INF, 1], [INF, 0], "float32", {}, NAN),
}


@pytest.mark.parametrize(("a", "b", "stored", "keywords", "expected"), CLOSE.values(), ids=CLOSE)
def test_values_at_the_edges_of_the_dtype(backend, a, b, stored, keywords, expected):
    found = by_every_route(backend, a, b, stored, **keywords)
    np.testing.assert_allclose(found, expected, rtol=1e-5 if stored == "float32" else 1e-12)


def test_centring_is_not_what_prevents_cancellation(backend):
    rows = np.tile([[30000, 30000], [30003, 30004], [-30000, -30000], [-30003, -30004]], (10, 1))
    d = backend.numpy(xd.cdist(backend.asarray(rows, "float32")))
    assert (d[::4, 1::4] == 5).all()


@pytest.mark.parametrize("name", ["euclidean", "cosine", "tanimoto"])
def test_equal_rows_are_at_zero_wherever_they_sit(backend, name):
    x = np.random.default_rng(0).normal(size=(30, 16)).astype("float32")
    d = backend.numpy(xd.cdist(backend.asarray(x), backend.asarray(x[::-1]), name))
    assert (np.diag(d[:, ::-1]) == 0).all()


@pytest.mark.skip_backends("array_api_strict", reason="it has no float16")
def test_half_precision_is_widened(backend):
    found = by_every_route(backend, [0, 0], [300, 400], "float16")
    assert found.dtype == "float32"
    assert (found == 500).all()


def test_autocast_and_tf32_change_nothing(backend):
    if backend.library != "torch":
        pytest.skip("only torch has autocast")
    import torch

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend.device.type, dtype=torch.bfloat16):
            assert (by_every_route(backend, [100, 100], [103, 104], "float32") == 5).all()
            shared = by_every_route(backend, [1] * 258, [1] * 257 + [0], "bool", metric="jaccard")
    finally:
        torch.set_float32_matmul_precision(before)
    assert (shared == np.float32(1) / np.float32(258)).all()


def test_cosine_ranks_a_tight_cluster(backend):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=64) + 0.003 * rng.normal(size=(320, 64))).astype("float32")
    x, y = rows[:20], rows[20:]
    found = xd.knn(backend.asarray(x), backend.asarray(y), k=10, metric="cosine")
    Case("cosine", {}).check_neighbours(backend.numpy(found), x, y)
    by_similarity = xd.knn(backend.asarray(x), backend.asarray(y), k=10, similarity=True)
    np.testing.assert_array_equal(backend.numpy(by_similarity).indices, backend.numpy(found).indices)


@pytest.mark.parametrize("similarity", [False, True])
def test_nan_ranks_last_and_is_within_nothing(backend, similarity):
    query, rows = backend.asarray([[1.0, 0]]), backend.asarray([[NAN, 0], [3, 4]])
    assert backend.numpy(xd.knn(query, rows, k=2, similarity=similarity)).indices.tolist() == [[1, 0]]
    bound = {"min_similarity": -INF} if similarity else {"radius": INF}
    assert backend.numpy(xd.within(query, rows, **bound)).indices.tolist() == [1]


def test_ties_go_to_the_lower_index(backend):
    rows = backend.asarray([[1.0], [-1], [1], [-1], [0], [1]])
    assert backend.numpy(xd.knn(backend.asarray([[0.0]]), rows, k=3)).indices.tolist() == [[4, 0, 1]]


def test_a_row_is_left_out_by_index_not_by_distance(backend):
    assert backend.numpy(xd.knn(backend.asarray([[1.0], [1], [5]]), k=1)).indices.tolist() == [[1], [0], [0]]


def test_bounds_are_inclusive(backend, dtype):
    def hits(a, b, stored, **keywords):
        return len(
            backend.numpy(
                xd.within(backend.asarray([a], stored), backend.asarray([b], stored), dtype=dtype, **keywords)
            ).indices
        )

    assert hits([0, 0], [2, 3], dtype, radius=math.sqrt(13)) == 1
    assert hits([0, 0], [2, 3], dtype, radius=np.nextafter(np.sqrt(np.array(13, dtype)), 0, dtype=dtype)) == 0
    assert hits([1] * 10, [1] * 7 + [0] * 3, "bool", metric="jaccard", radius=0.3) == 1
    assert hits([1] * 25, [1] * 7 + [0] * 18, "bool", metric="tanimoto", min_similarity=0.28) == 1
    assert hits([INF], [0], dtype, radius=1e300) == 0


def test_empty_inputs(backend, dtype):
    none, two = backend.asarray(np.zeros((0, 3), dtype)), backend.asarray(np.eye(2, 3, dtype=dtype))
    results = {
        (0, 2): xd.cdist(none, two),
        (2, 0): xd.similarity(two, none),
        (0, 0): xd.cdist(none, metric="jaccard"),
        (0, 1): xd.knn(none, two, k=1).values,
    }
    for shape, result in results.items():
        assert (backend.numpy(result).shape, backend.numpy(result).dtype) == (shape, dtype)
    for result in (
        xd.pdist(none),
        xd.pdist(two[:1, :]),
        xd.paired(none, none),
        xd.within(two, radius=0.5).values,
    ):
        assert backend.numpy(result).shape == (0,)
    assert backend.numpy(xd.knn(two, k=0)).indices.shape == (2, 0)
    assert backend.numpy(xd.knn(two, none, k=1, pad=True)).indices.tolist() == [[-1], [-1]]
    assert backend.numpy(xd.within(two, none, radius=1)).offsets.tolist() == [0, 0, 0]
    assert backend.numpy(xd.within(none, two, min_similarity=0)).offsets.tolist() == [0]


def test_k_beyond_the_corpus_raises(backend):
    rows = backend.asarray([[1.0], [2.0]])
    assert backend.numpy(xd.knn(rows, rows, k=2)).indices.tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="k=3 is more than the 2 rows"):
        xd.knn(rows, rows, k=3)
    with pytest.raises(ValueError, match="other than the query itself"):
        xd.knn(rows, k=2)


def layouts(rows):
    read_only, record = rows.copy(), np.zeros(3, [("flag", "u1"), ("row", "f8", 2)])
    read_only.flags.writeable, record["row"] = False, rows
    return np.asfortranarray(rows), rows[::-1].copy()[::-1], rows.astype(">f8"), read_only, record["row"]


@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_numpy_memory_layouts(engine):
    rows = np.array([[0.0, 0], [3, 4], [6, 8]])
    for laid_out in layouts(rows):
        assert xd.cdist(laid_out, engine=engine)[0].tolist() == [0, 5, 10]
        assert xd.knn(laid_out[:1], laid_out, k=3, engine=engine).values.tolist() == [[0, 5, 10]]
        np.testing.assert_array_equal(laid_out, rows)


def test_strided_arrays_of_every_library(backend):
    columns = backend.asarray([[0.0, 9, 3, 9, 6], [0, 9, 4, 9, 8]])
    rows = columns.mT[::2, :]
    assert backend.numpy(xd.cdist(rows))[0].tolist() == [0, 5, 10]
    repeated = backend.xp.broadcast_to(rows[1:2, :], (3, 2))
    assert backend.numpy(xd.paired(rows, repeated)).tolist() == [5, 0, 5]


@pytest.mark.skip_backends("triton-interpreter", reason="it would take minutes")
def test_a_million_terms_do_not_drift(backend):
    x, y = (backend.asarray(np.full((5, 10**6), value, "float32")) for value in (0, 0.1))
    for found in (xd.cdist(x, y, "manhattan"), xd.paired(x, y, "manhattan")):
        np.testing.assert_allclose(backend.numpy(found), 100_000.0015, rtol=1e-4)


@pytest.mark.skip_backends(
    "numpy-portable", "torch-portable", "strict", "strict-device1", "triton-interpreter", reason="too slow"
)
def test_an_index_that_float32_cannot_hold(backend):
    corpus = np.ones((2**24 + 2, 1), "float32")
    corpus[-1] = 0
    found = xd.knn(backend.asarray(corpus[-1:]), backend.asarray(corpus), k=1)
    assert backend.numpy(found).indices == 16_777_217
