"""`explain` shows the plan of a call, and the option `plan` forces one."""

import numpy as np
import pytest

import xpdist as xd

RNG = np.random.default_rng(0)
X, Y = RNG.random((40, 24), "float32"), RNG.random((300, 24), "float32")
CALLS = [
    pytest.param({}, lambda x, y: [xd.cdist(x, y)], id="cdist"),
    pytest.param({"k": 4}, lambda x, y: xd.knn(x, y, k=4), id="knn"),
    pytest.param({"radius": 1.5}, lambda x, y: xd.within(x, y, radius=1.5), id="within"),
]


@pytest.mark.parametrize(("asked", "call"), CALLS)
def test_each_plan_that_is_listed_can_be_forced_and_gives_the_same_result(backend, asked, call):
    x, y = backend.asarray(X), backend.asarray(Y)
    explained, expected = xd.explain(x, y, **asked), call(x, y)
    assert explained.estimates[0][0] == explained.plan
    for plan, _ in explained.estimates:
        assert all(isinstance(field, str | int | None) for field in plan)
        with xd.config(plan=plan):
            assert xd.explain(x, y, **asked).plan == plan
            for found, wanted in zip(call(x, y), expected, strict=True):
                np.testing.assert_allclose(backend.numpy(found), backend.numpy(wanted), rtol=1e-5)


def test_the_plan_is_printed_with_the_slower_ones():
    explained = xd.explain(X, Y, k=4)
    first, chosen, *others = str(explained).split("\n")
    assert first.startswith("euclidean in float32 runs on the cpu engine because")
    assert chosen.startswith(f"takes selection={explained.plan.selection!r}")
    assert others
    seconds = [seconds for _, seconds in explained.estimates]
    assert seconds == sorted(seconds)


def test_a_call_in_many_blocks_is_explained_by_its_first():
    plan = xd.explain(X.astype("int16"), Y.astype("int16"), k=200, max_memory=2**16).plan
    assert plan.selection in ("materialise", "streaming")


def test_fields_that_no_plan_has_are_passed_over():
    assert xd.explain(X, Y, plan={"selection": "streaming"}).plan == xd.explain(X, Y).plan


def test_arguments_that_explain_cannot_use_are_refused():
    with pytest.raises(TypeError, match="plan must be"):
        xd.cdist(X, plan="tiles")
    with pytest.raises(TypeError, match="plan must be"):
        xd.cdist(X, plan={"kernel": ["tiles"]})
    with pytest.raises(TypeError, match="pass k, radius or min_similarity"):
        xd.explain(X, mask=np.ones(40, bool))
