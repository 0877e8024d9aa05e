"""An Index keeps its rows under their ids and groups, as a dict would, through adds and removals."""

import contextlib
import copy
import datetime as dt
import gc
import itertools
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import narwhals as nw
import numpy as np
import pytest
from support.backends import BACKENDS

import xpdist as xd
from xpdist._engines.pairs import Corpus

POOL, QUERIES, TENANTS = 64, 3, ["ann", "bo", 7, None]


class Arrays:
    """A pool of rows of small whole numbers, whose distances are exact and often tie."""

    metric = "manhattan"

    def __init__(self, backend):
        self.backend, self.values = (
            backend,
            np.random.default_rng(0).integers(0, 3, (POOL, 9)).astype("float32"),
        )

    def rows(self, numbers):
        return self.backend.asarray(self.values[numbers])

    def assert_holds(self, rows, numbers):
        np.testing.assert_array_equal(self.backend.numpy(rows), self.values[numbers], strict=True)


class Bits(Arrays):
    metric = "hamming_count"

    def rows(self, numbers):
        return xd.Bits(self.backend.asarray(np.packbits(self.values[numbers] > 0, axis=1)), 9, bitorder="big")

    def assert_holds(self, rows, numbers):
        np.testing.assert_array_equal(self.backend.numpy(rows.unpack()), self.values[numbers] > 0)


class Sparse(Arrays):
    def rows(self, numbers):
        return pytest.importorskip("scipy.sparse").csr_array(self.values[numbers])

    def assert_holds(self, rows, numbers):
        np.testing.assert_array_equal(rows.toarray(), self.values[numbers], strict=True)


class Frames(Arrays):
    @property
    def metric(self):
        return xd.Gower(ignore=["note"]).fit(self.rows(np.arange(POOL)))

    def rows(self, numbers):
        size, colour = (
            self.values[numbers, 0],
            np.array(["red", "green", "blue"])[self.values[numbers, 1].astype(int)],
        )
        return pytest.importorskip("pandas").DataFrame({"size": size, "note": "private", "colour": colour})

    def assert_holds(self, rows, numbers):
        assert rows.to_dict("list") == self.rows(numbers).drop(columns="note").to_dict("list")


