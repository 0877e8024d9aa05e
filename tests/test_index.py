"""An Index gives the answers of a plain search, however it was built and whoever is using it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cases import Case, main_cases

import xpdist as xd


def assert_same(backend, found, expected):
    for ours, theirs in zip(backend.numpy(found), backend.numpy(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@main_cases
def test_an_index_built_in_parts_equals_a_plain_search(backend, case):
    x, y = map(backend.asarray, case.draw("float32", (4, 18), (90, 18)))
    index = xd.Index(y[:60, :], case.name)
    index.knn(x, k=1)
    for start, stop in ((60, 60), (60, 75), (75, 85), (85, 90)):
        index.add(y[start:stop, :])
    assert len(index) == 90
    nearest = xd.knn(x, y, k=8, metric=case.name)
    radius = backend.numpy(nearest).values[0, -1]
    assert_same(backend, index.knn(x, k=8), nearest)
    assert_same(backend, index.knn(k=3), xd.knn(y, k=3, metric=case.name))
    assert_same(backend, index.within(x, radius=radius), xd.within(x, y, radius=radius, metric=case.name))
    assert_same(backend, index.within(radius=radius), xd.within(y, radius=radius, metric=case.name))


def test_an_index_can_start_empty(backend):
    index = xd.Index(backend.asarray(np.zeros((0, 1))))
    index.add(backend.asarray([[3.0], [1.0]]))
    assert backend.numpy(index.knn(backend.asarray([[0.0]]), k=2)).indices.tolist() == [[1, 0]]


def test_an_index_owns_a_copy_unless_told_otherwise():
    rows, added = np.array([[1.0], [2.0]]), np.array([[3.0]])
    index = xd.Index(rows)
    index.add(added)
    rows[0] = added[0] = 9
    assert index.knn([[0]], k=3).values.tolist() == [[1, 2, 3]]
    assert np.shares_memory(xd.Index(rows, copy=False)._segments[0].rows.storage, rows)


def test_queries_and_added_rows_take_the_dtype_of_the_index():
    index = xd.Index(np.ones((2, 1), "float32"))
    index.add([[0.1]])
    found = index.knn([[0.1]], k=1)
    assert (found.values.dtype, found.values, found.indices) == ("float32", 0, 2)


def test_real_queries_on_an_index_of_bits_are_not_read_as_bits():
    bits, queries = xd.pack_bits([[1, 0, 1], [1, 1, 0]]), np.array([[0.5, 2, 0]], "float32")
    index = xd.Index(bits)
    assert index.knn(bits[:1], k=1).values == 0
    np.testing.assert_array_equal(index.knn(queries, k=2).values, xd.knn(queries, bits, k=2).values)


def test_a_refused_addition_loses_nothing():
    index = xd.Index([[1.0, 2.0]])
    with pytest.raises(ValueError, match="rows has 3 features"):
        index.add([[1.0, 2.0, 3.0]])
    assert len(index) == 1
    assert index.knn([[1, 2]], k=1).values == 0


def test_wrong_parameters_raise_when_the_index_is_built():
    with pytest.raises(ValueError, match="w has 1 entries but the rows have 2"):
        xd.Index([[1.0, 2.0]], w=[1])


@pytest.mark.skip_backends("strict", "strict-device1", reason="its arrays cannot be pickled")
def test_a_pickled_index_gives_the_same_answers(backend):
    x, y = map(backend.asarray, Case("cosine", {}).draw("float32", (3, 5), (40, 5)))
    index = xd.Index(y, "cosine", w=[1, 2, 3, 4, 5])
    index.add(x)
    expected = index.knn(x, k=4, similarity=True)
    assert_same(backend, pickle.loads(pickle.dumps(index)).knn(x, k=4, similarity=True), expected)


def test_threads_query_and_add_at_once():
    rng = np.random.default_rng(0)
    corpus = rng.normal(size=(3000, 40)).astype("float32")
    index = xd.Index(corpus)

    def work(worker):
        index.add(rng.normal(size=(5, 40)) + 100)
        return index.knn(corpus[worker * 50 : worker * 50 + 50], k=1).indices[:, 0]

    with ThreadPoolExecutor(8) as pool:
        assert np.concatenate(list(pool.map(work, range(16)))).tolist() == list(range(800))
    assert len(index) == 3080


def test_rows_added_one_at_a_time_stay_as_they_were_given(backend):
    rows = np.random.default_rng(0).random((70, 3))
    index, queries = xd.Index(backend.asarray(rows[:1])), backend.asarray(rows[::9] + 0.001)
    for count in range(2, 71):
        index.add(backend.asarray(rows[count - 1 : count]))
        if count == 30:
            twin = copy.copy(index)
            twin.add(queries)
    assert backend.numpy(index.knn(queries, k=1).indices)[:, 0].tolist() == list(range(0, 70, 9))
    assert backend.numpy(twin.knn(queries, k=1).indices)[:, 0].tolist() == list(range(30, 38))


def test_adding_rows_leaves_an_earlier_search_its_gradient():
    torch = pytest.importorskip("torch")
    index, query = xd.Index(torch.tensor([[3.0, 4]])), torch.zeros(1, 2, requires_grad=True)
    with torch.inference_mode():
        index.add(torch.tensor([[9.0, 9]]))
    index.add(torch.tensor([[8.0, 8]]))
    found = index.knn(query, k=1)
    index.add(torch.tensor([[1.0, 0]]))
    found.values.sum().backward()
    np.testing.assert_allclose(query.grad, [[-0.6, -0.8]])


@pytest.mark.parametrize("trained", [0, 1])
def test_gradients_reach_the_only_rows_that_are_trained(trained):
    torch = pytest.importorskip("torch")
    parts = [torch.tensor([[3.0, 4], [20, 0], [30, 0]]), torch.tensor([[6.0, 8]])]
    parts[trained].requires_grad_()
    index, query = xd.Index(parts[0]), torch.zeros(1, 2)
    index.add(parts[1])
    for found in (index.knn(query, k=2), index.within(query, radius=10)):
        assert found.values.ravel().tolist() == [5, 10]
        (gradient,) = torch.autograd.grad(found.values.sum(), parts[trained], retain_graph=True)
        np.testing.assert_allclose(gradient[0], [0.6, 0.8])
    assert index.knn(k=1).indices[:, 0].tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize("w", [None, [1, 1]])
@pytest.mark.parametrize("stored", ["float32", "float16"])
@pytest.mark.parametrize("mode", ["inference", "transform"])
def test_the_first_search_of_added_rows_leaves_nothing_of_its_mode(mode, stored, w):
    torch = pytest.importorskip("torch")
    rows = torch.tensor([[20, 0], [30, 0], [40, 0], [3, 4]], dtype=getattr(torch, stored))
    index, query = xd.Index(rows[:3], w=w), torch.zeros(1, 2)
    index.add(rows[3:])

    def least(query):
        return index.knn(query, k=1).values.sum()

    (torch.inference_mode()(least) if mode == "inference" else torch.func.grad(least))(query)
    assert least(query) == 5
    least(query.requires_grad_()).backward()
    np.testing.assert_allclose(query.grad, [[-0.6, -0.8]])


@pytest.mark.filterwarnings("error")
def test_added_rows_beyond_the_dtype_raise_no_warning():
    index, query = xd.Index(np.ones((9, 2)), dtype="float32"), np.ones((1, 2))
    index.knn(query, k=1)
    index.add(np.full((1, 2), 1e300))
    assert index.knn(query, k=1).indices.tolist() == [[0]]


def test_a_large_corpus_is_copied_whole():
    rows = np.random.default_rng(0).random((33_001, 33), "float32")
    index, queries = xd.Index(rows), rows[::1000].copy()
    index.add(rows[:-1])
    rows[:] = 0
    assert index.knn(queries[:-1], k=2).indices.tolist() == [[i, i + 33_001] for i in range(0, 33_000, 1000)]
