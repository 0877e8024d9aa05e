"""An index comes back from a file as it was, in memory or mapped, and can go on changing."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.files import description
from support.saved import MANY, NAMES, ROWS, SETS, TABLE, gower

import xpdist as xd
from xpdist._base.arrays import is_memory_mapped, to_numpy
from xpdist._index import saving
from xpdist._run import placement

both_ways = pytest.mark.parametrize("mmap", [False, True], ids=["read", "mapped"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "index.xpd"


def assert_alike(loaded, index, queries, **arguments):
    assert (len(loaded), loaded.ids.tolist()) == (len(index), index.ids.tolist())
    found, expected = (each.knn(queries, k=4, pad=True, **arguments) for each in (loaded, index))
    assert type(found.values) is type(expected.values)
    for field in ("values", "indices", "ids"):
        np.testing.assert_array_equal(to_numpy(getattr(found, field)), to_numpy(getattr(expected, field)))


def rows_of(kind):
    if kind in ("pandas", "polars"):
        columns = {"size": ROWS[:, 0], "kind": ["a", "b", None] * 4}
        return pytest.importorskip(kind).DataFrame(columns), "gower"
    if kind == "sparse":
        return pytest.importorskip("scipy.sparse").csr_array(ROWS * (ROWS > 30)), "euclidean"
    if kind == "bits":
        return xd.pack_bits(SETS), "tanimoto"
    if kind in ("U5", "object"):
        return (ROWS > 30).astype("U5").astype(kind), "hamming"
    return (SETS, "tanimoto") if kind == "bool" else (ROWS.astype(kind), "euclidean")


@both_ways
@pytest.mark.parametrize(
    "kind",
    ["float64", "float16", "int8", ">f4", "bool", "U5", "object", "bits", "sparse", "pandas", "polars"],
)
def test_every_kind_of_rows_goes_through_changes_and_restarts(kind, mmap, path):
    rows, metric = rows_of(kind)
    index = xd.Index(rows[:6], metric, ids=NAMES[:6], groups=[1, "b", None] * 2, engine="portable")
    index.save(path)
    for start in 4, 7:
        loaded, before = xd.load(path, mmap=mmap), path.read_bytes()
        for each in index, loaded:
            each.add(rows[start + 1 : start + 5], ids=NAMES[start : start + 4], groups="b", replace=True)
            each.remove(NAMES[start - 3])
        assert path.read_bytes() == before
        loaded.save(path)
        for each in loaded, xd.load(path, mmap=mmap):
            assert_alike(each, index, rows[:3], groups=["b", 1, "b"], engine="portable")
            assert each.groups.tolist() == index.groups.tolist()
            assert type(each.rows()) is type(rows)
    with pytest.raises(TypeError, match="stores groups"):
        loaded.knn(rows[:1], k=1)


@both_ways
def test_it_answers_in_the_library_of_its_queries(backend, mmap, path):
    rows = backend.asarray(ROWS, "float32")
    # A loaded index holds NumPy's rows, and torch rounds square roots differently, so this measure has none.
    index = xd.Index(rows[:8, :], "chebyshev", ids=np.arange(8) * 3)
    index.save(path)
    loaded = xd.load(path, mmap=mmap, device="auto")
    for each in index, loaded:
        each.add(rows[8:, :])
    assert_alike(loaded, index, rows[:2, :])
    np.testing.assert_array_equal(backend.numpy(loaded.within(rows[:2, :], radius=0).indices), [0, 3])
    np.testing.assert_array_equal(loaded.knn(ROWS[:2], k=1).indices, [[0], [3]])
    assert_alike(pickle.loads(pickle.dumps(loaded)), index, rows[:2, :])


@both_ways
def test_a_device_searches_the_rows_of_a_file(backend, mmap, path, monkeypatch):
    if backend.library == "numpy":
        pytest.skip("NumPy is the host")
    # The backend stands in for the GPU that device="auto" finds.
    monkeypatch.setattr(placement, "find_device", lambda *_: (backend.xp, backend.device))
    xd.Index(ROWS.astype("int8"), ids=NAMES).save(path)
    loaded = xd.load(path, mmap=mmap, device="auto")
    for queries in ROWS[:2], backend.asarray(ROWS[:2]):
        found = loaded.knn(queries, k=1)
        assert (type(found.values), found.ids[:, 0].tolist()) == (type(queries), NAMES[:2])


@both_ways
def test_bfloat16_keeps_its_size_and_opens_without_torch(mmap, path, monkeypatch):
    torch = pytest.importorskip("torch")
    index = xd.Index(rows := torch.tensor(ROWS / 7).bfloat16(), engine="portable")
    index.save(path)
    assert_alike(loaded := xd.load(path, mmap=mmap), index, rows[:2], engine="portable")
    torch.testing.assert_close(loaded.rows(), rows, rtol=0, atol=0)
    expected = rows.float().numpy()
    monkeypatch.setitem(sys.modules, "torch", None)
    np.testing.assert_array_equal(xd.load(path, mmap=mmap).rows(), expected, strict=True)


@both_ways
def test_on_a_torch_device_it_gives_gradients(mmap, path):
    torch = pytest.importorskip("torch")
    xd.Index(ROWS).save(path)
    query = torch.tensor(ROWS[3:4] + np.array([3, 4, 0]) / 10, requires_grad=True)
    with pytest.raises(ValueError, match=r"requires a gradient.*torch.device"):
        xd.load(path, mmap=mmap).knn(query, k=1)
    xd.load(path, mmap=mmap, device=query.device).knn(query, k=1, engine="portable").values.backward()
    np.testing.assert_allclose(query.grad, [[0.6, 0.8, 0]])


def test_numbers_are_not_reused_and_removed_rows_leave_no_trace(path):
    index = xd.Index(ROWS, groups=[*["kept"] * 11, "gone"])
    index.remove([11])
    index.save(path)
    assert b"gone" not in path.read_bytes()
    assert ROWS[10].tobytes() in path.read_bytes()
    assert ROWS[11].tobytes() not in path.read_bytes()
    loaded = xd.load(path)
    loaded.add(ROWS[:1], groups="kept")
    assert loaded.ids[-2:].tolist() == [10, 12]


def test_ignored_columns_stay_out_of_the_file_and_gower_goes_on_learning(path):
    table = TABLE.copy()
    table["secret"], table["day"] = 0x0123456789, "2020-01-01"
    index = xd.Index(table, gower(), copy=False)
    index.save(path)
    assert table["secret"][0].tobytes() not in path.read_bytes()
    for each in index, (loaded := xd.load(path)):
        each.add(TABLE)
    assert_alike(loaded, index, TABLE[:3])


@both_ways
@pytest.mark.parametrize("shape", ["empty", "emptied", "batches", "mixed dtypes"])
def test_unusual_indexes(shape, mmap, path):
    rows = ROWS.reshape(2, 6, 3) if shape == "batches" else ROWS
    first = {"empty": rows[:0], "mixed dtypes": rows.astype("int8")}.get(shape, rows)
    index = xd.Index(first, dtype="float64", engine="portable")
    if shape != "empty":
        index.add(rows / 3)
        index.remove(index.ids if shape == "emptied" else 1)
    index.save(path)
    assert_alike(loaded := xd.load(path, mmap=mmap), index, rows, engine="portable")
    for each in index, loaded:
        each.add(rows)
    assert_alike(loaded, index, rows, engine="portable")


def test_an_emptied_index_still_wants_string_ids_and_groups(path):
    index = xd.Index(ROWS, ids=NAMES, groups="a")
    index.remove(NAMES)
    index.save(path)
    loaded = xd.load(path, mmap=True)
    for arguments, lacking in ({"groups": "b"}, "ids="), ({"ids": ["x"]}, "groups="):
        with pytest.raises(TypeError, match=f"needs {lacking}"):
            loaded.add(ROWS[:1], **arguments)


def test_a_custom_measure_is_supplied_again(path):
    metric = xd.custom(lambda xp, a, b: xp.abs(a - b))
    (index := xd.Index(ROWS, metric)).save(path)
    with pytest.raises(ValueError, match=r"custom measure.*metric="):
        xd.load(path)
    with pytest.raises(TypeError, match="metric must be"):
        xd.load(path, metric="manhattan")
    assert_alike(xd.load(path, metric=metric), index, ROWS[:2], engine="portable")
    xd.Index(ROWS).save(path)
    with pytest.raises(ValueError, match="leave metric= out"):
        xd.load(path, metric=metric)


@pytest.mark.parametrize("most_values", [saving.MOST_VALUES, 1024 * 8])
def test_a_mapped_index_searches_with_the_codes_in_its_file(most_values, path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_VALUES", most_values)
    index = xd.Index(MANY.astype("float16"), "cosine")
    index.remove([5, 700])
    index.save(path)
    segments = description(path)["contents"]["segments"]
    assert len(segments) == (1 if most_values > MANY.size else 2)
    loaded = xd.load(path, mmap=True)
    assert_alike(loaded, index, MANY[:2] + 1, plan={"prefilter": "int8"})
    segment = loaded._segments[0]
    for array in segment.rows.storage, segment.exported()["int8.v1.panels"]:
        assert is_memory_mapped(array)
        assert array.ctypes.data % 64 == 0


def test_a_file_has_one_state_while_another_thread_changes_the_index(path):
    index, done = xd.Index(np.arange(50.0)[:, None], engine="portable"), threading.Event()

    def change():
        while not done.is_set():
            oldest = index.ids[0]
            index.add([[oldest + 50.0]])
            index.remove(oldest)

    (thread := threading.Thread(target=change)).start()
    try:
        for _ in range(5):
            index.save(path)
            loaded = xd.load(path)
            np.testing.assert_array_equal(loaded.rows()[:, 0], loaded.ids)
    finally:
        done.set()
        thread.join()


SAVE_UNDER_A_LIMIT = """
import resource, signal, sys, xpdist as xd
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
index = xd.load(sys.argv[1], mmap=True)
index.remove(0)
resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))
try:
    index.save(sys.argv[1])
except OSError as error:
    print(error.filename, index.rows().sum())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_a_save_that_fails_midway_leaves_the_mapped_file_whole(action, path):
    xd.Index(ROWS).save(path)
    before = path.read_bytes()
    ended = subprocess.run([sys.executable, "-Bc", SAVE_UNDER_A_LIMIT, path, action], capture_output=True)
    assert path.read_bytes() == before
    if action == "SIG_DFL":
        assert ended.returncode < 0
    else:
        assert (ended.stdout.decode().strip(), ended.stderr) == (f"{path} {ROWS[1:].sum()}", b"")
        assert list(path.parent.iterdir()) == [path]
