"""cdist, similarity, pdist, paired and squareform against the reference."""

import numpy as np
import pytest
from support.cases import Case, assert_within, every_case, main_cases
from support.reference import REFERENCES

import xpdist as xd


def test_every_measure_has_a_reference():
    # Gower's measure takes a table's description, and has a reference of its own.
    assert set(xd.measures()) - {"gower"} == set(REFERENCES) - {"gower"}


@every_case
def test_every_matrix_call_matches_the_reference(backend, dtype, case):
    x, y = case.draw(dtype, (19, 21), (35, 21))
    a, b, keywords = backend.asarray(x), backend.asarray(y), case.keywords(x)
    truth, error = case.matrix(x, y), case.allowed_error(x, y)
    case.check_matrix(backend.numpy(xd.cdist(a, b, **keywords)), x, y)
    assert_within(backend.numpy(xd.paired(a, b[:19, :], **keywords)), np.diag(truth), np.diag(error))
    if xd.measures()[case.name].has_similarity:
        assert_within(backend.numpy(xd.similarity(a, b, **keywords)), case.reference.similarity(truth), error)


@main_cases
def test_pdist_is_the_upper_triangle(backend, dtype, case):
    (x,) = case.draw(dtype, (70, 9))
    upper = np.triu_indices(70, 1)
    found = backend.numpy(xd.pdist(backend.asarray(x), **case.keywords(x)))
    assert_within(found, case.matrix(x, x)[upper], case.allowed_error(x, x)[upper])


EDGES = [
    (1, 1, 1),
    (1, 130, 3),
    (129, 1, 2),
    (5, 63, 15),
    (6, 64, 16),
    (7, 65, 17),
    (17, 127, 33),
    (3, 513, 7),
    (9, 5, 1025),
]


@main_cases
@pytest.mark.parametrize(("n", "m", "d"), EDGES)
def test_sizes_around_tile_edges(backend, case, n, m, d):
    x, y = case.draw("float32", (n, d), (m, d))
    case.check_matrix(backend.numpy(xd.cdist(backend.asarray(x), backend.asarray(y), case.name)), x, y)


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((), (2,)), ((2,), ()), ((2, 1), (3,)), ((1,), (1, 1)), ((0,), (1,))]
)
@pytest.mark.parametrize("name", ["cosine", "jaccard"])
def test_leading_axes_broadcast(backend, name, left, right):
    case = Case(name, {})
    x, y = case.draw("float32", (*left, 5, 11), (*right, 7, 11))
    a, b = backend.asarray(x), backend.asarray(y)
    case.check_matrix(backend.numpy(xd.cdist(a, b, name)), x, y)
    case.check_matrix(backend.numpy(xd.cdist(a, metric=name)), x, x)
    assert_within(backend.numpy(xd.pdist(a, name)), case.matrix(x, x)[..., *np.triu_indices(5, 1)], 1e-5)
    assert_within(backend.numpy(xd.paired(a, b[..., :1, :], name)), case.matrix(x, y)[..., 0], 1e-5)


def test_two_vectors_give_a_zero_dimensional_array(backend):
    found = xd.paired(backend.asarray([0.0, 0.0]), backend.asarray([3.0, 4.0]))
    assert found.shape == ()
    assert backend.numpy(found) == 5


@pytest.mark.parametrize("max_memory", [3000, 40_000])
@pytest.mark.parametrize("stored", ["float32", "int16"])
def test_little_memory_gives_the_same_values(backend, stored, max_memory):
    case = Case("euclidean", {})
    x, y = (np.round(rows * 50) for rows in case.draw("float32", (23, 6), (31, 6)))
    a, b = backend.asarray(x, stored), backend.asarray(y, stored)
    with xd.config(max_memory=max_memory):
        case.check_matrix(backend.numpy(xd.cdist(a, b)), x, y)
        square = backend.numpy(xd.cdist(a))
        condensed = backend.numpy(xd.pdist(a))
        pairs = backend.numpy(xd.paired(a, b[:23, :]))
    case.check_matrix(square, x, x)
    np.testing.assert_allclose(condensed, square[np.triu_indices(23, 1)], rtol=1e-6)
    np.testing.assert_allclose(pairs, np.diag(case.matrix(x, y)), rtol=1e-6)


