"""Gower's measure on arrays of every library."""

import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.gower_reference import KINDS, gower, mixed_rows

import xpdist as xd
from xpdist._inputs import labels
from xpdist._measures.gower import arrays

ABSOLUTE = {"float32": 1e-6, "float64": 1e-14}
NAN = np.nan


def close(found, expected, dtype="float64"):
    assert_allclose(found, expected, rtol=0, atol=ABSOLUTE[dtype])


def matrix(backend, x, y=None, metric="gower", **options):
    rows = [None if side is None else backend.asarray(side) for side in (x, y)]
    return backend.numpy(xd.cdist(*rows, metric, **options))


def test_every_kind_of_column_in_every_call(backend, dtype):
    x, y = mixed_rows(9, 0).astype(dtype), mixed_rows(21, 1).astype(dtype)
    measure, on_x, on_y = xd.Gower(**KINDS), backend.asarray(x), backend.asarray(y)
    joint, searched = gower(x, y, **KINDS), gower(x, y, fit=y, **KINDS)
    found = matrix(backend, x, y, measure)
    assert found.dtype == dtype
    close(found, joint, dtype)
    close(backend.numpy(xd.similarity(on_x, on_y, measure)), 1 - joint, dtype)
    close(backend.numpy(xd.pdist(on_x, measure)), gower(x, x, **KINDS)[np.triu_indices(9, 1)], dtype)
    close(backend.numpy(xd.paired(on_x, on_y[:9, :], measure.fit(on_y))), searched.diagonal(), dtype)
    values, indices = backend.numpy(xd.knn(on_x, on_y, k=5, metric=measure))
    close(values, np.sort(searched)[:, :5], dtype)
    close(values, np.take_along_axis(searched, indices, 1), dtype)


def test_narrowing_and_small_blocks_change_nothing(backend):
    x, y = mixed_rows(7, 2), mixed_rows(12, 3)
    found = matrix(backend, x, y, xd.Gower(**KINDS), dtype="float32", max_memory=2000)
    close(found, gower(x, y, **KINDS), "float32")


def test_batches_share_their_ranges(backend):
    x = mixed_rows(12, 4)
    found = matrix(backend, x.reshape(3, 4, -1), x[:5], xd.Gower(**KINDS))
    close(found.reshape(12, 5), gower(x, x[:5], **KINDS))


def test_ranges_come_from_both_sides_of_a_matrix_and_from_the_corpus_of_a_search(backend):
    assert_array_equal(matrix(backend, [[0.0], [1]], [[2.0], [4]]), [[0.5, 1], [0.25, 0.75]])
    queries, corpus = backend.asarray([[1.0], [100], [9]]), backend.asarray([[0.0], [2], [4]])
    values, indices = backend.numpy(xd.knn(queries, corpus, k=3, metric="gower"))
    assert_array_equal(values[0], [0.25, 0.25, 0.75])
    assert (values[2, 0], indices[2, 0]) == (1.25, 2)


@pytest.mark.parametrize(
    "column",
    [
        np.array([-4, -3, 0.0]),
        1.7e9 + np.array([0, 10, 40.0]),
        2**62 + np.array([1, 2, 5]),
        np.array([-(2**63), -(2**62), 2**63 - 1]),
        np.array([-128, -65, 124], dtype="int8"),
        np.array([2**30, 2**30 + 1, 2**30 + 4], dtype="int32"),
        np.array([-1.6e308, -0.8e308, 1.6e308]),
        np.array([0, 1e-300, 4e-300]),
        np.array([-3e38, -1.5e38, 3e38], dtype="float32"),
        np.array([0, 2.0**-126, 2.0**-124], dtype="float32"),
    ],
    ids=lambda column: f"{column.dtype}-{column[1]}",
)
def test_a_range_of_any_size_and_place(backend, dtype, column):
    close(matrix(backend, column[:, None], dtype=dtype)[0], [0, 0.25, 1], dtype)


