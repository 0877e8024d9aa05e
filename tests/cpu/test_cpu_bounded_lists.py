"""A top-k that starts from its radius gives what cutting the full lists gives, on every plan."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpdist as xd


@pytest.mark.parametrize(
    "plan",
    [
        {"tiles": "packed", "prefilter": None, "each_pair_once": True},
        {"tiles": "packed", "prefilter": None, "sampled_thresholds": True},
        {"prefilter": "int8", "each_pair_once": True},
        {"prefilter": "k-d tree"},
    ],
    ids=str,
)
def test_lists_within_a_radius(plan):
    x = np.round(np.random.default_rng(0).normal(size=(1500, 4)) * 3).astype("float32")
    plan = {"selection": "streaming"} | plan
    assert plan.items() <= xd.explain(x, k=6, plan=plan).plan._asdict().items()
    values, indices = xd.knn(x, k=6, plan=plan)
    for radius in 0, 2, 99:
        found = xd.knn(x, k=6, radius=radius, plan=plan)
        assert_array_equal(found.indices, np.where(values <= radius, indices, -1))
        assert_array_equal(found.values, np.where(values <= radius, values, np.nan))
