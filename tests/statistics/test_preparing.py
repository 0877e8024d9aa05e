"""xd.prepare against scikit-learn, and what is learnt applied to later rows."""

import importlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

nan = np.nan
RNG = np.random.default_rng(0)
CORPUS, QUERIES = (RNG.standard_normal((n, 4)) @ np.triu(np.ones((4, 4))) + [0, 5, -9, 40] for n in (200, 30))


def theirs(module, name, **params):
    pytest.importorskip("sklearn")
    return getattr(importlib.import_module(f"sklearn.{module}"), name)(**params)


def binned(strategy):
    pytest.importorskip("sklearn", "1.7")
    params = {"encode": "ordinal", "strategy": strategy, "quantile_method": "linear"}
    return theirs("preprocessing", "KBinsDiscretizer", **params)


TRANSFORMS = {
    "zscore": ("zscore", {}, lambda: theirs("preprocessing", "StandardScaler")),
    "minmax": ("minmax", {}, lambda: theirs("preprocessing", "MinMaxScaler")),
    "binarize": ("binarize", {"threshold": 0.5}, lambda: theirs("preprocessing", "Binarizer", threshold=0.5)),
    "width": ("discretize", {}, lambda: binned("uniform")),
    "frequency": ("discretize", {"method": "frequency"}, lambda: binned("quantile")),
    "kmeans": ("discretize", {"method": "kmeans"}, lambda: binned("kmeans")),
    "rank_scale": ("rank_scale", {}, lambda: theirs("preprocessing", "QuantileTransformer", n_quantiles=200)),
    "pca": ("pca", {"k": 3}, lambda: theirs("decomposition", "PCA", n_components=3)),
    "pca-share": ("pca", {"k": 0.9}, lambda: theirs("decomposition", "PCA", n_components=0.9)),
}


@pytest.mark.parametrize("case", TRANSFORMS)
def test_matches_scikit_learn_on_corpus_and_queries(backend, dtype, case):
    name, params, build = TRANSFORMS[case]
    function, corpus, queries = getattr(xd.prepare, name), CORPUS.astype(dtype), QUERIES.astype(dtype)
    reference, tolerance = build().fit(corpus.astype(float)), 1e-6 if dtype == "float32" else 1e-11
    given = backend.asarray(corpus.copy())
    fitted = pickle.loads(pickle.dumps(function.fit(given, **params)))
    for found, rows in ((function(given, **params), corpus), (fitted(backend.asarray(queries)), queries)):
        assert backend.numpy(found).dtype == dtype
        assert_allclose(backend.numpy(found), reference.transform(rows.astype(float)), atol=tolerance)
    assert_array_equal(backend.numpy(given), corpus)
    assert fitted(queries[:0]).shape == (0, found.shape[1])


@pytest.mark.parametrize("case", [case for case in TRANSFORMS if not case.startswith("pca")])
def test_missing_values_are_skipped_and_constants_give_zeros(backend, dtype, case):
    name, params, _ = TRANSFORMS[case]
    function, x = getattr(xd.prepare, name), CORPUS.astype(dtype)
    x[::3, 0], x[:, 1], x[:, 2] = nan, 0.1, nan
    found, known = backend.numpy(function(backend.asarray(x), **params)), ~np.isnan(x[:, 0])
    assert_array_equal(np.isnan(found), np.isnan(x))
    assert not found[:, 1].any()
    assert_allclose(found[known, 0], function(x[known, 0], **params), atol=1e-6)
    assert backend.numpy(function(backend.asarray(x[:0]), **params)).shape == (0, 4)


@pytest.mark.parametrize("spread", ["std", "mean_absolute"])
def test_float32_far_from_zero(backend, spread):
    x = (np.random.default_rng(1).standard_normal((40_000, 3)) + np.array([1e6, -3e5, 0])).astype("float32")
    gaps = x - x.mean(axis=0, dtype=float)
    scale = gaps.std(axis=0) if spread == "std" else abs(gaps).mean(axis=0)
    assert_allclose(backend.numpy(xd.prepare.zscore(backend.asarray(x), spread)), gaps / scale, atol=2e-6)


def test_minmax_reaches_its_ends_exactly(backend, dtype):
    found = backend.numpy(xd.prepare.minmax(backend.asarray(RNG.standard_normal((9, 300)), dtype)))
    assert (set(found.min(axis=0)), set(found.max(axis=0))) == ({0}, {1})
    wide = backend.asarray([-3e38, 0, 3e38], dtype)
    assert backend.numpy(xd.prepare.minmax(wide)).tolist() == [0, 0.5, 1]