def test_a_constant_column_keeps_its_weight_and_is_nominal_beyond_the_fit(backend, dtype):
    assert matrix(backend, [[0, 0.1], [4, 0.1]], dtype=dtype)[0, 1] == 0.5
    fitted = xd.Gower().fit([[0, 0.1, NAN], [4, 0.1, NAN]])
    rows = [[0, 0.1, 1], [0, 0.1 + 1e-12, 1], [0, 0.1, 9]]
    close(matrix(backend, rows, rows, fitted, dtype=dtype)[0], [0, 1 / 3, 1 / 3], dtype)


def test_missing_values_drop_their_column(backend, dtype):
    rows = np.array([[0, 0], [1, 1], [4, NAN], [NAN, NAN]], dtype=dtype)
    expected = [[0, 0.625, 1, NAN], [0.625, 0, 0.75, NAN], [1, 0.75, 0, NAN], [NAN] * 4]
    assert_array_equal(matrix(backend, rows, None, xd.Gower(nominal=[1])), expected)


def test_distances_stay_within_0_and_1_and_reach_both(backend, dtype):
    ends = np.random.default_rng(5).normal(size=(2, 1, 40)) * [[[1]], [[30]]]
    weights = dict(enumerate(np.random.default_rng(6).random(40)))
    found = matrix(backend, ends[:, 0], None, xd.Gower(weights=weights), dtype=dtype)
    assert_array_equal(found, [[0, 1], [1, 0]])


@pytest.mark.parametrize(
    "pair",
    [
        np.array([2**53, 2**53 + 1]),
        np.array([2**24, 2**24 + 1], dtype="int32"),
        np.array([0.25, 0.5]),
        np.array([0.25, 0.25 + 1e-15]),
        np.array([0.1, 0.1 + 1e-15]),
        np.array([1e-37, 1.5e-37], dtype="float32"),
        np.array([-3e38, 3e38], dtype="float32"),
    ],
    ids=str,
)
def test_labels_are_equal_by_their_original_value_even_if_fit_never_saw_them(backend, dtype, pair):
    fitted = xd.Gower(nominal=[0]).fit([[1]])
    assert_array_equal(matrix(backend, pair[:, None], pair[:, None], fitted, dtype=dtype), [[0, 1], [1, 0]])
    assert_array_equal(matrix(backend, pair[:, None], pair[[0], None], fitted, dtype=dtype), [[0], [1]])


def test_labels_match_across_dtypes(backend):
    whole, real = (
        np.array([[3], [2**53 + 1], [2**63 - 1]]),
        np.array([[3.0], [3.5], [2.0**53], [2.0**63], [NAN]]),
    )
    expected = np.array([[0, 1, 1, 1, NAN], [1, 1, 1, 1, NAN], [1, 1, 1, 1, NAN]])
    assert_array_equal(matrix(backend, whole, real, xd.Gower(nominal=[0])), expected)
    assert_array_equal(matrix(backend, real, whole, xd.Gower(nominal=[0])), expected.T)


@pytest.mark.parametrize("levels", [[1, 2, 3], [-1.0, 0, 1], [0.1, 0.2, 0.3], [3, 2, 1]], ids=str)
def test_levels_match_by_value(backend, dtype, levels):
    measure, rows = xd.Gower(ordinal={0: levels}), np.array([*levels, NAN], dtype=dtype)[:, None]
    assert_array_equal(matrix(backend, rows, None, measure)[0], [0, 0.5, 1, NAN])
    for stray in (levels[1] + 1e-3, -2, 4):
        with pytest.raises(ValueError, match="not among its levels"):
            matrix(backend, rows, np.array([[stray]], dtype=dtype), measure)


def test_levels_may_be_numbers_of_any_type():
    measure = xd.Gower(ordinal={0: [Decimal(1), Decimal("2.1"), 10**30, 2]})
    assert xd.pdist([[1], [2]], measure) == xd.pdist([[1.0], [2]], measure) == 1


def test_more_labels_than_float32_counts_stay_distinct():
    codes = np.concatenate([np.arange(-2, 3) + edge for edge in (2, 2**23, 2**24, 2**30)])
    assert len(np.unique(labels.as_floats(np, codes, 2**30 + 3).astype("float32"))) == len(codes)


