"""Every call and measure on odd shapes, dtypes and strides. `--rank` lists the results, worst first."""

import numpy as np

import xpdist as xd
from benchmarks import calls, data
from benchmarks.case import Case
from benchmarks.cases import measures
from benchmarks.peers.families import peers_of
from benchmarks.works import Matrix, Nearest, Within

DOMAINS = {
    **dict.fromkeys(("braycurtis", "ruzicka"), np.abs),
    **dict.fromkeys(("hamming", "hamming_count"), np.round),
    "jensenshannon": measures.proportions,
    "nan_euclidean": measures.with_gaps,
    "haversine": measures.places,
}
FORMS = {
    "float32": lambda rows: rows,
    "float64": lambda rows: rows.astype(np.float64),
    "float16": lambda rows: rows.astype(np.float16),
    "int64": lambda rows: (4 * rows).astype(np.int64),
    "uint8": lambda rows: (128 + 20 * rows).astype(np.uint8),
    "bool": measures.sets,
    "bits": lambda rows: xd.pack_bits(measures.sets(rows)),
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(rows, 2, axis=-1)[..., ::2],
    "torch": lambda rows: rows,
}


def hits(count):
    """A search within the radius that holds about `count` rows for each query."""

    def build(*operands, **keywords):
        work = Within(*operands, **keywords)
        work.radius = float(np.nanquantile(work.eligible, min(count / len(work.corpus), 0.5)))
        return work

    return build


WORKS = {
    "cdist": Matrix,
    "similarity": calls.Similarities,
    "pdist": calls.Condensed,
    "paired": calls.Paired,
    "to-square": calls.ToSquare,
    "to-condensed": calls.ToCondensed,
    "pack_bits": calls.Packing,
    "knn": Nearest,
    "knn-similarity": calls.MostSimilar,
    "knn-mask": calls.Masked,
    "knn-exclude": calls.Excluding,
    "within": hits(30),
    "index-add": calls.Growing,
    "grouped-cdist": calls.Grouped,
    "batched-cdist": calls.BatchedMatrix,
    "batched-knn": calls.BatchedNearest,
}


def case(call, metric, shape, forms, *, batches=0, on="cpu", topic="sweep", **settings):
    """`shape` is (n, m, features), with no m for rows among themselves. `forms` names some `FORMS`."""
    (n, m, width), forms = shape, forms.split()
    params = {"p": settings.pop("p")} if "p" in settings else {}

    def rows(drawn):
        drawn = DOMAINS.get(metric, np.asarray)(drawn)
        drawn = drawn.reshape(batches, -1, width) if batches else drawn
        for form in forms:
            drawn = FORMS[form](drawn)
        return drawn

    def build(bench):
        x, y = (
            count and rows(data.normal(bench.rows(count) * (batches or 1), width, "float32", seed))
            for seed, count in enumerate((n, m))
        )
        return WORKS[call](x, y, metric, params=params, tensors="torch" in forms, **settings)

    sizes = [size for size in (batches, n, m, width) if size]
    notes = [key if value is True else f"{key}={value}" for key, value in (params | settings).items()]
    name = "-".join([call, metric, "x".join(map(str, sizes)), *forms, *notes]).replace("=", "")
    title = ", ".join([f"`{call}`", metric, " × ".join(f"{size:,}" for size in sizes), *forms, *notes])
    peers = peers_of(call, metric, on=on, queries=n, width=width, dtype=forms[0])
    return Case(f"{topic}/{name}", title, build, peers, on=on, by_size=True)


