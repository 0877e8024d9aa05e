"""Each generation of GPU, in the very tiles and launches that the hardware would get.

The other tests give the interpreter a few large programs, in which it is much quicker.
"""

import numpy as np
import pytest
from support.backends import selected
from support.cases import Case
from support.searches import check_searches

import xpdist as xd

pytestmark = pytest.mark.parametrize(
    "backend", [name for name in selected() if name == "triton-interpreter"], indirect=True
)
# A compute capability, the multiprocessors, and whether floats and bits go to tensor cores.
GPUS = {"T4": (75, 40, False, False), "H100": (90, 132, True, True), "unknown": (130, 100, False, True)}


@pytest.fixture(params=GPUS)
def tensor_cores(request, backend, monkeypatch, force):
    from support.interpreter import ENGINE

    from xpdist._engines.gpu import backward, operands, sorting, tile_shapes

    capability, processors, *multiplied = GPUS[request.param]
    monkeypatch.setattr(ENGINE.gpu, "capability", capability)
    monkeypatch.setattr(ENGINE.gpu, "processors", processors)
    modules = backward, operands, sorting, tile_shapes
    cached = [each for module in modules for each in vars(module).values() if hasattr(each, "cache_clear")]
    for module in modules:
        monkeypatch.setattr(module, "INTERPRETED", False)
    force("tensor cores")
    for each in cached:
        each.cache_clear()
    yield dict(zip(("euclidean", "jaccard"), multiplied, strict=True))
    for each in cached:
        each.cache_clear()


@pytest.mark.parametrize("name", ["euclidean", "jaccard"])
def test_matrices_and_searches(backend, tensor_cores, kernels, name):
    case = Case(name, {})
    x, y = case.draw("float32", (5, 16), (132, 16))
    y[129] = x[3]
    case.check_matrix(backend.numpy(xd.cdist(backend.asarray(x), backend.asarray(y), name)), x, y)
    check_searches(backend, x, y, name, 2)
    assert ("tensor_core_matrix" in kernels) == ("tensor_core_keys" in kernels) == tensor_cores[name]


def test_gradients(backend, tensor_cores, kernels):
    from support.gradients import check_matrix, gaussian

    check_matrix("euclidean", *gaussian(backend, "float32", (3, 16), (9, 16)))
    assert ("split_for_gradients" in kernels) == tensor_cores["euclidean"]


@pytest.mark.parametrize("tensor_cores", ["H100"], indirect=True)
@pytest.mark.parametrize("kernel", ["pairs", "unpacked"])
def test_scans(backend, tensor_cores, kernel):
    x, y = Case("euclidean", {}).draw("float32", (5, 3), (40, 3))
    groups, options = (np.arange(5) // 3, np.arange(40) // 25), {"plan": {"kernel": kernel}}
    check_searches(backend, x, y, "euclidean", 2, groups[0][:, None] == groups[1], groups=groups, **options)
    found = xd.reduce(backend.asarray(x), backend.asarray(y), op="sum", **options)
    np.testing.assert_allclose(backend.numpy(found), xd.cdist(x, y).sum(1), rtol=1e-5)
