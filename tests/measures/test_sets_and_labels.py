"""The binary measures, the contingency table, and equality of labels."""

import itertools

import numpy as np
import pytest
from support.cases import Case

import xpdist as xd

BINARY = ["jaccard", "dice", "tversky", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]
EVERY_SET = np.array(list(itertools.product([False, True], repeat=4)))


@pytest.mark.parametrize("name", [*BINARY, "hamming", "hamming_count"])
def test_every_pair_of_small_sets_is_correctly_rounded(backend, name):
    truth = Case(name, {}).matrix(EVERY_SET, EVERY_SET).astype("float32")
    for rows in (EVERY_SET, xd.pack_bits(EVERY_SET)):
        np.testing.assert_array_equal(backend.numpy(xd.cdist(backend.asarray(rows), metric=name)), truth)


@pytest.mark.parametrize("name", [*BINARY, "hamming"])
def test_more_shared_features_never_raise_the_distance(name):
    width, params = 9, {"alpha": 0.9, "beta": 0.1} if name == "tversky" else {}
    for in_x, in_y in itertools.product(range(width + 1), repeat=2):
        # Sliding y's features towards x's shares one more at each step.
        y = [np.roll(np.arange(width) < in_y, shift) for shift in range(min(in_x, width - in_y), -1, -1)]
        assert (np.diff(xd.cdist([np.arange(width) < in_x], y, name, **params)[0]) <= 0).all()


def test_any_value_but_zero_is_present(backend):
    assert backend.numpy(xd.paired(backend.asarray([3, 0, 1]), backend.asarray([2, 1, 0]), "dice")) == 0.5


def test_tversky_is_not_mirrored_unless_its_weights_are_equal(backend):
    rows = backend.asarray([[1, 1, 0, 0], [1, 1, 1, 1]])
    found = backend.numpy(xd.similarity(rows, metric="tversky", alpha=1, beta=0))
    np.testing.assert_array_equal(found, [[1, 1], [0.5, 1]])


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_tversky_refuses_bad_weights(value):
    with pytest.raises(ValueError, match="beta must be finite and not negative"):
        xd.measure("tversky", beta=value)


def test_contingency_counts_the_four_cells(backend):
    x, y = Case("jaccard", {}).draw("int16", (2, 5, 19), (6, 19))
    a, b = x[..., :, None, :] != 0, y != 0
    found = backend.numpy(xd.contingency(backend.asarray(x), backend.asarray(xd.pack_bits(y))))
    for count, cell in zip(found, (a & b, a & ~b, ~a & b, ~a & ~b), strict=True):
        np.testing.assert_array_equal(count, cell.sum(-1), strict=True)


def test_contingency_of_a_vector_has_no_axis_for_it():
    assert xd.contingency([1, 1, 0, 0, 0], [1, 0, 1, 1, 0]) == (1, 1, 2, 1)
    assert xd.contingency(xd.pack_bits(EVERY_SET)[3], EVERY_SET).both.shape == (16,)
    assert xd.contingency(EVERY_SET).neither.shape == (16, 16)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.array([[2**53, 7, -1]]), np.array([[2**53 + 1, 7, -1]])),
        (np.array([[2**53 + 1, 7, -1]]), np.array([[2**53, 7, -1]])),
        (np.array([[2**63 - 1, 2**63 - 1, 0]]), np.array([[2**63 - 2, 2**63 - 1, 0]])),
        (np.array([[2**53 + 1, 7, -1]]), np.array([[2.0**53, 7, -1]])),
        (np.array([[3 + 1e-12, 0.0, 5]]), np.array([[3, -0.0, 5]], dtype="float32")),
        (np.array([[0.1 + 1e-12, 0.1, np.inf]]), np.array([[0.1, 0.1, np.inf]])),
        (np.array([[np.nan, 1, 2]]), np.array([[np.nan, 1, 2]])),
        (np.array([[2, 1, 0]]), np.array([[True, True, False]])),
    ],
)
def test_equality_is_tested_on_the_original_values(backend, dtype, x, y):
    found = xd.cdist(backend.asarray(x), backend.asarray(y), "hamming_count", dtype=dtype)
    assert backend.numpy(found).tolist() == [[1]]


WORDS = np.array([["red", "s", "x"], ["red", "m", "y"], ["blue", "m", "y"]])


@pytest.mark.parametrize("kind", [str, object, np.dtypes.StringDType(), "S"])
def test_strings_are_labels(kind):
    words = WORDS.astype(kind)
    np.testing.assert_array_equal(xd.pdist(words, "hamming_count"), [2, 3, 1])
    np.testing.assert_array_equal(xd.similarity(words[:1], words, "matching"), [[1, 1 / 3, 0]])
    assert xd.paired(words[0], words[1], "hamming", w=[2, 1, 1]) == 0.5
    assert xd.cdist(np.stack([words, words]), words, "hamming", max_memory=500).shape == (2, 3, 3)


def test_unseen_and_missing_labels_match_nothing():
    index = xd.Index(WORDS, "hamming_count")
    index.add([["green", None, "y"]])
    found = index.knn([["green", None, "y"], ["pink", "xl", "z"]], k=4)
    np.testing.assert_array_equal(found.values, [[1, 2, 2, 3], [3, 3, 3, 3]])
    np.testing.assert_array_equal(found.indices[0], [3, 1, 2, 0])


def test_frames_are_matched_by_column_name_and_label():
    pd = pytest.importorskip("pandas")
    corpus = pd.DataFrame({"id": [2**53, 2**53 + 1], "size": pd.Categorical(["s", "m"]), "on": [True, False]})
    queries = pd.DataFrame({"on": [False], "size": ["m"], "id": [2**53]})
    np.testing.assert_array_equal(xd.cdist(queries, corpus, "hamming_count"), [[2, 1]])
    np.testing.assert_array_equal(xd.cdist(pd.DataFrame([[1, 5.5]]), [[1, 5], [0, 7]], "hamming"), [[0.5, 1]])


def test_text_against_numbers_is_refused():
    with pytest.raises(TypeError, match="text in x but numbers in y"):
        xd.cdist([["1", "2"]], [[1, 2]], "hamming")
