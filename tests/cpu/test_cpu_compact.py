"""The CPU's kernels on compact rows, eight-bit rows as their own codes, and codes that are stored."""

import sys

import numpy as np
import pytest
from support.processors import before_a_guard_page, following, record_calls, use_processor
from support.searches import check_knn, check_within

import xpdist as xd
from xpdist._engines.cpu.kernels.prefilter.products import has_int8_dot
from xpdist._engines.cpu.search.materialise import Materialise
from xpdist._engines.cpu.search.producers import Int8Tiles
from xpdist._inputs.reading import read
from xpdist._run.driver import Driver, Operands
from xpdist._run.search import Search, search_request
from xpdist._run.segments import Segment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


@pytest.fixture
def int8(monkeypatch):
    if not has_int8_dot(use_processor(monkeypatch, "host")):
        pytest.skip("this processor has no int8 prefilter")


def kept(rows, arrays=None):
    segment = Segment(read(rows, "corpus"), keep=True)
    segment.adopt(arrays or {})
    return segment


def search(segment, x, metric="euclidean", **params):
    """A search of a segment whose rows, unlike those of an `Index`, are the very array that was given."""
    call = Driver.start(search_request("knn", False), x, segment.rows.storage, metric, params)[0].call
    queries = read(x, "queries")
    return Search(Driver(call, [queries], [segment]), Operands(queries, [segment]))


@pytest.mark.parametrize(
    ("name", "d", "plan"),
    [
        ("float16", 101, {"selection": "materialise", "tiles": "unpacked"}),
        ("int8", 13, {"selection": "streaming", "tiles": "packed", "prefilter": None}),
        ("uint8", 3, {"prefilter": "k-d tree"}),
    ],
)
def test_exact_plans_read_no_further_than_the_rows(name, d, plan):
    y = before_a_guard_page(np.random.default_rng(0).integers(0, 128, (333, d)).astype(name))
    x = y[-7:] + np.float32(0.3)
    with following(**plan):
        check_knn(search(kept(y), x).nearest(4, False), xd.paired(x[:, None], y.astype("float32")))


@pytest.mark.parametrize("processor", ["host", "baseline"])
def test_every_float16_is_read_exactly(monkeypatch, processor):
    use_processor(monkeypatch, processor)
    halves = np.arange(2**16, dtype="uint16").view("float16")[:, None]
    with np.errstate(invalid="ignore"):
        expected = -halves.astype("float32").T
    np.testing.assert_array_equal(xd.cdist(np.ones((1, 1), "float32"), halves, "dot"), expected)


BYTES = {
    "uniform": lambda rng, shape: rng.integers(0, 256, shape),
    "extremes": lambda rng, shape: rng.integers(0, 2, shape) * 255,
    "narrow": lambda rng, shape: rng.integers(200, 204, shape),
    "mostly empty": lambda rng, shape: rng.integers(0, 256, shape) * (rng.random(shape) < 0.01),
}


@pytest.mark.parametrize(
    ("name", "metric", "n", "selection"),
    [
        ("uint8", "euclidean", 1, "materialise"),
        ("uint8", "euclidean", 40, "streaming"),
        ("int8", "cosine", 2, "streaming"),
        ("int8", "dot", 40, "materialise"),
    ],
)
def test_rows_that_are_their_own_codes_lose_nothing(int8, name, metric, n, selection):
    rng = np.random.default_rng(0)
    for kind in [*BYTES.values()] * 3:
        d = rng.integers(128, 256)
        y = before_a_guard_page(kind(rng, (rng.integers(90, 130), d)).astype(name))
        x = (y[:n] + rng.standard_normal((n, d)) * rng.choice([0, 1, 99])).astype("float32")
        exact, segment = xd.paired(x[:, None], y.astype("float32"), metric), kept(y)
        with xd.config(plan={"selection": selection, "prefilter": "int8"}):
            check_knn(search(segment, x, metric).nearest(9, False), exact)
            if selection == "streaming":
                radius = float(np.median(exact))
                check_within(search(segment, x, metric).within(radius, None), exact, radius)
        assert segment.exported()["int8.v1.panels"].nbytes <= 32 * 192