def test_tied_values_still_get_bins(backend):
    x = backend.asarray([[0, 0], [0, 1], [0, 1], [0, 1], [1, 1]])
    assert_array_equal(backend.numpy(xd.prepare.discretize(x, 2, "frequency")), backend.numpy(x))
    skewed = backend.asarray([0, 0, 10, 10, 20, 20, 1000])
    assert backend.numpy(xd.prepare.discretize(skewed, 4, "kmeans")).tolist() == [0, 0, 1, 1, 2, 2, 3]
    assert backend.numpy(xd.prepare.discretize(skewed, 9, "kmeans")).tolist() == [0, 0, 1, 1, 2, 2, 3]


def test_thresholds(backend):
    x = backend.asarray([[0.1, 1], [0.2, 2], [0.9, 9]], "float32")
    assert backend.numpy(xd.prepare.binarize(x, [0.1, 2])).tolist() == [[0, 0], [1, 0], [1, 1]]
    assert backend.numpy(xd.prepare.binarize(x, "mean")).tolist() == [[0, 0], [0, 0], [1, 1]]


def test_pca_of_wide_and_incomplete_rows(backend):
    wide, reference = RNG.standard_normal((6, 40)) + 1e6, theirs("decomposition", "PCA", n_components=4)
    found = backend.numpy(xd.prepare.pca(backend.asarray(np.r_[wide, [[nan] + [0] * 39]]), 4))
    assert_allclose(found, np.r_[reference.fit_transform(wide), [[nan] * 4]], atol=1e-8)
    fitted = xd.prepare.pca.fit(wide, 4)
    assert_allclose(fitted.variance, reference.explained_variance_)
    assert_allclose(fitted.share, reference.explained_variance_ratio_)


def test_one_hot_and_declared_ranks(backend):
    fitted = xd.prepare.one_hot.fit(backend.asarray([[3, 1], [1, 1], [3, 2]]))
    assert fitted.labels == [(0, 1), (0, 3), (1, 1), (1, 2)]
    assert backend.numpy(fitted(backend.asarray([[3.0, nan], [7, 2]]))).tolist() == [
        [0, 1, 0, 0],
        [0, 0, 0, 1],
    ]
    ranks = xd.prepare.rank_scale(backend.asarray([[10, 1], [30, 5], [nan, 2]]), {0: [40, 30, 20, 10, 0]})
    assert_array_equal(backend.numpy(ranks), [[0.75, 0], [0.25, 1], [nan, 0.5]])


def test_frames_are_matched_by_name():
    pd = pytest.importorskip("pandas")
    size = pd.Categorical(["L", "S", None], ["S", "M", "L"], ordered=True)
    frame = pd.DataFrame({"size": size, "n": [1, 2, 5], "colour": ["red", "blue", "red"]})
    ranks = xd.prepare.rank_scale.fit(frame[["size", "n"]])
    assert_array_equal(ranks(pd.DataFrame({"n": [2], "size": ["M"]})), [[0.5, 0.5]])
    assert_array_equal(xd.prepare.rank_scale(frame["size"]), [1, 0, nan])
    assert [label for _, label in xd.prepare.one_hot.fit(frame).labels] == [*"SML", 1, 2, 5, "blue", "red"]
    with pytest.raises(ValueError, match="column 'n' is in only one"):
        ranks(frame[["size", "colour"]])
    with pytest.raises(TypeError, match="'colour' of x holds labels that have no order"):
        xd.prepare.rank_scale(frame)


