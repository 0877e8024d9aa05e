"""Euclidean searches of data that defeats estimates, beside a scan that makes none."""

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.cases.search import SIZES
from benchmarks.works import Nearest


@peer("xpdist, unscreened")
def direct_scan(work, bench):
    unscreened = xd.config(plan={"prefilter": None})
    return Contender(unscreened(work.ours(bench).call), compiles=True)


def changed(change):
    return lambda bench, *size: tuple(change(rows.copy()) for rows in data.gaussian(bench, *size))


def with_values(place, value):
    def change(rows):
        rows[place] = value
        return rows

    return changed(change)


def equal_rows(bench, *size):
    x, y = data.gaussian(bench, *size)
    return x, np.repeat(y[:1], len(y), axis=0)


def giant_column(rows):
    rows[:, 0] *= 1e4
    return rows


KINDS = {
    "tight-clusters": ("10 clusters of spread 0.01", lambda *where: data.clusters(*where, 10, 0.01)),
    "sorted-clusters": (
        "100 clusters of spread 0.1, in order",
        lambda *where: data.clusters(*where, 100, 0.1, True),
    ),
    "equal-rows": ("A corpus of equal rows", equal_rows),
    "giant-row": ("One row of 1e6", with_values(7, 1e6)),
    "giant-column": ("One column 10,000 times the others", changed(giant_column)),
    "offset": ("An offset of 1,000", changed(lambda rows: rows + 1000)),
    "tiny-scale": ("A scale of 1e-25", changed(lambda rows: rows * 1e-25)),
    "huge-scale": ("A scale of 1e25", changed(lambda rows: rows * 1e25)),
    "nan-rows": ("NaN in one row of 100", with_values(np.s_[5::100, 3], np.nan)),
    "infinite-rows": ("Infinity in one row of 100", with_values(np.s_[5::100, 3], np.inf)),
}

CASES = [
    Case(
        f"hard/{name}",
        f"{title}: {n:,} in {m:,} × 128, k=10",
        lambda bench, rows=rows, size=(n, m, 128): Nearest(*rows(bench, *size)),
        (direct_scan,),
        1 / 1.3,
        on=on,
    )
    for on, (n, m) in SIZES.items()
    for name, (title, rows) in KINDS.items()
]
