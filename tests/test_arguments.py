"""Bad arguments raise at once, naming the cause and the way out. Options do what they say."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import xpdist as xd
from xpdist._engines import choice

X = np.arange(6.0).reshape(3, 2)

REFUSALS = [
    (lambda: xd.cdist(X[0]), ValueError, r"x must have shape \(rows, features\).*x\[None\]"),
    (lambda: xd.cdist(X, X.T), ValueError, "x has 2 features .* y has 3"),
    (lambda: xd.cdist(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "do not broadcast"),
    (lambda: xd.cdist([[1, 2], [3]]), ValueError, "same length"),
    (lambda: xd.cdist(X.astype(complex)), TypeError, "x has dtype complex128"),
    (lambda: xd.cdist([["a"]]), TypeError, "gower"),
    (lambda: xd.cdist(None), TypeError, "x must be an array"),
    (lambda: xd.cdist(np.ma.masked_equal(X, 1)), TypeError, "masked array"),
    (lambda: xd.cdist(X, "cosine"), TypeError, r"cdist\(x, metric='cosine'\)"),
    (lambda: xd.cdist(X, X, 3), TypeError, "did you mean p=3"),
    (lambda: xd.cdist(X, X, len), TypeError, "xd.custom"),
    (lambda: xd.cdist(X, X, "euclidian"), ValueError, "Did you mean 'euclidean'"),
    (lambda: xd.cdist(X, X, "cosine", p=3), TypeError, "cosine has no parameter 'p'.*minkowski"),
    (lambda: xd.cdist(X, X, xd.measure("cosine"), w=[1, 1]), TypeError, "'w' is no option"),
    (lambda: xd.cdist(X, p=0), ValueError, "p must be positive"),
    (lambda: xd.cdist(X, p=np.nan), ValueError, "p must be positive"),
    (lambda: xd.cdist(X, p="2"), TypeError, "p must be a plain number"),
    (lambda: xd.cdist(X, w=[1, -1]), ValueError, r"w\[1\] is -1"),
    (lambda: xd.cdist(X, w=[np.nan, 1]), ValueError, r"w\[0\] is nan"),
    (lambda: xd.cdist(X, w=[1, 1, 1]), ValueError, "w has 3 entries"),
    (lambda: xd.cdist(X, w=2), ValueError, "one number for each feature"),
    (lambda: xd.similarity(X, empty=2), ValueError, "empty is a similarity"),
    (lambda: xd.similarity(X, metric="euclidean"), ValueError, "xd.to_similarity"),
    (lambda: xd.cdist(X.astype("uint8"), metric="tanimoto"), ValueError, "Bits.*ruzicka.*cast"),
    (lambda: xd.cdist(X, dtype="float16"), ValueError, "dtype must be float32 or float64"),
    (lambda: xd.cdist(X, engine="fast"), ValueError, "engine must be"),
    (lambda: xd.cdist(X, threads=0), ValueError, "threads must be"),
    (lambda: xd.cdist(X, max_memory="1GB"), TypeError, "max_memory must be a whole number of bytes"),
    (lambda: xd.cdist(X, out=np.empty((3, 2))), ValueError, r"out must have shape \(3, 3\)"),
    (lambda: xd.cdist(X, out=np.empty((3, 3), "f")), ValueError, "dtype float64"),
    (lambda: xd.cdist(X, out=[]), TypeError, "out must be a numpy array"),
    (lambda: xd.cdist(X, out=np.broadcast_to(0.0, (3, 3))), ValueError, "read-only"),
    (lambda: xd.cdist(X[:2], out=X[1:]), ValueError, "out shares memory with x"),
    (lambda: xd.cdist(np.zeros((10**7, 1))), ValueError, r"727.6 TiB.*knn.*within.*out="),
    (lambda: xd.paired(X, X[:2]), ValueError, "same number of rows"),
    (lambda: xd.squareform([1, 2]), ValueError, "d has 2 entries"),
    (lambda: xd.squareform(X), ValueError, "to='square'"),
    (lambda: xd.squareform(X[:2]), ValueError, r"not symmetric: entries \[0, 1\]"),
    (lambda: xd.knn(X, k=-1), ValueError, "k must be"),
    (lambda: xd.knn(X, k=1.5), ValueError, "k must be"),
    (lambda: xd.knn(X, k=1, mask=[1, 0, 1]), TypeError, "mask must be booleans"),
    (lambda: xd.knn(X, k=1, mask=[True, False]), ValueError, r"does not broadcast to \(3, 3\)"),
    (lambda: xd.knn(X, X, k=1, exclude=[0, 1, 2]), TypeError, "exclude must be a tuple"),
    (lambda: xd.knn(X, k=1, exclude=([0], [0, 1, 2])), ValueError, r"exclude\[0\] must hold one label"),
    (lambda: xd.knn(X, k=1, exclude=([0, 1, 2], list("012"))), TypeError, "numbers for the queries but text"),
    (lambda: xd.within(X), TypeError, "exactly one of radius and min_similarity"),
    (lambda: xd.within(X, radius=1, min_similarity=0), TypeError, "exactly one"),
    (lambda: xd.within(X, radius=np.nan), ValueError, "radius must be a number"),
    (lambda: xd.within(X[None], radius=1), ValueError, "pass groups="),
    (lambda: xd.Index(X).knn(k=1, p=3), TypeError, "has no option 'p'"),
    (lambda: xd.Index(X).knn(k=1, dtype="float32"), ValueError, "where the Index is built"),
    (lambda: xd.Index(X).knn(k=1, similarity=True), ValueError, "has no similarity"),
    (lambda: xd.config(thread=1).__enter__(), TypeError, "has no option 'thread'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_two_libraries_in_one_call_are_both_named():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="x is in numpy on cpu but y is in torch on cpu"):
        xd.cdist(X, torch.asarray(X))


def test_two_devices_in_one_call_are_both_named():
    xp = pytest.importorskip("array_api_strict")
    with pytest.raises(TypeError, match=r"CPU_DEVICE.*device1"):
        xd.cdist(xp.asarray(X), xp.asarray(X, device=xp.Device("device1")))


def test_config_nests_and_belongs_to_its_thread():
    seen = []
    with xd.config(dtype="float32"), xd.config(engine="portable"):
        assert xd.explain(X)[::3] == ("portable", "float32")
        assert xd.cdist(X, dtype="float64").dtype == "float64"
        other = threading.Thread(target=lambda: seen.append(xd.cdist(X).dtype))
        other.start()
        other.join()
    assert seen == ["float64"]
    assert xd.explain(X)[::3] == ("cpu", "float64")


def test_without_a_fused_engine_a_large_job_warns_once_and_fused_raises(monkeypatch):
    monkeypatch.setattr(choice, "fused_engine", lambda xp, device: "this test has none")
    monkeypatch.setattr(choice, "LARGE_JOB", 10)
    with pytest.raises(ValueError, match="cannot run because this test has none"):
        xd.cdist(X, engine="fused")
    with pytest.warns(RuntimeWarning, match="portable engine because this test has none") as caught:
        assert xd.cdist(X)[0, 0] == xd.cdist(X)[0, 0] == 0
    assert [warning.filename for warning in caught] == [__file__]


def test_progress_shows_a_bar_only_when_asked(capsys):
    xd.knn(X, k=1)
    assert capsys.readouterr().err == ""
    xd.knn(X, k=1, progress=True)
    assert "100%" in capsys.readouterr().err


def test_importing_loads_no_extra_and_no_compiler():
    heavy = ["torch", "cupy", "triton", "llvmlite", "scipy", "sklearn", "dask", "matplotlib"]
    heavy += ["pandas", "narwhals", "tqdm", "psutil"]
    code = f"import sys, xpdist; print([name for name in {heavy} if name in sys.modules])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )


def test_all_lists_every_public_name():
    public = {name for name, value in vars(xd).items() if not name.startswith("_") and callable(value)}
    assert public <= set(xd.__all__)
    assert all(hasattr(xd, name) for name in xd.__all__)
