"""Agreement with SciPy, with worked examples from textbooks, and with RDKit."""

import json

import numpy as np
import pytest
from support.backends import reference_data
from support.cases import Case
from support.reference import some_weights

import xpdist as xd


@pytest.mark.parametrize("weights", [{}, {"w": some_weights}], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("name", "scipy_name", "params"),
    [
        ("euclidean", "euclidean", {}),
        ("sqeuclidean", "sqeuclidean", {}),
        ("manhattan", "cityblock", {}),
        ("chebyshev", "chebyshev", {}),
        ("minkowski", "minkowski", {"p": 3.3}),
        ("cosine", "cosine", {}),
        ("jaccard", "jaccard", {}),
    ],
)
def test_scipy(backend, name, scipy_name, params, weights):
    distance = pytest.importorskip("scipy.spatial.distance")
    case = Case(name, params | weights)
    (x,) = case.draw("float64", (12, 10))
    found = backend.numpy(xd.pdist(backend.asarray(x), **case.keywords(x)))
    np.testing.assert_allclose(found, distance.pdist(x, scipy_name, **case.params(x)), rtol=1e-12)


TEXTBOOK = {
    "euclidean distance, condensed": "euclidean",
    "manhattan distance, condensed": "manhattan",
    "supremum distance, condensed": "supremum",
    "jaccard distance (asymmetric binary), condensed": "jaccard",
    "jaccard similarity": "jaccard",
    "cosine similarity": "cosine",
    "dot product": "dot",
    "dot-product tanimoto similarity x.y / (x.x + y.y - x.y)": "tanimoto",
}


@pytest.mark.parametrize("computed", TEXTBOOK)
@pytest.mark.skip_backends("strict-no-float64", reason="the results must be float64")
def test_textbook_examples(backend, computed):
    examples = [
        e for e in json.loads(reference_data("textbook.json").read_text()) if e["computed"] == computed
    ]
    assert examples
    for example in examples:
        rows = {key: backend.asarray(v) for key, v in example["inputs"].items() if key in ("X", "x", "y")}
        if "X" in rows:
            found = xd.pdist(rows["X"], TEXTBOOK[computed])
        else:
            found = xd.paired(rows["x"], rows["y"], TEXTBOOK[computed], similarity=True)
        np.testing.assert_allclose(backend.numpy(found), example["exact"], rtol=0, atol=1e-14)


@pytest.mark.parametrize("name", ["morgan2_2048", "maccs_167"])
def test_rdkit_tanimoto(backend, dtype, name):
    with np.load(reference_data("tanimoto", f"{name}.npz")) as stored:
        bits = backend.asarray(xd.Bits(stored["packed"], int(stored["n_bits"]), bitorder="big"))
        expected = stored["tanimoto"].astype(dtype)
    np.testing.assert_array_equal(backend.numpy(xd.similarity(bits[:20], bits, dtype=dtype)), expected)
    found = backend.numpy(xd.knn(bits[:20], bits, k=15, similarity=True, dtype=dtype))
    np.testing.assert_array_equal(found.indices, np.argsort(-expected, stable=True)[:, :15])
