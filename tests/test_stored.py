"""Pickles that earlier releases made still open, and give the answers that they gave then."""

import pickle

import numpy as np
import pytest
from support.backends import reference_data

import xpdist as xd

USES = {
    "knn": lambda index, rows: index.knn(rows, k=3).values,
    "metric": lambda measure, rows: xd.pdist(rows, measure),
    "call": lambda transform, rows: transform(rows),
    "kneighbors": lambda estimator, rows: estimator.kneighbors(rows)[0],
    "transform": lambda estimator, rows: estimator.transform(rows).toarray(),
    "unpack": lambda bits, _: bits.unpack(),
    "first": lambda result, _: result[0],
}


def stored():
    for path in sorted(reference_data("stored").glob("*.pkl")):
        for name, case in pickle.loads(path.read_bytes()).items():
            yield f"{name} in {path.name}", *case


@pytest.mark.parametrize("use", USES)
def test_stored_objects_give_their_answers(use):
    if use in ("kneighbors", "transform"):
        pytest.importorskip("sklearn")
    cases = [case for case in stored() if case[2] == use]
    assert cases
    for name, pickled, _, rows, expected in cases:
        opened = pickle.loads(pickled)
        for thing in opened, pickle.loads(pickle.dumps(opened)):
            found = USES[use](thing, rows)
            # Processors of different vector widths add in different orders.
            rounding = 8 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(found, expected, rounding, rounding, err_msg=name, strict=True)


def test_every_stored_object_is_tested():
    assert {case[2] for case in stored()} == set(USES)
