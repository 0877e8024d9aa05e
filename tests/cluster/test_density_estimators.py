"""The estimators that cluster by density pass scikit-learn's checks, and take what `xd.cluster` takes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpdist as xd

pytest.importorskip("sklearn")

from sklearn.utils.estimator_checks import parametrize_with_checks

from xpdist.sklearn import DBSCAN, HDBSCAN


@parametrize_with_checks([DBSCAN(), HDBSCAN()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_mixed_frame():
    ages = [20, 21, None, 22, 60, 61, 62, 63]
    people = pytest.importorskip("pandas").DataFrame({"age": ages, "job": [*"aaaabbbb"]})
    for model in DBSCAN(0.1, 3, metric="gower"), HDBSCAN(3, metric=xd.Gower(weights={"job": 2})):
        assert model.fit_predict(people).tolist() in ([0] * 4 + [1] * 4, [1] * 4 + [0] * 4)
        assert model.feature_names_in_.tolist() == ["age", "job"]


def test_bits():
    bits = xd.pack_bits(np.random.default_rng(0).random((80, 12)) < 0.4)
    model, found = DBSCAN(0.4, metric="tanimoto", n_jobs=1).fit(bits), xd.cluster.dbscan(bits, radius=0.4)
    assert_array_equal(model.labels_, found.labels)
    assert_array_equal(model.core_sample_indices_, np.flatnonzero(found.core))


def test_a_single_cluster_of_equal_rows():
    model = HDBSCAN(allow_single_cluster=True).fit([[1, 2]] * 20 + [[9, 9]])
    assert model.labels_.tolist() == [0] * 20 + [-1]
    assert model.probabilities_.tolist() == [1] * 20 + [0]
