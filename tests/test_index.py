"""An Index gives the answers of a plain search, however it was built and whoever is using it."""

import copy
import itertools
import os
import pickle
import signal
import sys
import threading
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


@pytest.mark.skip_backends("array_api_strict", reason="its arrays cannot be pickled")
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


def assert_finds_as_knn(index, queries, corpus, metric=None, **params):
    found, expected = index.knn(queries, k=3), xd.knn(queries, corpus, k=3, metric=metric, **params)
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_allclose(found.values.tolist(), expected.values.tolist(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "jaccard", "hamming"])
@pytest.mark.parametrize("kind", ["array", "strided", "map", "tensor", "frame"])
def test_a_borrowed_corpus_is_read_at_each_search(kind, metric, tmp_path):
    old, new, added = np.random.default_rng(0).integers(3, size=(3, 300, 40)).astype("float32")
    memory = corpus = old
    if kind == "strided":
        memory = corpus = np.asfortranarray(old)
    elif kind == "map":
        memory = corpus = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", old.dtype, old.shape)
    elif kind == "tensor":
        corpus = pytest.importorskip("torch").from_numpy(old)
    elif kind == "frame":
        corpus = pytest.importorskip("pandas").DataFrame(old, copy=False)
    like = corpus.new_tensor if kind == "tensor" else np.array
    index = xd.Index(corpus, metric, copy=kind == "map")
    for values, later in (new, added[:0]), (new[::-1], added):
        index.add(like(later))
        for _ in range(3):
            index.knn(like(new), k=3)
        memory[:] = values
        assert_finds_as_knn(index, like(new[:9]), like(np.concatenate([values, later])), metric)


def test_a_borrowed_tensor_that_is_converted_or_resized_is_followed_or_refused():
    torch = pytest.importorskip("torch")
    model = torch.nn.Embedding.from_pretrained(torch.eye(40))
    index, queries = xd.Index(model.weight, copy=False), torch.eye(40)[:5]
    index.knn(queries, k=3)
    assert_finds_as_knn(index, queries, model.half().weight)
    model.weight.data = model.weight.data[10:].flip(0)
    assert len(index) == 30
    assert_finds_as_knn(index, queries, model.weight)
    twin_model, twin = copy.deepcopy((model, index))
    twin.knn(queries, k=3)
    twin_model.weight.data.add_(1)
    assert_finds_as_knn(twin, queries, twin_model.weight)
    index.add(queries)
    model.weight.data = model.weight.data[1:]
    with pytest.raises(ValueError, match=r"changed from shape \(30, 40\)"):
        index.knn(queries, k=3)
    model.double()
    with pytest.raises(ValueError, match=r"changed to dtype torch\.float64"):
        index.knn(queries, k=3)


@pytest.mark.parametrize(("metric", "name"), [("euclidean", "w"), ("cosine", "w"), ("seuclidean", "V")])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_trained_parameter_is_read_at_each_search_even_when_frozen(metric, name, dtype):
    torch = pytest.importorskip("torch")
    rows = torch.tensor(np.random.default_rng(0).random((300, 40), "float32"))
    parameter = torch.ones(40, dtype=getattr(torch, dtype), requires_grad=True)
    measure = xd.measure(metric, **{name: parameter})
    parameter.requires_grad_(False)
    index = xd.Index(rows[:200], measure)
    index.add(rows[200:])
    for _ in range(3):
        index.knn(rows[:9], k=3)
    parameter.data[:20] = 0.01
    assert_finds_as_knn(index, rows[:9], rows, metric, **{name: parameter.clone()})


def test_a_parameter_that_is_not_trained_is_copied():
    torch = pytest.importorskip("torch")
    w = torch.ones(2)
    index = xd.Index(torch.tensor([[3.0, 4]]), w=w)
    w[0] = 0
    assert index.knn(torch.zeros(1, 2), k=1).values == 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_an_add_can_add():
    inside, leave = threading.Event(), threading.Event()

    class Slow:
        def __hash__(self):
            inside.set()
            leave.wait()
            return 0

    index = xd.Index(np.array([["a"], [1]], dtype=object), "hamming")
    adder = threading.Thread(target=index.add, args=[np.array([[Slow()]])])
    adder.start()
    assert inside.wait(60)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            index.add([["b"]])
        finally:
            os._exit(len(index))
    leave.set()
    adder.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(index) == 3


@pytest.mark.parametrize("metric", ["euclidean", "gower"])
def test_an_interrupt_at_any_line_of_add_leaves_all_of_the_rows_or_none(metric):
    def add_until(index, lines):
        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(("index.py", "growing.py", "_forking.py")):
                return None
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            index.add([[5.0], [9.0]])
        except KeyboardInterrupt:
            return False
        finally:
            sys.settrace(earlier)
        return True

    for count in itertools.count():
        index = xd.Index([[1.0]], metric)
        index.add([[1.0]])
        finished = add_until(index, iter(range(count)))
        rows = [[1.0], [1.0], [5.0], [9.0]][: len(index)]
        assert len(rows) == 4 or (len(rows) == 2 and not finished)
        adder = threading.Thread(target=index.add, args=[[[9.0]]], daemon=True)
        adder.start()
        adder.join(60)
        assert_finds_as_knn(index, [[8.0]], [*rows, [9.0]], metric)
        if finished:
            break