MATRICES = [
    case("cdist", "euclidean", (10, 13, 5), "float64"),
    case("cdist", "euclidean", (17, 23, 9), "torch"),
    case("cdist", "euclidean", (101, 97, 31), "float64"),
    case("cdist", "euclidean", (301, 257, 67), "torch"),
    case("cdist", "euclidean", (3001, 2503, 2), "float64"),
    case("cdist", "euclidean", (1_000_000, 7, 3), "float32"),
    case("cdist", "euclidean", (1, 300_007, 50), "float32"),
    case("cdist", "euclidean", (50_021, 19, 100), "float64 fortran"),
    case("cdist", "euclidean", (411, 389, 4096), "float32"),
    case("cdist", "euclidean", (1201, 907, 784), "uint8"),
    case("cdist", "euclidean", (2111, None, 45), "float64"),
    case("cdist", "sqeuclidean", (13, 100_003, 24), "strided"),
    case("cdist", "manhattan", (211, 199, 11), "int64"),
    case("cdist", "manhattan", (5, 200_003, 17), "int64"),
    case("cdist", "manhattan", (1013, None, 300), "torch"),
    case("cdist", "chebyshev", (907, 1103, 6), "float64 fortran"),
    case("cdist", "minkowski", (409, 503, 21), "float64", p=2.5),
    case("cdist", "cosine", (37, 41, 1536), "float32"),
    case("cdist", "cosine", (2, 40_009, 385), "float32"),
    case("cdist", "correlation", (503, None, 2001), "float64"),
    case("cdist", "seuclidean", (331, 293, 13), "float64"),
    case("cdist", "mahalanobis", (223, 181, 7), "float64"),
    case("cdist", "canberra", (601, 557, 35), "float64"),
    case("cdist", "braycurtis", (149, None, 1001), "int64"),
    case("cdist", "ruzicka", (701, 809, 57), "float32"),
    case("cdist", "jensenshannon", (307, 283, 20), "float64"),
    case("cdist", "nan_euclidean", (1009, 811, 14), "float64"),
    case("cdist", "haversine", (23, 50_021, 2), "float64"),
    case("cdist", "gower", (809, 701, 9), "float64"),
    case("cdist", "hamming", (701, 613, 29), "uint8"),
    case("cdist", "jaccard", (53, 47, 166), "bool"),
    case("cdist", "dice", (3, 50_021, 881), "bool"),
    case("cdist", "rogerstanimoto", (1103, 1009, 19), "bool"),
    case("cdist", "russellrao", (401, None, 4096), "bool"),
    case("cdist", "tversky", (1511, 1301, 1021), "bits"),
    case("cdist", "tanimoto", (1, 100_003, 1024), "bits"),
    case("cdist", "cosine", (20_011, 2, 100), "float32"),
    case("cdist", "euclidean", (20, 50_021, 400), "float32"),
    case("similarity", "cosine", (1801, 2203, 96), "torch"),
    case("similarity", "cosine", (997, None, 1025), "float16"),
    case("similarity", "dot", (709, 1301, 200), "float64"),
    case("grouped-cdist", "euclidean", (50_021, 70_001, 24), "float64", groups=701),
    case("batched-cdist", "euclidean", (21, 17, 3), "torch", batches=4099),
    case("batched-cdist", "euclidean", (197, None, 64), "torch", batches=31),
    case("batched-cdist", "manhattan", (100, 37, 4), "float64 torch", batches=7),
]

OTHER_CALLS = [
    case("pdist", "euclidean", (30, None, 4), "float64"),
    case("pdist", "euclidean", (5003, None, 3), "float64"),
    case("pdist", "manhattan", (61, None, 4001), "torch"),
    case("pdist", "cosine", (1499, None, 50), "float64 strided"),
    case("pdist", "sokalsneath", (907, None, 77), "bool"),
    case("pdist", "yule", (151, None, 33), "bool"),
    case("paired", "euclidean", (1_000_000, 1_000_000, 3), "float32"),
    case("paired", "euclidean", (257, 257, 129), "torch"),
    case("paired", "cosine", (20_011, 20_011, 300), "float32"),
    case("paired", "manhattan", (100_003, 100_003, 22), "float64 fortran"),
    case("to-square", "euclidean", (150, None, 2), "float64"),
    case("to-square", "euclidean", (4001, None, 2), "float64"),
    case("to-square", "euclidean", (1201, None, 2), "torch"),
    case("to-condensed", "euclidean", (3001, None, 2), "float64"),
    case("pack_bits", "tanimoto", (50_021, None, 1021), "bool"),
    case("pack_bits", "tanimoto", (20_011, None, 166), "uint8"),
]