class Model:
    """An index beside a dict from each id to the number of its row in the pool, and its tenant."""

    def __init__(self, pool, id_kind, seed):
        self.pool, self.id_kind, self.random = pool, id_kind, np.random.default_rng(seed)
        self.numpy, self.held, self.next_id = pool.backend.numpy, {}, 0
        self.queries = pool.rows(np.arange(QUERIES))
        self.distances = self.numpy(xd.cdist(*[pool.rows(np.arange(POOL))] * 2, pool.metric))
        rows, arguments = self.arrivals(40, replace=False)
        self.index = xd.Index(rows, pool.metric, **arguments)

    def some_ids(self, most):
        ids = list(self.held)
        return [ids[place] for place in self.random.permutation(len(ids))[: self.random.integers(most + 1)]]

    def arrivals(self, count, replace):
        ids = self.some_ids(count) if replace else []
        if self.id_kind is None:
            ids += range(self.next_id, self.next_id + count - len(ids))
            self.next_id = max([self.next_id, *(id + 1 for id in ids)])
        while len(ids) < count:
            if (id := self.id_kind(self.random.integers(200))) not in [*self.held, *ids]:
                ids.append(id)
        numbers, tenants = self.random.integers(POOL, size=count), self.tenants(count)
        for id, number, tenant in zip(ids, numbers, tenants, strict=True):
            self.held.pop(id, None)
            self.held[id] = number, tenant
        return self.pool.rows(numbers), {"ids": ids if self.id_kind or replace else None, "groups": tenants}

    def tenants(self, count):
        return [TENANTS[place] for place in self.random.integers(len(TENANTS), size=count)]

    def change(self):
        step = self.random.integers(8)
        if step < 4:
            rows, arguments = self.arrivals(self.random.integers(5), replace=step < 2)
            self.index.add(rows, **arguments, replace=bool(step < 2))
        elif step < 7:
            self.index.remove(ids := self.some_ids(3 if self.random.integers(12) else len(self.held)))
            self.held = {id: row for id, row in self.held.items() if id not in ids}
        else:
            self.index = copy.deepcopy(self.index)

    def check_contents(self):
        index, ids = self.index, self.some_ids(4)
        assert (len(index), index.ids.tolist()) == (len(self.held), list(self.held))
        assert index.groups.tolist() == [tenant for _, tenant in self.held.values()]
        for id in map(self.id_kind or int, self.random.integers(200, size=4)):
            assert (id in index) == (id in self.held)
        self.pool.assert_holds(index.rows(), [number for number, _ in self.held.values()])
        self.pool.assert_holds(index.rows(ids), [self.held[id][0] for id in ids])

    def filters(self, n):
        """Some arguments, and the pairs that they allow."""
        ids, allowed, chance = list(self.held), np.ones((n, len(self.held)), bool), self.random.random(5)
        labels = self.tenants(n) if chance[0] < 0.6 else [TENANTS[self.random.integers(3)]] * n
        equal = np.array(
            [[t is not None and t == label for _, t in self.held.values()] for label in labels], bool
        )
        name = self.random.choice(["groups", "exclude", ""])
        given = {name: labels if chance[0] < 0.6 or not n else labels[0]} if name else {"groups": False}
        allowed &= equal.reshape(allowed.shape) == (name == "groups") if name else True
        if chance[1] < 0.3:
            given["only"] = self.some_ids(20)
            allowed &= np.array([id in given["only"] for id in ids], bool)
        if chance[2] < 0.3:
            given["mask"] = self.random.random(allowed.shape[int(chance[3] < 0.5) :]) < 0.7
            allowed &= given["mask"]
        if chance[4] < 0.2 and n:
            lists, none = [self.some_ids(6) for _ in range(n)], None if self.id_kind is str else -1
            given["candidates"] = [own + [none] * (7 - len(own)) for own in lists]
            allowed &= np.array([[id in own for id in ids] for own in lists], bool).reshape(allowed.shape)
        return given, allowed

    def check_search(self):
        ids, numbers = list(self.held), [number for number, _ in self.held.values()]
        queries = None if self.random.random() < 0.15 else self.queries
        distances = self.distances[numbers if queries is None else slice(QUERIES)][:, numbers]
        given, allowed = self.filters(len(distances))
        allowed &= ~np.eye(len(ids), dtype=bool) if queries is None else True
        lists = [
            [j for j in np.argsort(row, kind="stable") if own[j]]
            for row, own in zip(distances, allowed, strict=True)
        ]
        if self.random.random() < 0.6:
            found, lists = self.index.knn(queries, k=4, pad=True, **given), [own[:4] for own in lists]
            positions = [j for own in lists for j in own + [-1] * (4 - len(own))]
        else:
            radius = float(np.unique(self.distances)[3]) + 1e-4
            lists = [[j for j in own if row[j] <= radius] for own, row in zip(lists, distances, strict=True)]
            found, positions = (
                self.index.within(queries, radius=radius, **given),
                [j for own in lists for j in own],
            )
        names = [[*ids, None if self.id_kind is str else -1][j] for j in positions]
        assert (found.ids if self.id_kind is str else self.numpy(found.ids)).ravel().tolist() == names
        assert self.numpy(found.indices).ravel().tolist() == (positions if self.id_kind is str else names)
        assert self.numpy(found.edges()).T.tolist() == [[j, i] for i, own in enumerate(lists) for j in own]
        assert found.corpus_size == len(ids)

    def run(self, steps):
        for _ in range(steps):
            self.change()
            self.check_contents()
            self.check_search()


@pytest.mark.parametrize(("kind", "id_kind"), [(Arrays, None), (Arrays, str), (Bits, int)])
def test_an_index_behaves_as_a_dict_does(backend, kind, id_kind):
    Model(kind(backend), id_kind, seed=1).run(4 if backend.name == "triton-interpreter" else 50)