@pytest.mark.parametrize("start", [[2020, 2020], [], [np.nan]])
@pytest.mark.parametrize("form", ["array", "frame", "untyped frame", "pickled"])
def test_gower_learns_a_range_when_there_first_is_one(start, form):
    def rows(years):
        if "frame" not in form:
            return np.reshape(years, (-1, 1))
        dtype = object if form == "untyped frame" else None
        return pytest.importorskip("pandas").DataFrame({"year": years}, dtype=dtype)

    index = xd.Index(rows(start), "gower")
    index.knn(rows([2031]), k=1, pad=True)
    index = pickle.loads(pickle.dumps(index)) if form == "pickled" else index
    for years in [2020], [2050, 2030], [2080]:
        index.add(rows(years))
    found = index.knn(rows([2031]), k=2)
    assert found.indices.tolist() == [[len(start) + 2, 0 if 2020 in start else len(start)]]
    np.testing.assert_allclose(found.values, [[1 / 30, 11 / 30]])


def test_an_empty_gower_index_learns_the_kinds_of_its_columns():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"n": [1, 5, 3], "t": list("aba"), "d": pd.to_datetime(["2020", "2024", "2021"])})
    index = xd.Index(pd.DataFrame(columns=frame.columns), "gower")
    index.add(frame)
    assert_finds_as_knn(index, frame, frame, "gower")


def test_adding_changes_neither_a_known_range_nor_a_measure_that_was_given_fitted():
    rows = [[0, 7], [4, 7]]
    index, fixed = xd.Index(rows, "gower"), xd.Index(rows, fitted := xd.Gower().fit(rows))
    index.add([[8, 9]])
    fixed.add([[8, 9]])
    assert index.knn([[0, 8]], k=3).values.tolist() == [[0.25, 0.75, 1.25]]
    assert fixed.measure is fitted


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("form", ["array", "tensor", "frame", "sparse"])
def test_integers_that_the_index_would_round_are_refused(form, metric):
    module, maker = {
        "array": ("numpy", "array"),
        "tensor": ("torch", "tensor"),
        "frame": ("pandas", "DataFrame"),
        "sparse": ("scipy.sparse", "csr_array"),
    }[form]
    like, seconds = getattr(pytest.importorskip(module), maker), 1_700_000_000 + np.array([[0], [30], [60]])
    index = xd.Index(like(seconds.astype("float32")), metric, dtype="float32")
    for _ in range(2):
        index.knn(like(seconds % 100), k=1)
    for call in index.add, lambda x: index.knn(x, k=1), lambda x: xd.Index(x, metric, dtype="float32"):
        with pytest.raises(ValueError, match=r"integer 1700000030, .* dtype='float64'"):
            call(like(seconds))
    index.add(like(seconds[:1]))
    index.add(like(seconds.astype("float64")))
    assert len(index) == 7
    with pytest.raises(ValueError, match="integer 1700000030000000001"):
        xd.Index(like(seconds), metric).add(like(seconds[1:] * 10**9 + 1))


@pytest.mark.parametrize("metric", ["hamming", "gower"])
def test_measures_that_keep_integers_apart_take_any(metric):
    seconds = 1_700_000_000 + np.array([[0], [30], [60]])
    index = xd.Index(np.zeros((0, 1), "float32"), metric)
    index.add(seconds)
    assert index.knn(seconds, k=1).indices.tolist() == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("parts", "refused"),
    [([[["a"], ["b"]]], [[3]]), ([[[1], [2]]], [["a"]]), ([[[None]] * 9, [["a"], ["b"]]], [[3]])],
)
def test_labels_that_could_not_be_compared_are_not_added(parts, refused):
    index = xd.Index(parts[0], "hamming")
    for part in parts[1:]:
        index.add(part)
    with pytest.raises(TypeError, match=r"column 0 holds \w+ in rows but \w+ in the corpus"):
        index.add(refused)
    assert index.knn(parts[-1], k=1).values.tolist() == [[0], [0]]
    assert index.knn(k=1).values.min() == 1


def test_a_column_of_mixed_labels_still_takes_any_query_after_an_add():
    rows = [["a"], [1], ["b"], [2], ["c"], [3]]
    index = xd.Index(rows[:4], "hamming")
    index.add(rows[4:5])
    index.add(rows[5:])
    assert [index.knn([row], k=1).indices.item() for row in rows] == list(range(6))
    assert index.knn(k=1).values.min() == 1


def test_encoded_and_plain_rows_do_not_mix_in_a_gower_index():
    rows = [[0, "x"], [1, "y"]]
    fitted = xd.Gower(nominal=[1]).fit(rows)
    for first, later in itertools.permutations([rows, fitted.encode(rows)]):
        with pytest.raises(ValueError, match="encode both or neither"):
            xd.Index(first, fitted).add(later)


