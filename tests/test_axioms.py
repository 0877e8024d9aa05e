"""Whatever a measure declares about itself holds, on seeded random rows."""

import numpy as np
from support.cases import ABSOLUTE, every_case

import xpdist as xd


@every_case
def test_declared_properties_hold(backend, case):
    (x,) = case.draw("float32", (24, 5), seed=7)
    x[-1] = x[3]
    info, d = xd.measures()[case.name], backend.numpy(xd.cdist(backend.asarray(x), **case.keywords(x)))
    defined = d[~np.isnan(d)]
    assert np.float32(info.range[0]) <= defined.min()
    assert defined.max() <= np.float32(info.range[1])
    if info.symmetric:
        np.testing.assert_array_equal(d, d.T)
    equal_rows = (x[:, None] == x).all(-1) & (np.abs(case.matrix(x, x)) < 1e-15)
    assert (d[equal_rows] == 0).all()
    if xd.measure(case.name, **case.params(x)).info.true_metric:
        assert (d[:, None, :] <= (d[:, :, None] + d[None]) * (1 + ABSOLUTE["float32"])).all()
