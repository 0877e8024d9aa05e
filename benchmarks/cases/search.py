"""Searches of generated rows."""

import dataclasses

import numpy as np

from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.peers.families import peers_of
from benchmarks.works import Nearest, Within

SIZES = {"cpu": (1000, 200_000), "gpu": (10_000, 1_000_000)}


def nearest(name, metric, width, target, k=10, on="cpu", charted=False):
    n, m = SIZES[on]
    return Case(
        f"search/{name}",
        f"{metric.capitalize()} search, {n:,} in {m:,} × {width}, k={k:,}",
        lambda bench: Nearest(*data.gaussian(bench, n, m, width), metric, k=k),
        peers_of("knn", metric, on=on, queries=n, width=width),
        target,
        on=on,
        charted=charted,
    )


def tanimoto(on, target):
    n, m = SIZES[on]
    return Case(
        "search/tanimoto",
        f"Tanimoto search, {n:,} in {m:,} × 2,048 bits, k=10",
        lambda bench: Nearest(*data.bits(bench, n, m), "tanimoto"),
        peers_of("knn", "tanimoto", on=on, queries=n, width=2048),
        target,
        on=on,
        charted=True,
    )


def one_query(on, width, target):
    return Case(
        "search/one-query",
        f"One query on an Index of 1,000,000 × {width}, k=10",
        lambda bench: Nearest(*data.gaussian(bench, 1, 1_000_000, width), indexed=True),
        peers_of("knn", "euclidean", on=on, queries=1, width=width),
        target,
        on=on,
        charted=True,
    )


def within(bench, metric, share):
    """With the radius that holds that share of all pairs."""
    work = Within(*data.gaussian(bench, *SIZES["cpu"], 128), metric)
    work.radius = float(np.quantile(work.truth, share))
    return work


@peer("xpdist, a tenth ten times")
def in_tenths(work, bench):
    search = dataclasses.replace(work, y=work.y[: max(len(work.y) // 10, work.k)]).ours(bench).call
    return Contender(lambda: [search() for _ in range(10)], read=None, compiles=True)


def tenfold(on, n, m):
    return Case(
        "search/tenfold-corpus",
        f"Euclidean search, {n:,} in {m:,} × 128, k=10",
        lambda bench: Nearest(*data.gaussian(bench, n, m, 128)),
        (in_tenths,),
        0.9,
        on=on,
        scratch=True,
    )


CASES = [
    nearest("euclidean-d128", "euclidean", 128, 3.5, charted=True),
    nearest("euclidean-d768", "euclidean", 768, 3.5),
    nearest("cosine-d128", "cosine", 128, 3.5),
    nearest("cosine-d768", "cosine", 768, 3.5, charted=True),
    nearest("manhattan", "manhattan", 128, 6, charted=True),
    tanimoto("cpu", 4),
    one_query("cpu", 128, 2.5),
    *(nearest(f"k{k}", "euclidean", 128, 2, k=k) for k in (1, 100, 1000, 10_000)),
    *(
        Case(
            f"search/radius-{metric}",
            f"{metric.capitalize()} radius search, 1,000 in 200,000 × 128, 100 hits a query",
            lambda bench, metric=metric: within(bench, metric, 100 / 200_000),
            peers_of("within", metric, on="cpu", queries=1000, width=128),
            2,
        )
        for metric in ("euclidean", "cosine")
    ),
    Case(
        "search/self",
        "Euclidean search of 20,000 × 128 among themselves, k=10",
        lambda bench: Nearest(data.gaussian(bench, 1, 20_000, 128)[1], None),
        peers_of("knn", "euclidean", on="cpu", queries=20_000, width=128),
        2,
    ),
    tenfold("cpu", 1000, 2_000_000),
    nearest("euclidean-d128", "euclidean", 128, 2.5, on="gpu", charted=True),
    nearest("cosine-d128", "cosine", 128, 2.5, on="gpu"),
    nearest("euclidean-d768", "euclidean", 768, 6, on="gpu"),
    nearest("cosine-d768", "cosine", 768, 6, on="gpu", charted=True),
    nearest("euclidean-d3", "euclidean", 3, 2, on="gpu"),
    nearest("manhattan", "manhattan", 128, 3.5, on="gpu", charted=True),
    tanimoto("gpu", 9),
    one_query("gpu", 768, 1.5),
    *(nearest(f"k{k}", "euclidean", 128, 2, k=k, on="gpu") for k in (1, 100, 1000, 10_000)),
    tenfold("gpu", 10_000, 10_000_000),
]