@pytest.mark.parametrize("form", ["frame", "borrowed", "list", "text", "numbers", "estimator"])
def test_a_pickle_holds_no_ignored_column(form):
    secret, rows = b"SECRET", [["SECRET1", 1, "a"], ["SECRET2", 4, "b"], ["SECRET3", 2, "a"]]
    measure = xd.Gower(ignore=[0], nominal=[2])
    if form == "numbers":
        secret, rows = np.float64(123456.789).tobytes(), np.array([[123456.789, n, n % 2] for n in (1, 4, 2)])
    elif form == "text":
        secret, rows = "SECRET".encode("utf-32-le"), np.array(rows)
    elif form != "list":
        rows = pytest.importorskip("pandas").DataFrame(rows, columns=["ssn", "n", "t"])
        measure = xd.Gower(ignore=["ssn"])
    if form == "estimator":
        pytest.importorskip("sklearn")
        from xpdist.sklearn import NearestNeighbors

        pickled = pickle.dumps(NearestNeighbors(metric=measure).fit(rows))
        index = pickle.loads(pickled).index_
    else:
        index = xd.Index(rows[:2], measure, copy=form != "borrowed")
        index.add(rows[2:])
        index = pickle.loads(pickled := pickle.dumps(index))
    assert secret not in pickled
    assert_finds_as_knn(index, rows, rows, measure)


def as_frame(rows, dtype):
    return pytest.importorskip("pandas").DataFrame(rows.astype(dtype))


KINDS = {
    "float32": lambda rows: rows.astype("float32"),
    "float64": lambda rows: rows + 1e-12 * rows,
    "int64": lambda rows: rows,
    "long integers": lambda rows: rows + 2**60,
    "bool": lambda rows: rows > 1,
    "bits": lambda rows: xd.pack_bits(rows > 1),
    "sparse": lambda rows: pytest.importorskip("scipy.sparse").csr_array(rows),
    "int frame": lambda rows: as_frame(rows, "int64"),
    "float frame": lambda rows: as_frame(rows / 2, "float64"),
    "text": lambda rows: rows.astype("U1"),
    "long text": lambda rows: (rows * 11).astype("U2"),
}


@pytest.mark.parametrize(
    ("metric", "kinds"),
    [
        ("euclidean", ["float32", "float64"]),
        ("euclidean", ["float64", "int64", "bool", "float frame"]),
        ("cosine", ["float64", "sparse", "float32"]),
        ("jaccard", ["bits", "bool", "float32"]),
        ("hamming", ["float32", "float64", "long integers"]),
        ("hamming", ["text", "long text"]),
        ("hamming", ["int frame", "float frame", "int64"]),
        ("gower", ["int frame", "float frame", "float32"]),
    ],
)
def test_adds_of_alternating_kinds_leave_few_segments_and_keep_their_values(metric, kinds):
    rng = np.random.default_rng(0)
    parts = [KINDS[kinds[step % len(kinds)]](rng.integers(4, size=(2, 5))) for step in range(64)]
    index = xd.Index(parts[0], metric)
    for part in parts[1:]:
        index.add(part)
    assert len(index._segments) <= 7
    for queries in parts[-len(kinds) :]:
        expected = np.hstack([xd.cdist(queries, part, index.measure) for part in parts])
        found = index.knn(queries, k=128)
        np.testing.assert_allclose(found.values, np.take_along_axis(expected, found.indices, 1), 1e-5, 1e-6)
    assert index.knn(k=1).indices.shape == (128, 1)


def test_a_frame_supplies_a_range_to_a_gower_index_of_an_array():
    pd = pytest.importorskip("pandas")
    index = xd.Index([[2020, 1, 5], [2020, 2, 6]], xd.Gower(nominal=[1], ignore=[-1]))
    index.add(pd.DataFrame({"year": [2050, 2030], "kind": [9, 9], "id": [7, 8]}))
    np.testing.assert_allclose(index.knn([[2031, 9, 0]], k=2).values, [[1 / 60, 19 / 60]])


def test_an_empty_array_of_numbers_lets_a_gower_index_take_text():
    index, rows = xd.Index(np.empty((0, 2)), xd.Gower(nominal=[1])), [[1, "a"], [5, "b"], [3, "a"]]
    index.add(rows)
    assert_finds_as_knn(index, rows, rows, xd.Gower(nominal=[1]))


@pytest.mark.parametrize("count", [0, 9])
def test_frames_in_an_index_that_began_with_an_array_are_matched_by_name(count):
    pd = pytest.importorskip("pandas")
    index = xd.Index(np.zeros((count, 2)))
    index.add(pd.DataFrame({"a": [1, 1, 1], "b": [5, 5, 5]}))
    index.add(row := pd.DataFrame({"b": [7], "a": [2]}))
    for query in row, row[["a", "b"]]:
        assert index.knn(query, k=2).values.tolist() == [[0, 5**0.5]]