@pytest.mark.parametrize(("kind", "id_kind"), [(Sparse, int), (Frames, None), (Frames, str)])
def test_an_index_of_sparse_rows_or_frames_behaves_as_a_dict_does(kind, id_kind):
    Model(kind(BACKENDS["numpy"]), id_kind, seed=2).run(60)


def line(*places):
    return np.array(places, "float32")[:, None]


def test_default_ids_are_never_reused_or_shifted():
    index = xd.Index(line(0, 1, 2))
    index.remove([2, 0, 2])
    index.add(line(3))
    index.add(line(4), ids=10)
    index.remove(10)
    index = pickle.loads(pickle.dumps(index))
    index.add(line(5))
    assert index.ids.tolist() == index.knn(line(0), k=3).indices[0].tolist() == [1, 3, 11]
    assert not any(id in index for id in (0, -1, "1", 1.5, True, None, [1], 2**70))


@pytest.mark.parametrize("kind", [int, str])
def test_ids_are_found_after_thousands_of_changes(kind):
    random = np.random.default_rng(3)
    ids = list(map(kind, random.permutation(2**16) * 2**40))
    index = xd.Index(line(*range(30_000)), ids=ids[:30_000], groups=np.arange(30_000) % 7)
    places = dict(zip(ids[:30_000], range(30_000), strict=True))
    for start in range(30_000, 42_000, 400):
        some = [ids[place] for place in random.permutation(len(ids))[:400]]
        new = np.arange(start, start + 400)
        index.add(line(*new), ids=some, groups=new % 7, replace=True)
        places |= zip(some, new, strict=True)
        assert index.rows(some[0]).item() == start
    assert index.rows(list(places)).ravel().tolist() == list(places.values())
    found = index.within(line(0), radius=np.inf, groups=3)
    assert found.ids.tolist() == sorted((id for id in places if places[id] % 7 == 3), key=places.get)


def test_a_result_keeps_its_ids_through_later_changes_and_pickling():
    pytest.importorskip("scipy")
    index = xd.Index(line(*range(20)), ids=np.arange(20)[::-1] * 10)
    index.remove(190)
    found, names = (
        index.within(line(0), radius=2),
        xd.Index(line(1, 2), ids=["a\0", ""]).within(line(3), radius=5),
    )
    index.remove(index.ids)
    found = pickle.loads(pickle.dumps(found))
    assert found.ids.tolist() == found.row(0).ids.tolist() == [180, 170]
    assert found.to_scipy().toarray().tolist() == [[1, 2] + [0] * 17]
    assert names.row(0).ids.tolist() == ["", "a\0"]


