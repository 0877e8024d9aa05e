"""Arrays that the host works on for their library: JAX's, and those of a device with no float64."""

import contextlib
import copy
import inspect
import pickle

import numpy as np
import pytest

import xpdist as xd
from xpdist._base import hosting
from xpdist._base.arrays import device_of, is_array, namespace, to_numpy

X, Y = np.random.default_rng(0).random((2, 12, 2), dtype=np.float32)
LABELS = np.arange(12, dtype=np.int32) % 3
GAPS = np.where(X > 0.9, np.float32("nan"), X)


class Place:
    def __init__(self, xp, device, lacking):
        self.xp, self.device, self.lacking = xp, device, lacking

    def __call__(self, values):
        return self.xp.asarray(values, device=self.device)

    def check(self, found, expected):
        """`found` is what NumPy gave, here and in the dtypes that are to be had here."""
        if isinstance(expected, xd.Bits):
            self.check(found.packed, expected.packed)
        elif isinstance(expected, list | tuple):
            assert type(found) is type(expected)
            for pair in zip(found, expected, strict=True):
                self.check(*pair)
        elif is_array(expected) and expected.dtype != object:
            assert (namespace(found), device_of(found)) == (self.xp, self.device)
            dtype = expected.dtype.name
            narrowed = expected.astype(dtype.replace("64", "32") if dtype in self.lacking else dtype)
            np.testing.assert_array_equal(to_numpy(found), narrowed, strict=True)
        else:
            np.testing.assert_equal(found, expected)


@pytest.fixture(params=["jax", pytest.param("no_float64", marks=pytest.mark.backend)])
def place(request):
    if request.param == "jax":
        jax = pytest.importorskip("jax")
        return Place(jax.numpy, jax.devices()[0], ("float64", "int64"))
    xp = pytest.importorskip("array_api_strict", "2.6")
    return Place(xp, xp.Device("no_float64"), ("float64",))


def changed_index(put):
    index = xd.Index(put(Y), ids=put(np.arange(12, dtype=np.int32) * 7), groups=put(LABELS))
    index.add(put(X[:3]), ids=[1, 2, 3], groups=put(LABELS[:3]))
    index.remove(put(np.int32([14])))
    return index


def searches(index, put):
    found = index.knn(put(X), k=2, groups=put(LABELS))
    return found, found.edges(), index.within(radius=0.3, groups=False), index.rows(), index.rows([1, 7])