@pytest.mark.parametrize("kinds", [{}, {"log": [0, 1, 2]}], ids=["numeric", "log"])
def test_near_duplicates_keep_their_relative_accuracy(backend, kinds):
    rng = np.random.default_rng(7)
    near = 777.7 * (1 + rng.integers(-20, 20, (12, 3)) * 1.2e-7)
    rows = np.vstack([near, [[0.3] * 3, [1234.5] * 3]]).astype("float32")
    found = backend.numpy(xd.knn(backend.asarray(rows), k=11, metric=xd.Gower(**kinds))).values
    assert_allclose(found, np.sort(gower(rows, rows, **kinds))[:, 1:12], rtol=1e-6)


def test_logarithms_of_a_narrow_range(backend, dtype):
    rows = 1.7e9 + np.array([[0], [10], [40.0]])
    close(matrix(backend, rows, None, xd.Gower(log=[0]), dtype=dtype), gower(rows, rows, log=[0]), dtype)


def test_only_the_ratios_of_weights_matter(backend, dtype):
    rows = np.array([[0, 0], [4, 0]], dtype=dtype)
    for size in (1e-300, 1e300):
        close(matrix(backend, rows, None, xd.Gower(weights={0: size, 1: 3 * size}))[0, 1], 0.25, dtype)


def test_booleans_bits_and_small_integers(backend):
    rows = np.array([[1, 0, 1, 0, 0, 0], [1, 0, 1, 0, 1, 0], [1, 1, 0, 0, 0, 0]])
    for given in (rows.astype(bool), rows.astype("uint8"), xd.pack_bits(rows.astype(bool))):
        found = backend.numpy(xd.pdist(backend.asarray(given), xd.Gower(asymmetric=range(6))))
        close(found, [1 / 3, 2 / 3, 3 / 4], "float32")


def test_no_rows(backend):
    rows = mixed_rows(3, 8)
    assert matrix(backend, rows[:0], rows, xd.Gower(**KINDS)).shape == (0, 3)
    assert matrix(backend, rows, rows[:0], xd.Gower(**KINDS), dtype="float32").shape == (3, 0)


def test_paired_needs_every_range_fitted_or_given(backend):
    x, y = backend.asarray([[1.0, 5]]), backend.asarray([[3.0, 6]])
    assert backend.numpy(xd.paired(x, y, xd.Gower(nominal=[-1], ranges={0: (0, 8)}))) == [0.625]
    with pytest.raises(ValueError, match=r"\.fit\(data\)"):
        xd.paired(x, y, xd.Gower(nominal=[1]))


def test_an_index_keeps_its_ranges_and_learns_new_labels(backend):
    index = xd.Index(backend.asarray([[0, 2**53], [4, 7]]), xd.Gower(nominal=[1]))
    index.add(backend.asarray([[8, 2**53 + 1]]))
    values, indices = backend.numpy(index.knn(backend.asarray([[8, 2**53 + 1], [4, 9]]), k=3))
    assert_array_equal(values, [[0, 1, 1.5], [0.5, 1, 1]])
    assert_array_equal(indices, [[2, 1, 0], [1, 0, 2]])


def test_raw_and_encoded_arrays_are_told_apart(backend, dtype):
    rows = mixed_rows(8, 9)
    rows[:, 0] += 1.7e9
    fitted = xd.Gower(**KINDS).fit(backend.asarray(rows))
    encoded = backend.numpy(fitted.encode(backend.asarray(rows)))
    assert encoded.shape == (8, rows.shape[1] + 1)
    restored = pickle.loads(pickle.dumps(fitted))
    close(matrix(backend, rows, None, restored, dtype=dtype), gower(rows, rows, **KINDS), dtype)
    close(matrix(backend, encoded.astype(dtype), None, restored), gower(rows, rows, **KINDS), dtype)