@pytest.mark.parametrize("kind", ["uniform", "narrow"])
def test_rows_that_are_their_own_codes_rule_out_most_pairs(monkeypatch, int8, kind):
    finished, fill = [], Materialise.fill
    monkeypatch.setattr(Materialise, "fill", lambda *given: finished.append(fill(*given)) or finished[-1])
    rows = BYTES[kind](np.random.default_rng(0), (3040, 200)).astype("uint8")
    with following(selection="materialise", prefilter="int8"):
        xd.Index(rows[40:]).knn(rows[:40], k=5)
    assert finished == [True]


@pytest.fixture
def stored(int8):
    """Rows, and what a segment exports of them."""
    rows = np.random.default_rng(0).standard_normal((3001, 101), np.float32)
    search(segment := kept(rows), rows[:1], "cosine", plan={"prefilter": "int8"}).nearest(1, False)
    return rows, segment.exported()


def test_mapped_rows_and_codes_are_searched_where_they_lie(monkeypatch, tmp_path, stored):
    def mapped(name, array):
        np.save(tmp_path / f"{name}.npy", array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    (rows, arrays), packed = stored, record_calls(monkeypatch, Int8Tiles, "pack")
    arrays = {name: mapped(name, array) for name, array in arrays.items()}
    segment = kept(mapped("rows", rows), arrays | {"int8.v2.unknown": rows})
    with following(prefilter="int8"):
        check_knn(
            search(segment, rows[:1], "cosine").nearest(5, False), xd.paired(rows[:1, None], rows, "cosine")
        )
    assert not packed
    assert segment.exported()["int8.v1.panels"] is arrays["int8.v1.panels"]


def test_codes_of_another_formula_are_ignored(stored):
    (rows, arrays), w = stored, np.linspace(0.01, 9, 101)
    with following(prefilter="int8"):
        found = search(kept(rows, arrays), rows[:1], "cosine", w=w).nearest(5, False)
    check_knn(found, xd.paired(rows[:1, None], rows, "cosine", w=w))


def test_arrays_that_misfit_are_refused(stored):
    rows, arrays = stored
    for name, array in arrays.items():
        for wrong in (
            None,
            array[:-1],
            array[None],
            array.view("uint8"),
            array.astype(array.dtype.newbyteorder()),
        ):
            with pytest.raises(ValueError, match=name):
                kept(rows, arrays | {name: wrong})
    for form in [25, 2, 0], [26, 3, 0], [26, -5, 0]:
        with pytest.raises(ValueError, match=r"int8\.v1"):
            kept(rows, arrays | {"int8.v1.form": np.array(form)})
    with pytest.raises(ValueError, match="panels"):
        kept(rows[:2000], arrays)


@pytest.mark.parametrize(("selection", "n"), [("materialise", 1), ("streaming", 2)])
def test_no_stored_values_lead_outside_the_rows(stored, selection, n):
    (rows, arrays), rng = stored, np.random.default_rng(0)
    for fill in [None] * 9 + [0, 0x7F, 0xFF]:
        damaged = {name: before_a_guard_page(array) for name, array in arrays.items()}
        for name in rng.choice(["panels", "panels", "centre", "factors", "scale"], 2):
            bits = damaged[f"int8.v1.{name}"].view("uint8")
            bits[...] = rng.integers(0, 256, bits.shape) if fill is None else fill
        with xd.config(plan={"selection": selection, "prefilter": "int8"}):
            found = search(kept(before_a_guard_page(rows), damaged), rows[:n], "cosine").nearest(5, False)
        assert ((found.indices >= -1) & (found.indices < len(rows))).all()