CALLS = {
    "cdist": lambda put: [xd.cdist(put(X), y=put(Y), w=put(X[0])), xd.cdist([put(X[0]), put(X[1])])],
    "integers": lambda put: xd.cdist(put(LABELS[:, None] + 2**30)),
    "in float64": lambda put: [
        xd.cdist(put(X), put(Y), name) for name in ("haversine", "mahalanobis", "gower")
    ],
    "fit": lambda put: xd.paired(put(X), put(Y), xd.measure("mahalanobis").fit(put(X))),
    "Gower": lambda put: xd.measure("gower").fit(put(X)).terms(put(X), put(Y)),
    "similarity": lambda put: xd.similarity(xd.pack_bits(put(X > 0.5))),
    "pack_bits": lambda put: xd.pack_bits(put(X > 0.5)),
    "pdist": lambda put: xd.pdist(put(X)),
    "paired": lambda put: [
        xd.paired(put(X[0]), put(Y[0])),
        xd.paired(put(X), put(Y), pairs=(put(LABELS), 1)),
    ],
    "knn": lambda put: [
        xd.knn(put(X), k=2, groups=put(LABELS)),
        xd.knn(queries=put(X), corpus=put(Y), k=1, candidates=put(LABELS[:, None])).edges(),
        # These labels would all be equal in 32 bits.
        xd.knn(put(X), k=2, exclude=LABELS.astype(np.int64) << 32),
    ],
    "within": lambda put: (
        found := xd.within(put(X), put(Y), radius=put(X[:, 0])),
        found.row(1),
        found.edges(),
    ),
    "reduce": lambda put: [
        xd.reduce(put(X), by=put(LABELS)),
        xd.reduce(put(X), put(Y), op="softmax", kernel=lambda xp, d: -d, values=put(Y), bias=put(X[:, 0])),
    ],
    "Index": lambda put: searches(changed_index(put), put),
    "pickled Index": lambda put: searches(pickle.loads(pickle.dumps(changed_index(put))), put),
    "named rows": lambda put: xd.Index(put(Y), ids=list("abcdefghijkl")).knn(put(X), k=2).ids,
    "contingency": lambda put: xd.contingency(put(X > 0.5)),
    "squareform": lambda put: xd.squareform(put(X[:6, 0])),
    "to_distance": lambda put: xd.to_distance(put(X)),
    "to_similarity": lambda put: xd.to_similarity(put(X)),
    "check_metric": lambda put: str(xd.check_metric(xd.cdist(put(X)))),
    "describe": lambda put: str(xd.describe(put(X), by=put(LABELS))),
    "explain": lambda put: xd.explain(put(X), k=2),
    "associations": lambda put: xd.associations(put(X), "spearman"),
    "duplicates": lambda put: xd.duplicates(put(X), 0.2),
    "impute": lambda put: [xd.impute(put(GAPS)), xd.impute.fit(put(X))(put(GAPS))],
    "stats.mean": lambda put: xd.stats.mean(put(X), weights=put(Y[:, 0])),
    "stats.quantile": lambda put: xd.stats.quantile(put(X), [0.1, 0.5]),
    "stats.grouped_median": lambda put: xd.stats.grouped_median(list(range(13)), put(LABELS)),
    "prepare.sample": lambda put: xd.prepare.sample(put(X), 6, stratify=put(LABELS), seed=0),
    "prepare.select": lambda put: [
        xd.prepare.select(put(X), max_association=0.01),
        xd.prepare.select.fit(put(X), target=put(LABELS), k=1)(put(Y)),
    ],
    "prepare.one_hot": lambda put: xd.prepare.one_hot(put(LABELS)),
    "cluster.silhouette": lambda put: xd.cluster.silhouette(put(X), put(LABELS)),
    "cluster.spanning_tree": lambda put: xd.cluster.spanning_tree(put(X)),
    "cluster.hdbscan": lambda put: xd.cluster.hdbscan(put(X), min_cluster_size=3),
}
for name in ("kmeans", "kmedoids", "farthest_points"):
    CALLS[f"cluster.{name}"] = lambda put, name=name: getattr(xd.cluster, name)(put(X), 3)
for name in ("dbscan", "leaders", "butina"):
    CALLS[f"cluster.{name}"] = lambda put, name=name: getattr(xd.cluster, name)(put(X), radius=0.3)
for name in ("binarize", "discretize", "minmax", "pca", "rank_scale", "zscore"):
    call = getattr(xd.prepare, name)
    CALLS[f"prepare.{name}"] = lambda put, call=call: [
        call(put(X)),
        call.fit(put(X))(put(Y)),
    ]
for name in xd.stats.__all__:
    if inspect.isfunction(call := getattr(xd.stats, name)):
        CALLS.setdefault(f"stats.{name}", lambda put, call=call: [call(put(X)), call(put(LABELS + 1))])


def test_every_public_call_on_arrays_is_listed():
    others = {"config", "custom", "load", "measure", "measures", "read_fps", "save", "unpickle", "write_fps"}
    others |= {"prepare.itemsets", "prepare.term_counts"}
    public = {
        prefix + name
        for prefix, module in {"": xd, "cluster.": xd.cluster, "prepare.": xd.prepare}.items()
        for name in module.__all__
        if name != "plot" and inspect.isfunction(getattr(module, name))
    }
    assert public - others <= set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_every_call_gives_what_it_gives_on_numpy(place, name):
    if name == "cluster.hdbscan":
        pytest.importorskip("sklearn")
    # This engine has nothing to compile, and arrays reach both engines in the same way.
    with xd.config(engine="portable"):
        place.check(CALLS[name](place), CALLS[name](np.asarray))


def test_the_fused_engine_runs(place):
    assert xd.explain(place(X), place(Y), k=2).engine == "cpu"
    place.check(xd.Index(place(Y)).knn(place(X), k=2, engine="fused"), xd.knn(X, Y, k=2))