def test_labels_for_both_sides_go_by_position():
    index = xd.Index(line(*range(20)))
    index.remove(0)
    parity = index.ids % 2
    assert index.knn(line(0), k=2, groups=([0], parity)).ids.tolist() == [[2, 4]]
    assert index.knn(line(0), k=2, exclude=([0], parity)).ids.tolist() == [[1, 3]]
    assert index.knn(k=1, groups=parity).ids[:2].tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda i: i.add(line(5, 6), ids=["c", "a"], groups=1),
            ValueError,
            "'a', which is already.*replace=True",
        ),
        (lambda i: i.add(line(5, 6), ids=["c", "c"], groups=1), ValueError, "'c' 2 times"),
        (lambda i: i.add(line(5, 6), ids=["c"], groups=1), ValueError, "each of 2 rows, not 1"),
        (lambda i: i.add(line(5, 6), ids=["c", 4], groups=1), TypeError, "not int and str"),
        (lambda i: i.add(line(5, 6), ids={"c", "d"}, groups=1), TypeError, "order of the rows"),
        (lambda i: i.add(line(5), ids=[4], groups=1), TypeError, "those of this Index are strings"),
        (lambda i: i.add(line(5), groups=1), TypeError, "needs ids="),
        (lambda i: i.add(line(5), ids="c"), TypeError, "needs groups="),
        (lambda i: i.add(line(5), ids="a", groups=[1, 2], replace=True), ValueError, "each of 1 rows"),
        (lambda i: i.add([[5, 5]], ids="a", groups=1, replace=True), ValueError, "2 features"),
        (lambda i: i.add(line(5), ids="c", groups=[False]), TypeError, "groups=False means all rows"),
        (lambda i: i.remove(["a", "c"]), KeyError, "'c', which is not in this Index"),
        (lambda i: i.remove([0]), KeyError, "whose ids are strings"),
        (lambda i: i.remove(np.array([True, False])), TypeError, r"index.ids\[flags\]"),
        (lambda i: i.rows("ab"), KeyError, "'ab'"),
        (lambda i: i.knn(line(0), k=1, groups=1, only=["c"]), KeyError, "only holds 'c'"),
        (lambda i: i.knn(line(0), k=1, groups=1, candidates=[["c"]]), KeyError, "candidates holds 'c'"),
        (lambda i: i.knn(line(0), k=1), TypeError, "groups=False"),
        (lambda i: i.within(line(0), radius=1, exclude=([0], [1, 2])), TypeError, "groups=False"),
        (lambda i: i.knn(line(0), k=1, groups=[1, 2]), ValueError, "each of 1 queries"),
        (lambda i: i.knn(line(0), k=1, groups="3"), ValueError, "the 0 rows that the filters leave"),
        (lambda i: xd.Index(line(0), ids=[-1]), ValueError, "start at 0"),
        (lambda i: xd.Index(line(0), ids=[2**63]), ValueError, "use strings"),
        (lambda i: xd.Index(line(0), ids=np.array([1.0])), TypeError, "not float64"),
        (lambda i: xd.Index(line(0)).add(line(1), groups=1), TypeError, "stores none"),
        (lambda i: xd.Index(line(0)).add(line(1), replace=True), TypeError, "needs ids="),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(call, error, message):
    index = xd.Index(line(0, 1), ids=["a", "b"], groups=[1, 2])
    with pytest.raises(error, match=message):
        call(index)
    index.add(line(2), ids="d", groups=1)
    assert (index.ids.tolist(), index.groups.tolist(), "c" in index) == (["a", "b", "d"], [1, 2, 1], False)
    assert index.knn(line(9), k=2, groups=1).ids.tolist() == [["d", "a"]]


def test_k_counts_only_live_rows():
    index = xd.Index(line(*range(20)))
    index.remove(3)
    with pytest.raises(ValueError, match="more than the 19 rows of the corpus"):
        index.knn(line(0), k=20)


def test_removed_rows_give_their_memory_back_and_stay_out_of_pickles():
    rows = np.random.default_rng(4).random((4000, 256), "float32")
    tracemalloc.start()
    try:
        index = xd.Index(rows)
        index.remove(0)
        assert rows[0].tobytes() not in pickle.dumps(index)
        for start in range(1, 3000, 100):
            index.remove(range(start, start + 100))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1.2 * rows[3001:].nbytes
    finally:
        tracemalloc.stop()


def test_a_mapped_corpus_is_neither_copied_nor_written_to(tmp_path):
    np.save(tmp_path / "rows.npy", line(*range(10)))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    index = xd.Index(mapped)
    index.remove(range(8))
    for place in range(20):
        index.add(line(place), ids=9, replace=True)
    assert index.knn(line(0), k=2).ids.tolist() == [[8, 9]]
    assert index.rows().tolist() == [[8], [19]]
    assert np.shares_memory(index._segments[0].rows.storage, mapped)


def test_a_borrowed_corpus_keeps_its_removals_and_is_still_followed():
    rows = line(0, 1, 2)
    index = xd.Index(rows, ids=["a", "b", "c"], copy=False)
    index.remove("a")
    twin = copy.copy(index)
    rows[2] = -1
    assert index.knn(line(-5), k=2).ids.tolist() == twin.knn(line(-5), k=2).ids.tolist() == [["c", "b"]]


