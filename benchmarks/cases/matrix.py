"""Distance matrices."""

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case
from benchmarks.peers.families import peers_of
from benchmarks.works import Gradient, Matrix

CPU_ROWS, GPU_ROWS = 4000, 16384


def peers(metric, on, width, dtype="float32"):
    rows = CPU_ROWS if on == "cpu" else GPU_ROWS
    return peers_of("cdist", metric, on=on, queries=rows, width=width, dtype=dtype)


def on_cpu(name, title, metric, target, dtype="float32", charted=False, **params):
    def build(bench):
        return Matrix(*data.gaussian(bench, CPU_ROWS, CPU_ROWS, 128, dtype), metric, params=params)

    title = f"{title}, 4,000² × 128, {dtype}"
    return Case(f"matrix/{name}", title, build, peers(metric, "cpu", 128, dtype), target, charted=charted)


def on_gpu(metric, width, target):
    return Case(
        f"matrix/{metric}-d{width}",
        f"{metric.capitalize()} matrix, 16,384² × {width:,}",
        lambda bench: Matrix(*data.gaussian(bench, GPU_ROWS, GPU_ROWS, width), metric),
        peers(metric, "gpu", width),
        target,
        on="gpu",
        charted=width == 128,
    )


def gower(bench, rows, missing, fitted=False):
    tables, measure = data.mixed(bench, rows, rows, missing), xd.Gower(nominal=data.NOMINAL_COLUMNS)
    return Matrix(*tables, measure.fit(np.concatenate(tables)) if fitted else measure)


CASES = [
    on_cpu("manhattan", "Manhattan matrix", "manhattan", 3, charted=True),
    on_cpu("manhattan-float64", "Manhattan matrix", "manhattan", 6, "float64"),
    on_cpu("chebyshev", "Chebyshev matrix", "chebyshev", 12),
    on_cpu("minkowski-3", "Minkowski matrix with p=3", "minkowski", 100, charted=True, p=3),
    on_cpu("minkowski-1.7", "Minkowski matrix with p=1.7", "minkowski", 12, p=1.7),
    on_cpu("euclidean", "Euclidean matrix", "euclidean", 1, charted=True),
    on_cpu("euclidean-float64", "Euclidean matrix", "euclidean", 2.5, "float64"),
    on_cpu("cosine", "Cosine matrix", "cosine", 2.5, charted=True),
    on_cpu("cosine-float64", "Cosine matrix", "cosine", 2, "float64"),
    Case(
        "matrix/tanimoto",
        "Tanimoto matrix, 4,000² × 2,048 bits",
        lambda bench: Matrix(*data.bits(bench, CPU_ROWS, CPU_ROWS), "tanimoto"),
        peers("tanimoto", "cpu", 2048),
        2,
        charted=True,
    ),
    Case(
        "matrix/gower",
        "Gower matrix, 4,000² × (10 numeric + 10 nominal)",
        lambda bench: gower(bench, CPU_ROWS, missing=0),
        peers("gower", "cpu", 20),
        40,
        charted=True,
    ),
    on_gpu("manhattan", 128, 5.5),
    on_gpu("euclidean", 128, 3),
    on_gpu("euclidean", 768, 3.5),
    on_gpu("euclidean", 1536, 3.5),
    on_gpu("euclidean", 3072, 3.5),
    Case(
        "matrix/euclidean-clusters",
        "Euclidean matrix, 16,384² × 768, in 100 tight clusters",
        lambda bench: Matrix(*data.clusters(bench, GPU_ROWS, GPU_ROWS, 768, 100, 0.01)),
        peers("euclidean", "gpu", 768),
        2,
        on="gpu",
    ),
    on_gpu("cosine", 128, 2),
    on_gpu("cosine", 768, 3),
    Case(
        "matrix/tanimoto",
        "Tanimoto matrix, 16,384² × 2,048 bits",
        lambda bench: Matrix(*data.bits(bench, GPU_ROWS, GPU_ROWS), "tanimoto"),
        peers("tanimoto", "gpu", 2048),
        3,
        on="gpu",
        charted=True,
    ),
    Case(
        "matrix/gower",
        "Gower matrix, 16,384² × (10 numeric + 10 nominal), 5% missing",
        lambda bench: gower(bench, GPU_ROWS, missing=0.05),
        peers("gower", "gpu", 20),
        4.5,
        on="gpu",
        charted=True,
    ),
    Case(
        "matrix/gower-fitted",
        "The same with its ranges fitted beforehand, as the peer's are",
        lambda bench: gower(bench, GPU_ROWS, missing=0.05, fitted=True),
        peers("gower", "gpu", 20),
        4.5,
        on="gpu",
    ),
    Case(
        "matrix/manhattan-gradient",
        "Manhattan forward and backward, 4,096² × 128",
        lambda bench: Gradient(*data.gaussian(bench, 4096, 4096, 128), "manhattan"),
        peers_of("gradient", "manhattan", on="gpu", queries=4096, width=128),
        6,
        on="gpu",
        charted=True,
    ),
]
