"""One thing of each kind that can be saved, with a use of it.

`python -m support.saved` in tests/ writes those that tests/stored lacks for the current format version.
"""

import datetime as dt
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import xpdist as xd
from xpdist._file.archive import VERSION

STORED = Path(__file__).parents[1] / "stored"

# Stored files hold these rows, so they come from arithmetic and not from a generator that may change.
MANY = ((7919 * np.arange(1100 * 8)) ** 2 % 99991).reshape(-1, 8) / 1024
ROWS, NAMES = MANY[:12, :3], [f"row {number}" for number in range(12)]
SETS = MANY[:12, :].repeat(2, axis=1)[:, :13] > 40
TABLE = np.array(
    [(1.5, "a", 2, "2020-01-01", 7), (2, "b", 1, "2021-03-04", 8), (np.nan, "a", 3, "NaT", 9)] * 2,
    [("size", "f8"), ("kind", "U1"), ("grade", "i8"), ("day", "M8[D]"), ("secret", "i8")],
)
TEXTS = ["a b", "b c c"]


class Saved(NamedTuple):
    make: Callable[[], Any]
    use: Callable[[Any], Any]
    """Gives some floats, and what must be exactly the same."""
    needs: str = "numpy"


def searched(queries, convert=lambda rows: rows, **arguments):
    def use(index):
        found = index.knn(convert(queries), k=3, pad=True, **arguments)
        return found.values.tolist(), [found.ids.tolist(), len(index)]

    return use


def applied(rows):
    return lambda transform: (transform(rows).tolist(), None)


def compared(rows):
    return lambda measure: (xd.pdist(rows, measure).tolist(), None)


def changed(rows, metric=None, **arguments):
    index = xd.Index(rows, metric, **arguments)
    index.remove(index.ids[1])
    return index


def calibrated():
    """A row's three copies are in the first cell that it probes, wherever the centres come to lie."""
    index = xd.Index(MANY[:350].repeat(3, axis=0).astype("int8"), plan={"partition": True})
    index.calibrate(MANY[:120] + 1, k=3, recall=0.8)
    return index


def gower():
    return xd.Gower(
        ordinal={"grade": [1, 2, 3]}, ranges={"size": (0, 9)}, weights={"kind": 2}, ignore="secret"
    )


def sparse():
    from scipy.sparse import csr_array

    return csr_array(ROWS * (ROWS > 30))


def bfloat16(rows):
    import torch

    return torch.tensor(rows).bfloat16()


KINDS = {
    "dense": Saved(
        lambda: changed(ROWS, "minkowski", p=3, w=[1, 2, 3], ids=NAMES, groups=["é", "b", None] * 4),
        searched(ROWS[:2], groups=["é", "b"]),
    ),
    "coded": Saved(
        lambda: xd.Index(MANY.astype("float16"), "cosine"), searched(MANY[:2] + 1, plan={"prefilter": "int8"})
    ),
    "calibrated": Saved(
        calibrated,
        searched(MANY[200:230].astype("int8"), recall=0.8, plan={"partition": True, "prefilter": "int8"}),
    ),
    "bfloat16": Saved(
        lambda: changed(bfloat16(ROWS), ids=np.arange(12) * 2**40), searched(ROWS[:2] + 1, bfloat16), "torch"
    ),
    "bits": Saved(
        lambda: changed(xd.pack_bits(SETS), groups=[7, dt.date(2020, 1, 1)] * 6), searched(SETS[:2], groups=7)
    ),
    "sparse": Saved(lambda: changed(sparse(), "cosine"), searched(ROWS[:2]), "scipy"),
    "table": Saved(lambda: changed(TABLE, gower()), searched(TABLE[:2])),
    "gower": Saved(lambda: gower().fit(TABLE), compared(TABLE[:3])),
    "mahalanobis": Saved(lambda: xd.measure("mahalanobis").fit(ROWS), compared(ROWS[:3])),
    **{
        name: Saved(lambda name=name: getattr(xd.prepare, name).fit(ROWS), applied(ROWS[:2] + 1))
        for name in ("binarize", "discretize", "pca", "rank_scale", "zscore")
    },
    "one_hot": Saved(
        lambda: xd.prepare.one_hot.fit(TABLE[["kind"]]), lambda fitted: ([], repr(fitted.labels))
    ),
    "term_counts": Saved(lambda: xd.prepare.term_counts.fit(TEXTS), lambda fitted: ([], fitted.labels)),
}


def kind(name):
    pytest.importorskip(KINDS[name].needs)
    return KINDS[name]


if __name__ == "__main__":
    folder = STORED / f"format-{VERSION}"
    folder.mkdir(exist_ok=True)
    for name, (make, use, _) in KINDS.items():
        if not (path := folder / f"{name}.xpd").exists():
            xd.save(thing := make(), path)
            answers = json.loads(known.read_text()) if (known := folder / "answers.json").exists() else {}
            known.write_text(json.dumps(answers | {name: use(thing)}) + "\n")