def test_batches_share_their_ids(backend):
    rows = np.stack([line(0, 1, 2), line(2, 1, 0)])
    index = xd.Index(backend.asarray(rows), ids=[5, 6, 7])
    index.remove(6)
    assert backend.numpy(index.knn(backend.asarray(line(0)), k=2).ids).tolist() == [[[5, 7]], [[7, 5]]]
    np.testing.assert_array_equal(backend.numpy(index.rows([7, 5])), rows[:, [2, 0]])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_frame_comes_back_as_a_frame_of_its_library(library):
    pytest.importorskip(library)
    noon = dt.datetime(2020, 1, 1, 12)
    columns = {
        "count": [2**60 + 1, 2, 3],
        "size": [0.5, None, 2.0],
        "name": ["a", None, "c"],
        "seen": [noon, None, noon + dt.timedelta(days=1)],
        "zoned": [noon.replace(tzinfo=dt.UTC)] * 3,
        "flag": [True, False, True],
    }
    frame = nw.from_dict(columns, backend=library).with_columns(kind=nw.col("name").cast(nw.Categorical))
    index = xd.Index(frame[:2].to_native(), "gower")
    index.add(frame[2:].to_native())
    back = nw.from_native(pickle.loads(pickle.dumps(index)).rows([2, 0, 1]))
    assert (back.implementation, back.schema) == (frame.implementation, frame.schema)
    assert repr(back.rows()) == repr(frame[[2, 0, 1]].rows())


@pytest.mark.parametrize("kind", [int, str])
def test_a_search_sees_one_state_while_rows_are_replaced_and_removed(kind):
    """Each change moves all eight rows of a tenant to one new place, or adds or removes a far row."""
    ids, done = [kind(3 * number % 8) for number in range(8)], threading.Event()
    index = xd.Index(
        np.zeros((208, 1), "float32"), ids=ids + list(map(kind, range(10, 210))), groups=[0] * 8 + [1] * 200
    )

    def write():
        try:
            for step in range(1, 150):
                index.add(line(*[step] * 8), ids=ids, groups=0, replace=True)
                index.add(line(-1), ids=kind(9), groups=1)
                index.remove(kind(9))
        finally:
            done.set()

    def read(filters):
        while True:
            found = index.within(line(0), radius=1000, **filters)
            assert found.ids.tolist() == ids
            assert len(set(found.values.tolist())) == len(set(index.rows(ids).ravel().tolist())) == 1
            if done.is_set():
                return

    read_with = {"groups": 0}, {"groups": False, "only": ids}, {"exclude": 1}
    with ThreadPoolExecutor(4) as pool:
        for future in [*(pool.submit(read, filters) for filters in read_with), pool.submit(write)]:
            future.result()


def test_after_a_warm_up_no_search_compiles_or_prepares_many_rows(monkeypatch):
    native = pytest.importorskip("xpdist._llvm.native")
    random, stalls = np.random.default_rng(5), []
    rows, queries = random.random((80_000, 2), "float32"), random.random((2, 2), "float32")
    index = xd.Index(rows, "chebyshev", groups=np.minimum(random.zipf(1.5, len(rows)), 50))
    index.warm_up(queries, k=3)

    def compile(self, machine, name, *arguments, compile=native.Kernel.__init__, **options):
        stalls.append(name)
        compile(self, machine, name, *arguments, **options)

    def derived(self, key, build, derived=Corpus.derived):
        return derived(self, key, lambda: (stalls.extend([key] * (self.rows.shape[1] > 10_000)), build())[1])

    for count in 0, 1, 500, 6000:
        index.add(rows[:count], ids=range(count), groups=7, replace=True)
        with monkeypatch.context() as watching:
            watching.setattr(native.Kernel, "__init__", compile)
            watching.setattr(Corpus, "derived", derived)
            for groups in False, 1, 30, [2, 9]:
                index.knn(queries, k=3, groups=groups)
            index.knn(queries[:1], k=3, exclude=1, only=[5, 6, 7, 70_000], pad=True)
    assert stalls == []


