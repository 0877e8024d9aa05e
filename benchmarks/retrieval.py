"""The figures of docs/retrieval.md: `python -m benchmarks.retrieval EMBEDDINGS.npy` follows its steps."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import xpdist as xd

QUERIES, TENANTS, K, CANDIDATES = 1000, 100, 10, 100


def step(title, call, repeats=1):
    """Prints the median time of ``call(number)``, and returns its last result."""
    seconds = []
    for number in range(repeats):
        start = time.perf_counter()
        result = call(number)
        seconds.append(time.perf_counter() - start)
    print(f"| {title} | {1000 * statistics.median(seconds):.3g} ms |")
    return result


def share_found(found, expected):
    return np.mean([len(set(own) & set(true)) / K for own, true in zip(found, expected, strict=True)])


def main(embeddings, path):
    queries, rows = embeddings[:QUERIES], embeddings[QUERIES:]
    ids, tenants = np.array([f"doc-{n}" for n in range(len(rows))], object), np.arange(len(rows)) % TENANTS
    true = ids[xd.knn(queries, rows, k=K, metric="cosine", dtype="float64").indices]
    rows = rows.astype("float16")
    index = step("Build", lambda _: xd.Index(rows, "cosine", ids=ids, groups=tenants), 3)

    def update(n):
        index.add(rows[n : n + 1], ids=ids[n : n + 1], groups=tenants[n], replace=True)

    step("Replace one row", update, 1000)
    step("Save", lambda _: index.save(path), 3)
    step("`load`", lambda _: xd.load(path), 5)
    index = step("`load(mmap=True)`", lambda _: xd.load(path, mmap=True), 5)
    step("`warm_up`, for one query at a time", lambda _: index.warm_up(queries[:1], k=K))
    step(
        "One query in a tenant's rows", lambda n: index.knn(queries[n : n + 1], k=K, groups=n % TENANTS), 200
    )
    step("One query in all rows", lambda n: index.knn(queries[n : n + 1], k=K, groups=False), 200)
    exact = step("1,000 queries in all rows", lambda _: index.knn(queries, k=K, groups=False), 3)
    signs, asked = xd.Index(xd.pack_bits(rows > 0), "hamming", ids=ids), xd.pack_bits(queries > 0)
    rough = step("100 candidates for each, by signs", lambda _: signs.knn(asked, k=CANDIDATES).ids, 3)
    best = step("Re-ranking those", lambda _: index.knn(queries, k=K, candidates=rough, groups=False), 3)
    print(
        f"{len(rows):,} rows take {rows.nbytes / 1e6:.0f} MB, and the file {path.stat().st_size / 1e6:.0f} MB"
    )
    for name, found in {"float16": exact.ids, "signs": rough[:, :K], "re-ranked": best.ids}.items():
        print(f"{name}: {share_found(found, true):.2%} of the neighbours of the unrounded rows")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(np.load(sys.argv[1]), Path(folder) / "documents.xpd")