def test_sampling(backend):
    positions, strata = np.arange(100), np.repeat(["a", "b", None], [60, 30, 10])
    x = backend.asarray(np.c_[positions, positions])
    drawn = backend.numpy(xd.prepare.sample(x, 0.5, seed=1))[:, 0]
    assert len(set(drawn)) == 50
    assert_array_equal(drawn, xd.prepare.sample(positions, 50, seed=1))
    assert not np.array_equal(drawn, xd.prepare.sample(positions, 50, seed=2))
    for size, replace, counts in (
        (21, False, [13, 6, 2]),
        (100, False, [60, 30, 10]),
        (200, True, [120, 60, 20]),
    ):
        drawn = backend.numpy(xd.prepare.sample(x, size, replace=replace, stratify=strata, seed=0))[:, 0]
        assert np.histogram(drawn, [0, 60, 90, 100])[0].tolist() == counts
        assert replace or len(set(drawn)) == size
    bits = xd.pack_bits(backend.asarray(np.eye(100, dtype=bool)))
    drawn = backend.numpy(xd.prepare.sample(bits, 5, seed=3).unpack()).argmax(axis=1)
    assert_array_equal(drawn, xd.prepare.sample(positions, 5, seed=3))


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_sampled_frame_stays_one(library):
    module = pytest.importorskip(library)
    frame = (module.table if library == "pyarrow" else module.DataFrame)({"n": [0, 1, 2, 3], "c": [*"aabb"]})
    drawn = xd.prepare.sample(frame, 2, stratify="c", seed=0)
    assert type(drawn) is type(frame)
    assert sorted(np.asarray(drawn["n"]) // 2) == [0, 1]
    assert len(xd.prepare.sample(frame["c"], 3)) == 3


def test_term_counts():
    texts = ["I like this book", "We wrote THIS book, this one", "", "Ça, c'est l'été"]
    reference = theirs("feature_extraction.text", "CountVectorizer", token_pattern=r"\w+").fit(texts)
    assert_array_equal(xd.prepare.term_counts(iter(texts)).toarray(), reference.transform(texts).toarray())
    fitted = xd.prepare.term_counts.fit(texts)
    assert fitted.labels == reference.get_feature_names_out().tolist()
    later = fitted(["new book e\u0301te\u0301", None])
    assert_array_equal(later.toarray(), reference.transform(["book été", ""]).toarray())
    assert xd.prepare.term_counts.fit(["हिन्दी भाषा", ["New York"]]).labels == ["New York", "भाषा", "हिन्दी"]
    counts = xd.prepare.term_counts(["I like this book", "We wrote this book"])
    assert_allclose(
        [xd.similarity(counts, metric=name)[0, 1] for name in ("cosine", "jaccard")], [1 / 2, 1 / 3]
    )
    assert xd.prepare.sample(counts, 1).shape == (1, 6)
    assert xd.prepare.term_counts([]).shape == (0, 0)


def test_itemsets():
    pytest.importorskip("scipy")
    baskets = [["milk", "milk", "egg"], {"tea", "milk"}, None, [None]]
    assert xd.prepare.itemsets(baskets).toarray().tolist() == [[1, 1, 0], [0, 1, 1], [0, 0, 0], [0, 0, 0]]
    assert xd.prepare.itemsets(xd.prepare.sample(baskets, 1.0)).shape == (4, 3)
    assert_allclose(xd.pdist(xd.prepare.itemsets(baskets[:2]), "jaccard"), [2 / 3])
    assert xd.prepare.itemsets.fit(np.array([[7, 3], [3, 5]]))([[3.0, 9]]).toarray().tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.zscore([1, 2], "mad"), "'mean_absolute'"),
        (lambda p: p.zscore([[1, 1], [2, np.inf]]), "column 1 of x holds an infinity"),
        (lambda p: p.minmax([1, -np.inf]), "infinity"),
        (lambda p: p.rank_scale([1, np.inf]), "infinity"),
        (lambda p: p.pca([[1], [np.inf]]), "infinity"),
        (lambda p: p.minmax.fit(CORPUS)(CORPUS[0]), r"x\[None\]"),
        (lambda p: p.rank_scale(["a", "c"], ["a", "b"]), "'c', which is not among"),
        (lambda p: p.one_hot.fit([1, 2])(["1"]), "holds text"),
        (lambda p: p.binarize(CORPUS, [1, 2]), "each of 4 columns"),
        (lambda p: p.discretize([1], 0), "bins"),
        (lambda p: p.pca(CORPUS, 5), "4 components"),
        (lambda p: p.pca([[1, nan], [2, 3]]), "impute"),
        (lambda p: p.sample([1, 2], 3), "replace=True"),
        (lambda p: p.sample([1, 2], 1, stratify=[1]), "each of 2 rows"),
        (lambda p: p.sample(CORPUS, 1, stratify="kind"), "no column"),
        (lambda p: p.term_counts("one text"), "list or a column"),
        (lambda p: p.term_counts([b"bytes"]), "decode"),
        (lambda p: p.itemsets(["milk,egg"]), "split"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(xd.prepare)


def test_no_constant_is_above_its_mean(backend, dtype):
    x = np.tile(np.arange(1, 30) / 10, (7, 1)).astype(dtype)
    assert not backend.numpy(xd.prepare.binarize(backend.asarray(x), "mean")).any()


def test_values_on_round_edges_are_in_the_upper_bin(backend):
    found = xd.prepare.discretize(backend.asarray(np.arange(11) / 10), 10)
    assert backend.numpy(found).tolist() == [*range(10), 9]
    assert xd.prepare.discretize([-1e308, -1e307, 1e307, 1e308], 4).tolist() == [0, 1, 2, 3]


def test_thresholds_are_matched_by_name():
    pd = pytest.importorskip("pandas")
    frame, by_name = pd.DataFrame({"a": [1, 5], "b": [10, 50]}), {"b": 20, "a": 2}
    for threshold in by_name, pd.Series(by_name), pd.Series([2, 20]):
        assert xd.prepare.binarize(frame, threshold).tolist() == [[0, 0], [1, 1]]
    with pytest.raises(ValueError, match="no number for column 'b'"):
        xd.prepare.binarize(frame, {"a": 2})


def test_bare_columns_keep_their_type():
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    sizes = pd.Categorical(["L", "S", "M"], ["S", "M", "L"], ordered=True)
    assert xd.prepare.rank_scale(sizes).tolist() == [1, 0, 0.5]
    assert xd.describe(sizes)[0].type == "ordinal"
    assert xd.prepare.sample(sizes, 2).dtype == sizes.dtype
    assert xd.prepare.rank_scale(["b", "a"], pd.Series(["a", "b"])).tolist() == [1, 0]
    assert set(xd.prepare.sample(pa.array([2**60 + 1, None]), 2).to_pylist()) == {2**60 + 1, None}


def test_counts_are_not_taken_for_items():
    with pytest.raises(TypeError, match="values would be ignored"):
        xd.prepare.itemsets([{"milk": 1, "bread": 0}])


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_components_do_not_depend_on_the_unit(backend, unit):
    found = backend.numpy(xd.prepare.pca(backend.asarray(CORPUS * unit), 0.9))
    assert_allclose(found / unit, xd.prepare.pca(CORPUS, 0.9), atol=1e-11)


@pytest.mark.parametrize(
    ("values", "bins", "sizes"),
    [
        (range(43), 14, [3] * 13 + [4]),
        ([0] * 6 + [1] * 4 + [5, 6], 3, [6, 4, 2]),
        ([*range(6), *[9] * 100], 3, [3, 3, 100]),
        ([*[0] * 90, *range(1, 91)], 10, [90] + [10] * 9),
        ([0, *[1] * 6, *range(2, 7)], 2, [7, 5]),
        ([1, 2], 5, [1, 1]),
    ],
)
def test_bins_are_as_equally_full_as_ties_allow(backend, dtype, values, bins, sizes):
    for gap in ([], [nan]):
        found = backend.numpy(
            xd.prepare.discretize(backend.asarray([*values, *gap], dtype), bins, "frequency")
        )
        assert np.bincount(found[: len(values)].astype(int)).tolist() == sizes


def test_no_bin_by_frequency_is_empty_or_lost():
    rng = np.random.default_rng(0)
    for count, bins in rng.integers(1, [60, 16], (60, 2)).tolist():
        x = np.c_[rng.permutation(count), rng.geometric([0.1, 0.3, 0.7], (count, 3)) * [1, -1, 1]]
        found = xd.prepare.discretize(x, bins, "frequency").astype(int)
        assert np.ptp(np.bincount(found[:, 0])) <= 1
        for column, own in zip(x.T, found.T, strict=True):
            assert set(own) == set(range(min(bins, len(set(column)))))


def test_decimals_on_edges_are_in_the_upper_bin(backend, dtype):
    x = (np.arange(21)[:, None] + np.arange(-40, 200, 7)) / 10
    found = backend.numpy(xd.prepare.discretize(backend.asarray(x, dtype), 20))
    assert ([*range(20), 19] == found.T).all()


def test_invisible_characters_do_not_split_a_word():
    persian, sinhala = "\u0645\u06cc\u200c\u0631\u0648\u0645", "\u0dc1\u0dca\u200d\u0dbb\u0dd3"
    assert xd.prepare.term_counts.fit([f"{persian} {sinhala}"]).labels == [persian, sinhala]
    text = "co\xadop co\u2060op \u200ccoop\u200c \u200d a\u200bb"
    assert xd.prepare.term_counts.fit([text]).labels == ["a", "b", "coop"]