@pytest.mark.parametrize("kind", [int, str])
def test_an_interrupt_at_any_line_of_a_replacement_leaves_the_old_rows_or_the_new(kind):
    def trace(frame, event, _):
        if "_index" not in Path(frame.f_code.co_filename).parts:
            return None
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt
        return trace

    a, b, c, d = map(kind, [5, 3, 8, 1])
    for count in itertools.count():
        index, lines, earlier = (
            xd.Index(line(0, 1), ids=[a, b], groups="x"),
            iter(range(count)),
            sys.gettrace(),
        )
        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            index.add(line(2, 3), ids=[a, c], groups="y", replace=True)
        sys.settrace(earlier)
        index.add(line(4), ids=d, groups="z")
        held = index.ids.tolist(), index.groups.tolist(), index.rows(index.ids).ravel().tolist(), c in index
        if held != ([a, b, d], list("xxz"), [0, 1, 4], False):
            assert count > 50
            assert held == ([b, a, c, d], list("xyyz"), [1, 2, 3, 4], True)
            break


def test_an_index_with_no_live_rows_takes_filters():
    index = xd.Index([[0.0], [1]], ids=[4, 5])
    index.remove([4, 5])
    assert index.knn([[0]], k=1, groups=([1], []), pad=True).ids.tolist() == [[-1]]
    assert xd.Index(np.empty((0, 1))).knn([[0]], k=1, candidates=[[-1]], pad=True).ids.tolist() == [[-1]]


@pytest.mark.parametrize(("stored", "asked"), [(["7", "8"], 7), ([7, 8], "7")])
@pytest.mark.parametrize("name", ["groups", "exclude"])
def test_a_label_of_another_type_than_the_stored_ones_raises(stored, asked, name):
    with pytest.raises(TypeError, match="this Index has the label"):
        xd.Index([[0], [1]], groups=stored).knn([[0]], k=1, pad=True, **{name: asked})


@pytest.mark.parametrize("convert", [list, np.array, lambda ids: pytest.importorskip("torch").tensor(ids)])
def test_an_unknown_candidate_raises_in_an_index_that_has_never_changed(convert):
    with pytest.raises(KeyError, match="9"):
        xd.Index([[0], [1]]).knn([[0]], k=1, candidates=convert([[9]]))


DAYS = [dt.date(2020, 1, 1), dt.date(2020, 1, 2)]
NOONS = [dt.datetime(2020, 1, day, 12, tzinfo=dt.timezone(dt.timedelta(hours=2))) for day in (1, 2)]


@pytest.mark.parametrize("library", ["list", "numpy", "pandas", "polars", "pyarrow"])
@pytest.mark.parametrize(
    "times", [DAYS, NOONS, list(np.arange(2).astype("M8[ns]"))], ids=["days", "zoned", "ns"]
)
def test_times_are_labels_by_value_in_any_library(library, times):
    column = np.array(times, "M8[D]" if times is DAYS else None) if library != "list" else times
    if library not in ("list", "numpy"):
        module = pytest.importorskip(library)
        column = getattr(module, "Series", getattr(module, "array", None))(
            times if times is NOONS else column
        )
    for stored, asked in (column, times[0]), (times, column[:1]):
        index = xd.Index([[0], [1]], groups=stored)
        assert index.knn([[0]], k=2, groups=asked, pad=True).ids.tolist() == [[0, -1]]
        assert index.knn([[0]], k=2, exclude=asked, pad=True).ids.tolist() == [[1, -1]]


def test_a_date_matches_among_labels_of_other_types():
    assert xd.Index([[0], [1]], groups=["x", DAYS[0]]).knn([[0]], k=1, groups=DAYS[0]).ids == 1


@pytest.mark.parametrize(("stored", "asked"), [([b"a", b"b"], "a"), (DAYS, "2020-01-01"), (NOONS, DAYS[0])])
def test_a_label_of_a_type_that_none_could_equal_is_refused(stored, asked):
    with pytest.raises(TypeError, match="but the labels of this Index are"):
        xd.Index([[0], [1]], groups=stored).knn([[0]], k=1, exclude=asked)
