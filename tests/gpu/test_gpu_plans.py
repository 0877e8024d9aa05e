"""The GPU engine's plans: each one that is listed gives the right result, and none meets unchecked rows."""

import numpy as np
import pytest
from support.cases import Case
from support.gpu import on_gpu_engine
from support.searches import check_knn, check_within, exact_matrix

import xpdist as xd
from xpdist._engines import choice
from xpdist._engines.base import Engine

pytestmark = on_gpu_engine


@pytest.mark.parametrize("name", ["euclidean", "jaccard"])
@pytest.mark.parametrize("search", [{}, {"k": 2}, {"radius": 0.0}], ids=["matrix", "knn", "within"])
def test_every_listed_plan_can_be_forced(backend, name, search):
    case = Case(name, {})
    x, y = case.draw("float32", (3, 16), (100, 16))
    y[77] = x[1]
    rows, exact = (backend.asarray(x), backend.asarray(y)), exact_matrix(backend, x, y, name)
    estimates = xd.explain(*rows, name, **search).estimates
    assert estimates[0][0].kernel == "pairs"
    assert 0 < estimates[0][1] < 1e-3
    assert len(estimates) > 1
    for plan, _ in estimates:
        with xd.config(plan=plan):
            assert xd.explain(*rows, name, **search).plan == plan
            if "k" in search:
                check_knn(backend.numpy(xd.knn(*rows, metric=name, **search)), exact)
            elif search:
                check_within(backend.numpy(xd.within(*rows, metric=name, **search)), exact, 0.0)
            else:
                case.check_matrix(backend.numpy(xd.cdist(*rows, name)), x, y)


def test_rows_that_a_kernel_would_misread_are_refused(backend, monkeypatch):
    rows, calls, run = backend.asarray(np.ones((4, 6), "float32")), [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, *given: calls.append(given) or run(self, *given))
    xd.cdist(rows, rows + 1)
    (job, pairs, store), engine = calls[0], choice.fused_engine(backend.xp, backend.device)
    wide = backend.asarray(np.ones((1, 4, 12), "float32"))
    for wrong in (wide, wide[..., ::2], backend.asarray(np.ones((1, 4, 6), "float64"))):
        with pytest.raises(ValueError, match="reached a kernel for contiguous float32 rows"):
            engine.run(job, pairs._replace(y=wrong), store)
