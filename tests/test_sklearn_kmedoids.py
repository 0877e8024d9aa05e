"""KMedoids passes scikit-learn's checks, and predicts with the measure that it fitted."""

import pickle

import numpy as np
import pytest

import xpdist as xd

pytest.importorskip("sklearn")

from sklearn.utils.estimator_checks import parametrize_with_checks

from xpdist.sklearn import KMedoids


@parametrize_with_checks([KMedoids(2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_mixed_table_is_predicted_with_the_ranges_of_all_fitted_rows():
    rng = np.random.default_rng(0)
    columns = {"age": rng.lognormal(size=200), "town": rng.choice(["ayr", "bath", "cork", None], 200)}
    table = pytest.importorskip("pandas").DataFrame(columns)
    model = pickle.loads(pickle.dumps(KMedoids(5, metric="gower", random_state=2).fit(table)))
    labels, medoids, loss = xd.cluster.kmedoids(table, 5, "gower", seed=2)
    assert (model.medoid_indices_.tolist(), model.inertia_) == (medoids.tolist(), loss)
    assert model.cluster_centers_["age"].tolist() == table["age"][medoids].tolist()
    np.testing.assert_array_equal(model.predict(table[:50]), labels[:50])
    assert model.predict(table.assign(age=np.nan, town=None)[:1]).tolist() == [-1]