def test_terms_add_up_to_the_distance(backend):
    x, y = mixed_rows(6, 10), mixed_rows(6, 11)
    fitted = xd.Gower(**KINDS).fit(y)
    terms = backend.numpy(fitted.terms(backend.asarray(x), backend.asarray(y)))
    close(np.nansum(terms, axis=1), gower(x, y, fit=y, **KINDS).diagonal())
    assert np.isnan(terms[:, [5, 7]]).all()
    assert_array_equal(np.isnan(terms[:, 0]), np.isnan(x[:, 0] + y[:, 0]))


BAD_VALUES = [
    ({}, np.inf, "holds inf"),
    ({"nominal": [1]}, -np.inf, "holds -inf"),
    ({"log": [1]}, 0, "holds 0, which has no logarithm"),
    ({"ordinal": {1: [1, 3]}}, 2, "holds 2.0, which is not among its levels"),
    ({"asymmetric": [1]}, 2, "holds 2.0, but an asymmetric"),
]


@pytest.mark.parametrize(("kinds", "value", "message"), BAD_VALUES)
def test_fitting_names_the_column_of_a_bad_value(backend, kinds, value, message):
    with pytest.raises(ValueError, match=f"column 1 of x {message}"):
        matrix(backend, [[0, 1.0], [1, value]], None, xd.Gower(**kinds))


@pytest.mark.parametrize(("kinds", "value", "message"), BAD_VALUES)
def test_a_bad_value_on_the_host_raises_after_fitting_too(kinds, value, message):
    index = xd.Index([[0, 1.0]], xd.Gower(**kinds))
    with pytest.raises(ValueError, match=f"column 1 of queries {message}"):
        index.knn([[1.0, value]], k=1)
    with pytest.raises(ValueError, match=f"column 1 of .* {message}"):
        index.add([[1.0, value]])
    assert len(index) == 1


@pytest.mark.parametrize(("kinds", "value"), [case[:2] for case in BAD_VALUES if "nominal" not in case[0]])
def test_a_bad_value_that_is_not_read_back_gives_nan(backend, monkeypatch, kinds, value):
    fitted = xd.Gower(**kinds).fit([[0, 1.0], [1, 0 if "asymmetric" in kinds else 3]])
    monkeypatch.setattr(arrays, "is_cheap_to_read", lambda values: False)
    assert_array_equal(matrix(backend, [[0, value], [0, 1.0]], [[0, 1.0]], fitted), [[NAN], [0]])


def test_the_path_that_reads_nothing_back_gives_the_same(backend, monkeypatch):
    monkeypatch.setattr(arrays, "is_cheap_to_read", lambda values: False)
    x, y = mixed_rows(5, 12), mixed_rows(6, 13)
    close(matrix(backend, x, y, xd.Gower(**KINDS), dtype="float32"), gower(x, y, **KINDS), "float32")
    whole, kinds = 2**60 + np.array([[0, 1, 2], [1, 1, 3], [4, 2, 2]]), {"nominal": [1]}
    kinds["ordinal"] = {2: [2**60 + 3, 0, 2**60 + 2]}
    close(matrix(backend, whole, None, xd.Gower(**kinds)), gower(whole, whole, **kinds))


@pytest.mark.parametrize("working", ["float32", "float64"])
def test_gradients_are_finite_beside_missing_values(dtype, working):
    torch = pytest.importorskip("torch")
    x, y = mixed_rows(5, 14), mixed_rows(6, 15)
    x[0], fitted = NAN, xd.Gower(**KINDS).fit(y)
    rows = torch.tensor(x.astype(dtype), requires_grad=True)
    xd.cdist(rows, torch.tensor(y.astype(dtype)), fitted, dtype=working).nansum().backward()
    expected = np.zeros_like(x)
    for column in (0, 4):
        step = np.zeros_like(x)
        step[:, column] = 1e-7 * x[:, column]
        change = gower(x + step, y, fit=y, **KINDS) - gower(x - step, y, fit=y, **KINDS)
        expected[:, column] = np.nan_to_num(np.nansum(change, axis=1) / (2 * step[:, column]))
    assert expected.any()
    assert_allclose(rows.grad, expected, rtol=1e-4, atol=1e-7)