@pytest.mark.parametrize("call", [xd.cdist, xd.reduce, xd.Index, xd.cluster.spanning_tree])
def test_asking_for_float64_raises(place, call):
    with pytest.raises(ValueError, match=r"dtype='float64' cannot be given.*(jax_enable_x64|to the CPU)"):
        call(place(X), dtype=np.float64)
    with xd.config(dtype="float64"), pytest.raises(ValueError, match="dtype='float64' cannot be given"):
        call(place(X))


def test_an_id_is_never_truncated(place):
    index = xd.Index(place(X[:1]), ids=[2**32 + 5])
    refused = pytest.raises(ValueError, match=r"4294967301, which is beyond int32.*jax_enable_x64")
    with refused if "int64" in place.lacking else contextlib.nullcontext():
        assert int(index.knn(place(X), k=1).ids[0, 0]) == 2**32 + 5


def test_operands_in_two_places_raise(place):
    for x, y in ((place(X), Y), (X, place(Y))):
        with pytest.raises(TypeError, match="convert one so that both are in the same place"):
            xd.cdist(x, y)
    with pytest.raises(TypeError, match="out must be a"):
        xd.cdist(place(X), out=np.empty((12, 12), "float32"))


def test_a_loaded_index_answers_where_its_queries_are(place, tmp_path):
    xd.Index(place(Y)).save(tmp_path / "rows.xpd")
    place.check(xd.load(tmp_path / "rows.xpd").knn(place(X), k=2), xd.knn(X, Y, k=2))


@pytest.mark.parametrize("place", [pytest.param("no_float64", marks=pytest.mark.backend)], indirect=True)
def test_out_is_filled_and_a_borrowed_corpus_is_followed(place):
    out, corpus = place(np.zeros((12, 12), "float32")), place(X.copy())
    assert xd.cdist(place(X), out=out) is out
    place.check(out, xd.cdist(X))
    index = xd.Index(corpus, copy=False)
    corpus[...] = place(Y)
    place.check(index.knn(place(X), k=2), xd.knn(X, Y, k=2))
    place.check(copy.deepcopy(index).rows(), Y)


@pytest.mark.parametrize("place", ["jax"], indirect=True)
def test_jax_shares_its_memory_with_the_host(place):
    x = place(np.ones((2100, 2), "float32"))
    assert hosting.to_host(x).ctypes.data == x.unsafe_buffer_pointer()
    assert xd.Index(x, copy=False)._segments[0].rows.storage.ctypes.data == x.unsafe_buffer_pointer()
    result = xd.cdist(np.asarray(x))
    assert hosting.home_of(x).from_host(result).unsafe_buffer_pointer() == result.ctypes.data


@pytest.mark.parametrize("place", ["jax"], indirect=True)
def test_bfloat16_is_read_as_its_values(place):
    x = place(X).astype(place.xp.bfloat16)
    values = np.asarray(x, np.float32)
    place.check(xd.cdist(x), xd.cdist(values))
    place.check(xd.Index(x).knn(x, k=2), xd.knn(values, values, k=2))
    place.check(xd.stats.median(x), xd.stats.median(values))


def test_tensors_keep_their_gradients_on_the_way_to_the_host_and_back(monkeypatch):
    """The CPU stands in for a device of torch that has no float64."""
    torch = pytest.importorskip("torch")

    def slopes():
        x, w = (torch.tensor(values, requires_grad=True) for values in (X, Y[0]))
        index = xd.Index(torch.tensor(Y), w=w, engine="portable")
        w.detach().add_(1)
        loss = index.knn(x, k=2).values.sum() + xd.paired(x[0], x[1], "haversine", engine="portable")
        return torch.autograd.grad(loss, (x, w))

    expected = slopes()
    monkeypatch.setattr(hosting, "is_instance", lambda *_: False)
    monkeypatch.setattr(hosting, "_dtypes", lambda *_: {"float32", "int64"})
    assert xd.stats.mean(torch.arange(4)).dtype == torch.float32
    torch.testing.assert_close(slopes(), expected, rtol=0, atol=0)