SEARCHES = [
    case("knn", "euclidean", (10, 100, 8), "float32", k=3),
    case("knn", "euclidean", (1, 1009, 33), "float32", k=5, indexed=True),
    case("knn", "euclidean", (63, 511, 17), "torch", k=7),
    case("knn", "euclidean", (997, 100_003, 3), "float32", k=8),
    case("knn", "euclidean", (20_011, None, 2), "float64", k=5),
    case("knn", "euclidean", (2003, 30_011, 9), "float64", k=15),
    case("knn", "euclidean", (300_007, 61, 20), "float32", k=1),
    case("knn", "euclidean", (7, 1_000_000, 16), "float32", k=20),
    case("knn", "euclidean", (101, 3001, 4096), "float32", k=3),
    case("knn", "euclidean", (3023, 23, 4005), "float32", k=12),
    case("knn", "cosine", (35, 132_791, 24), "float32", k=10),
    case("knn", "euclidean", (307, 10_007, 784), "uint8", k=5),
    case("knn", "euclidean", (211, 50_021, 41), "float64 fortran", k=10),
    case("knn", "euclidean", (1501, None, 30), "float32", k=90),
    case("knn", "euclidean", (503, 701, 48), "float32", k=701),
    case("knn", "manhattan", (151, 20_011, 27), "int64", k=4),
    case("knn", "hamming_count", (307, 100_003, 256), "bits", k=10),
    case("knn-similarity", "cosine", (3, 5003, 384), "float32", k=5, indexed=True),
    case("knn-similarity", "cosine", (1009, 20_011, 100), "torch", k=50),
    case("knn-similarity", "cosine", (5003, None, 65), "float32", k=200),
    case("knn-similarity", "dot", (2003, 9001, 40), "float32", k=25),
    case("knn-mask", "euclidean", (257, 40_009, 72), "float32"),
    case("knn-exclude", "cosine", (1021, 1021, 120), "torch", k=4),
    case("batched-knn", "euclidean", (1021, None, 3), "torch", batches=17, k=20),
    case("within", "euclidean", (503, 60_013, 5), "float32"),
    case("within", "euclidean", (54_331, 17, 329), "float32"),
    case("within", "cosine", (59, 2003, 200), "float32", indexed=True),
    case("index-add", "euclidean", (11, 100_003, 56), "float32", parts=1),
    case("index-add", "euclidean", (1, 20_011, 90), "float32", parts=100),
]


def on_gpu(*arguments, **settings):
    return case(*arguments, on="gpu", **settings)


ON_GPU = [
    on_gpu("cdist", "euclidean", (17, 23, 9), "float32"),
    on_gpu("cdist", "euclidean", (1201, 907, 67), "float32"),
    on_gpu("cdist", "euclidean", (20_011, 17_003, 3), "float32"),
    on_gpu("cdist", "euclidean", (1_000_000, 19, 21), "float32"),
    on_gpu("cdist", "euclidean", (1, 300_007, 101), "float32"),
    on_gpu("cdist", "euclidean", (3001, 2503, 4096), "float32"),
    on_gpu("cdist", "euclidean", (9001, None, 201), "fortran"),
    on_gpu("cdist", "euclidean", (7001, 5003, 783), "uint8"),
    on_gpu("cdist", "euclidean", (7001, 5003, 101), "float64"),
    on_gpu("cdist", "manhattan", (5003, 3001, 45), "float32"),
    on_gpu("similarity", "cosine", (11_003, 9001, 385), "float32"),
    on_gpu("batched-cdist", "euclidean", (21, 17, 3), "float32", batches=20_011),
    on_gpu("batched-cdist", "euclidean", (577, None, 67), "float32", batches=63),
    on_gpu("pdist", "euclidean", (7001, None, 45), "float32"),
    on_gpu("paired", "euclidean", (1_000_000, 1_000_000, 3), "float32"),
    on_gpu("paired", "cosine", (50_021, 50_021, 385), "float32"),
    on_gpu("to-square", "euclidean", (5003, None, 3), "float32"),
    on_gpu("knn", "euclidean", (63, 2003, 67), "float32", k=7),
    on_gpu("knn", "euclidean", (30_011, None, 3), "float32", k=7),
    on_gpu("knn", "euclidean", (300_007, 61, 67), "float32", k=1),
    on_gpu("knn", "euclidean", (7, 1_000_000, 21), "float32", k=20),
    on_gpu("knn-similarity", "cosine", (3001, 50_021, 385), "float32", k=50),
    on_gpu("knn-similarity", "cosine", (3, 50_021, 385), "float32", k=7, indexed=True),
    on_gpu("knn-exclude", "cosine", (4099, 4099, 385), "float32", k=7),
    on_gpu("batched-knn", "euclidean", (2039, None, 3), "float32", batches=31, k=20),
]

CASES = [*MATRICES, *OTHER_CALLS, *SEARCHES, *ON_GPU]