def test_torch_transforms_and_second_derivatives():
    torch = pytest.importorskip("torch")
    rows = torch.tensor([[0, 1], [1, 1], [4, 2]], dtype=torch.float64)
    fitted = xd.Gower(nominal=[1]).fit(rows)
    for measure in (xd.Gower(nominal=[1]), fitted, fitted):
        gradient = torch.func.grad(lambda x, measure=measure: xd.cdist(x, metric=measure)[0, 1])(rows)
        assert_array_equal(gradient, [[-0.125, 0], [0.125, 0], [0, 0]])
    batched = torch.func.vmap(lambda x: xd.cdist(x, metric=fitted))(rows[None])
    assert_array_equal(batched[0], xd.cdist(rows, metric=fitted))
    query = torch.tensor([[2.0, 3]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: xd.cdist(x, rows, fitted) ** 2, (query,))


def test_a_measure_first_used_in_inference_mode_still_gives_gradients():
    torch = pytest.importorskip("torch")
    fitted, corpus = xd.Gower().fit([[0], [4]]), torch.zeros(1, 1)
    with torch.inference_mode():
        xd.cdist(corpus, corpus, fitted)
    query = torch.ones(1, 1, requires_grad=True)
    xd.knn(query, corpus, k=1, metric=fitted).values.sum().backward()
    assert query.grad.item() == 0.25


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": {0: -1}}, ValueError, "weight of column 0 is -1"),
        ({"weights": {0: NAN}}, ValueError, "weight of column 0 is nan"),
        ({"weights": [1, 2]}, TypeError, "weights must map each column"),
        ({"weights": {0: 0, 1: 0}}, ValueError, "nothing is left"),
        ({"ordinal": [0]}, TypeError, "ordinal must map each column to its levels"),
        ({"ordinal": {0: {1, 2}}}, TypeError, "levels of column 0 in order"),
        ({"ordinal": {0: [1, 1.0]}}, ValueError, "distinct"),
        ({"ranges": {0: (2, 1)}}, ValueError, "range of column 0"),
        ({"ranges": {0: (0, np.inf)}}, ValueError, "range of column 0"),
        ({"ranges": {0: 5}}, ValueError, "range of column 0"),
        ({"ranges": {0: (0, 1)}, "nominal": [0]}, ValueError, "which is nominal"),
        ({"ranges": {0: (0, 1)}, "log": [0]}, ValueError, "no logarithm"),
        ({"nominal": [1], "log": [-1]}, ValueError, "column 1 is declared both"),
        ({"nominal": [2]}, ValueError, "nominal names column 2"),
        ({"nominal": "colour"}, ValueError, "'colour', but the rows are an array"),
        ({"nominal": np.array([True, False])}, TypeError, "flatnonzero"),
    ],
)
def test_bad_declarations(arguments, error, message):
    with pytest.raises(error, match=message):
        xd.cdist([[1, 2]], metric="gower", **arguments)


def test_a_fitted_measure_refuses_other_columns():
    with pytest.raises(ValueError, match="x has 1 columns, but this measure was fitted on 2"):
        xd.cdist([[1]], metric=xd.Gower().fit([[1, 2]]))


def test_the_scratch_of_fitting_does_not_grow_with_the_windows():
    x = np.random.default_rng(0).random((300, 1000), dtype="float32")
    x[:200, 0] = x[100:, 1] = np.nan
    expected = repr(xd.Gower().fit(x))
    xd.Index(x[:2], "gower")
    tracemalloc.start()
    fitted = xd.Index(x, "gower", copy=False, max_memory=2**16).measure
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * x.shape[1]
    assert repr(fitted) == expected


def test_a_search_of_many_features_stays_within_max_memory():
    x, limit = np.random.default_rng(0).random((20, 40_000), dtype="float32"), 2**24
    xd.knn(x[:2], x, k=1, metric="gower", max_memory=limit)
    tracemalloc.start()
    xd.knn(x[:2], x, k=1, metric="gower", max_memory=limit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= limit
