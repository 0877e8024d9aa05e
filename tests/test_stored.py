"""Pickles name nothing private, and those of earlier releases still give the answers they gave then."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.backends import reference_data

import xpdist as xd

ROWS = np.random.default_rng(0).random((8, 2)).round(2)
TABLE = np.array([(1.5, "a", 2), (2, "b", 1), (4, "a", 3), (8, "c", 1)], "f8,U1,i8")
SETS = ROWS > 0.4

USES = {
    "knn": lambda index, rows: index.knn(rows, k=3).values,
    "metric": lambda measure, rows: xd.pdist(rows, measure),
    "call": lambda transform, rows: transform(rows),
    "kneighbors": lambda estimator, rows: estimator.kneighbors(rows)[0],
    "transform": lambda estimator, rows: estimator.transform(rows).toarray(),
    "unpack": lambda bits, _: bits.unpack(),
    "first": lambda result, _: result[0],
}


def estimator(name):
    pytest.importorskip("sklearn")
    import xpdist.sklearn

    return getattr(xpdist.sklearn, name)()


def with_a_missing_name():
    return pytest.importorskip("pandas").DataFrame(ROWS, columns=["a", np.nan])


def squared(xp, a, b):
    return (a - b) ** 2


def gower():
    return xd.Gower(ordinal={"f2": [1, 2, 3]}, ranges={"f0": (0, 10)})


# Each has a function that makes the object, then its use and the rows for that.
USED = {
    **{name: (lambda name=name: xd.measure(name), "metric", ROWS) for name in xd.measures()},
    "minkowski": (lambda: xd.measure("minkowski", p=3, w=[1, 2]), "metric", ROWS),
    "fitted mahalanobis": (lambda: xd.measure("mahalanobis").fit(ROWS), "metric", ROWS),
    "fitted gower": (lambda: gower().fit(TABLE), "metric", TABLE),
    "custom": (lambda: xd.custom(squared), "metric", ROWS),
    "index": (lambda: xd.Index(ROWS, "seuclidean"), "knn", ROWS),
    "index of bits": (lambda: xd.Index(xd.pack_bits(SETS)), "knn", SETS),
    "index of a table": (lambda: xd.Index(TABLE, gower()), "knn", TABLE),
    "index of a frame": (lambda: xd.Index(with_a_missing_name()), "knn", ROWS),
    "bits": (lambda: xd.pack_bits(SETS), "unpack", None),
    "neighbours": (lambda: xd.knn(ROWS, k=2), "first", None),
    "matches": (lambda: xd.within(ROWS, radius=0.5), "first", None),
    "contingency": (lambda: xd.contingency(SETS, SETS), "first", None),
    "five numbers": (lambda: xd.stats.five_number(ROWS), "first", None),
    **{
        name: (lambda name=name: getattr(xd.prepare, name).fit(ROWS), "call", ROWS)
        for name in ("binarize", "discretize", "minmax", "pca", "rank_scale", "zscore")
    },
    "one_hot": (lambda: xd.prepare.one_hot.fit(SETS), "call", SETS),
    "NearestNeighbors": (lambda: estimator("NearestNeighbors").fit(ROWS), "kneighbors", ROWS),
    **{
        name: (lambda name=name: estimator(name).fit(ROWS), "transform", ROWS)
        for name in ("KNeighborsTransformer", "RadiusNeighborsTransformer")
    },
}
PRINTED = {
    "check_metric": lambda: xd.check_metric(xd.cdist(ROWS)),
    "describe": lambda: xd.describe(TABLE),
    "explain": lambda: xd.explain(ROWS, k=2),
    "measures": xd.measures,
    "term_counts": lambda: xd.prepare.term_counts.fit(["a b", "b c"]),
    "unfitted estimator": lambda: estimator("NearestNeighbors"),
}
MAKERS = PRINTED | {name: make for name, (make, _, _) in USED.items()}
COPIERS = [copy.copy, copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


def stored(source):
    """The cases of each file, which maps a name to a pickle, its use, the rows for that and the answer."""
    folder = reference_data("stored") if source == "reference" else Path(__file__).parent / "stored"
    for path in sorted(folder.glob("*.pkl")):
        for name, case in pickle.loads(path.read_bytes()).items():
            yield f"{name} in {path.name}", *case


@pytest.mark.parametrize("source", ["reference", "tests"])
@pytest.mark.parametrize("use", USES)
def test_stored_objects_give_their_answers(use, source):
    if use in ("kneighbors", "transform"):
        pytest.importorskip("sklearn")
    cases = [case for case in stored(source) if case[2] == use]
    assert cases
    for name, pickled, _, rows, expected in cases:
        opened = pickle.loads(pickled)
        for thing in opened, pickle.loads(pickle.dumps(opened)):
            found = USES[use](thing, rows)
            # Processors of different vector widths add in different orders.
            rounding = 8 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(found, expected, rounding, rounding, err_msg=name, strict=True)


@pytest.mark.parametrize("source", ["reference", "tests"])
def test_a_pickle_imports_what_it_needs(source):
    pickled = next(case[1] for case in stored(source) if case[0].startswith("zscore"))
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", code], input=pickled, check=True)
    assert {case[2] for case in stored(source)} == set(USES)


@pytest.mark.parametrize("name", MAKERS)
def test_a_pickle_names_one_public_function(name):
    # In protocol 3 each global has its module and name in one opcode.
    opcodes = pickletools.genops(pickle.dumps(MAKERS[name](), 3))
    named = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    assert {each for each in named if each.startswith("xpdist")} == {"xpdist unpickle"}


@pytest.mark.parametrize("name", USED)
def test_copies_give_the_same_answers(name):
    make, use, rows = USED[name]
    thing = make()
    for twin in (copier(thing) for copier in COPIERS):
        assert type(twin) is type(thing)
        np.testing.assert_array_equal(USES[use](twin, rows), USES[use](thing, rows))


@pytest.mark.parametrize("name", PRINTED)
def test_copies_print_the_same(name):
    thing = PRINTED[name]()
    assert all(str(copier(thing)) == str(thing) for copier in COPIERS)


def test_a_pickle_from_a_later_release_is_refused():
    current = pickle.dumps(xd.measure("cosine"), 0)
    with pytest.raises(ValueError, match=r"format version 99.*upgrade xpdist"):
        pickle.loads(current.replace(b"(I2\n", b"(I99\n"))


class OwnIndex(xd.Index):
    pass


def test_a_subclass_keeps_its_class():
    assert type(pickle.loads(pickle.dumps(OwnIndex(ROWS)))) is OwnIndex


def test_dask_tells_measures_apart_and_sends_lambdas():
    tokenize, cloudpickle = pytest.importorskip("dask.base").tokenize, pytest.importorskip("cloudpickle")
    makers = [lambda: xd.measure("minkowski", p=1), lambda: xd.measure("minkowski", p=3), gower, xd.Gower]
    assert len({tokenize(make()) for make in makers * 2}) == len(makers)
    sent = pickle.loads(cloudpickle.dumps(xd.custom(lambda xp, a, b: xp.abs(a - b))))
    np.testing.assert_allclose(xd.pdist(ROWS, sent), xd.pdist(ROWS, "manhattan"))


def test_a_minkowski_measure_of_the_first_release_knows_its_properties():
    old = b"\x80\x02cxpdist._measures.minkowski\nMinkowski\n)\x81}(X\x01\0\0\0wNX\x01\0\0\0pK\x01ub."
    assert pickle.loads(old).info == xd.measure("minkowski", p=1).info
    rows = pytest.importorskip("scipy.sparse").csr_array(ROWS)
    np.testing.assert_allclose(xd.cdist(rows, rows, pickle.loads(old)), xd.cdist(ROWS, ROWS, "manhattan"))