@pytest.mark.skip_backends("jax", reason="its arrays cannot be written to")
def test_out_receives_the_result(backend):
    case = Case("manhattan", {})
    x, y = case.draw("float32", (6, 4), (9, 4))
    a, b = backend.asarray(x), backend.asarray(y)
    whole, wide, flat = (backend.asarray(np.full(shape, -1, "float32")) for shape in ((6, 9), (6, 18), 15))
    assert xd.cdist(a, b, "manhattan", out=whole) is whole
    case.check_matrix(backend.numpy(whole), x, y)
    assert xd.pdist(a, "manhattan", out=flat) is flat
    np.testing.assert_allclose(backend.numpy(flat), case.matrix(x, x)[np.triu_indices(6, 1)], rtol=1e-6)
    if backend.library != "array_api_strict":
        xd.cdist(a, b, "manhattan", out=wide[:, ::2])
        case.check_matrix(backend.numpy(wide)[:, ::2], x, y)
        assert (backend.numpy(wide)[:, 1::2] == -1).all()


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("float32", "float64", "float64"),
        ("bool", "bool", "float32"),
        ("uint8", "int16", "float32"),
        ("int32", "float32", "float64"),
        ("int64", "int64", "float64"),
    ],
)
@pytest.mark.skip_backends("strict-no-float64", reason="the results must be float64")
def test_dtype_of_the_result(backend, left, right, expected):
    a, b = backend.asarray([[1, 0]], left), backend.asarray([[0, 0]], right)
    assert backend.numpy(xd.cdist(a, b, "euclidean")).dtype == expected
    assert backend.numpy(xd.cdist(a, b, "euclidean", dtype=backend.xp.float32)).dtype == "float32"
    assert backend.numpy(xd.cdist(a, b, "euclidean", dtype="float64")).tolist() == [[1]]


def test_default_metrics():
    x, y = [[1, 1, 0]], [[0, 1, 1]]
    assert xd.cdist(x, y) == np.sqrt(2)
    assert xd.cdist(x, y, p=1) == 2
    assert xd.similarity(x, y) == pytest.approx(0.5)
    assert xd.similarity(xd.pack_bits(x), xd.pack_bits(y)) == np.float32(1 / 3)
    assert xd.cdist(x, y, "CityBlock") == xd.cdist(x, y, xd.measure("minkowski", p=1)) == 2


def test_squareform_goes_both_ways(backend):
    condensed = np.arange(1.0, 13.0).reshape(2, 6)
    expected = [[0, 1, 2, 3], [1, 0, 4, 5], [2, 4, 0, 6], [3, 5, 6, 0]]
    square = xd.squareform(backend.asarray(condensed[0]))
    assert backend.numpy(square).tolist() == expected
    assert backend.numpy(xd.squareform(square)).tolist() == condensed[0].tolist()
    batch = xd.squareform(backend.asarray(condensed), to="square")
    assert backend.numpy(xd.squareform(batch)).tolist() == condensed.tolist()
    assert backend.numpy(xd.squareform(backend.asarray(np.zeros(0)))).tolist() == [[0]]


def test_squareform_keeps_nan():
    np.testing.assert_array_equal(xd.squareform([[0, np.nan], [np.nan, 0]]), [np.nan])


@main_cases
def test_a_call_repeats_bit_for_bit_on_any_number_of_threads(backend, case):
    a, b = map(backend.asarray, case.draw("float32", (70, 40), (150, 40)))
    one, many = (backend.numpy(xd.cdist(a, b, case.name, threads=count)) for count in (1, 3))
    np.testing.assert_array_equal(one, many)
