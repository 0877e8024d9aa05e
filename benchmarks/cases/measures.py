"""The further measures, the user's own, and reading fingerprints."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Work, peer
from benchmarks.peers.families import peers_of
from benchmarks.works import Matrix, Nearest

ROWS, WIDTH = 2000, 128


def real(rows):
    return rows


def sets(rows):
    return rows > 0.5


def with_gaps(rows):
    return np.where(np.abs(rows) < 0.06, np.nan, rows)


def places(rows):
    return np.tanh(rows) * np.float32([1.5, 3])


def proportions(rows):
    return np.abs(rows) / np.abs(rows).sum(axis=1, keepdims=True)


def matrix(metric, change, rows=ROWS, width=WIDTH, dtype="float32"):
    def build(bench):
        return Matrix(*map(change, data.gaussian(bench, rows, rows, width)), metric)

    peers = peers_of("cdist", metric, on="cpu", queries=rows, width=width, dtype=dtype)
    return Case(f"measures/{metric}", f"`{metric}` matrix, {rows:,}² × {width}", build, peers, 2)


MATRICES = [
    *(matrix(name, sets) for name in ("dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule")),
    matrix("hamming", lambda rows: np.round(rows).astype(np.int64), dtype="int64"),
    matrix("correlation", real),
    matrix("seuclidean", real),
    matrix("mahalanobis", real, rows=1000, width=64),
    matrix("canberra", real),
    matrix("braycurtis", np.abs),
    matrix("ruzicka", np.abs),
    matrix("jensenshannon", proportions, rows=1000),
    matrix("nan_euclidean", with_gaps),
    matrix("haversine", places, width=2),
]

REWRITTEN = {
    "manhattan": xd.custom(lambda xp, a, b: xp.abs(a - b)),
    "euclidean": xd.custom(lambda xp, a, b: (a - b) ** 2, lambda xp, total: xp.sqrt(total)),
}


class Rewritten:
    """Runs the custom form of its metric, and is judged as the built-in one."""

    def ours(self, bench):
        return super(Rewritten, dataclasses.replace(self, metric=REWRITTEN[self.metric])).ours(bench)


class RewrittenMatrix(Rewritten, Matrix):
    pass


class RewrittenNearest(Rewritten, Nearest):
    pass


@peer("xpdist, built in")
def built_in(work, bench):
    return super(Rewritten, work).ours(bench)


CUSTOM = [
    Case(
        f"custom/{metric}-{name}",
        f"`xd.custom` as {metric.capitalize()}: {name}, {n:,} × {m:,} × {WIDTH}",
        lambda bench, work=work, size=(n, m, WIDTH), metric=metric: work(
            *data.gaussian(bench, *size), metric
        ),
        (built_in,),
        1 / 1.2,
        on=on,
    )
    for on, name, work, n, m in (
        ("cpu", "matrix", RewrittenMatrix, 4000, 4000),
        ("cpu", "search", RewrittenNearest, 1000, 200_000),
        ("gpu", "matrix", RewrittenMatrix, 16384, 16384),
        ("gpu", "search", RewrittenNearest, 10_000, 1_000_000),
    )
    for metric in REWRITTEN
]


class FpsFile(Work):
    def __init__(self, bench, count=1_000_000):
        self.bits = data.bits(bench, 0, count)[1]
        self.path = Path(bench.cleanup.enter_context(tempfile.TemporaryDirectory())) / "records.fps"
        with self.path.open("w") as file:
            file.write(f"#FPS1\n#num_bits={self.bits.n_bits}\n")
            file.writelines(f"{row.tobytes().hex()}\tID{i}\n" for i, row in enumerate(self.bits.packed))

    def ours(self, bench):
        return Contender(lambda: xd.read_fps(self.path))

    def check(self, result):
        bits, ids = result
        right = np.array_equal(bits.packed, self.bits.packed) and ids[-1] == f"ID{len(self.bits) - 1}"
        return Accuracy(float(not right), right)


@peer("RDKit")
def rdkit_lines(work, bench):
    from rdkit.DataStructs import CreateFromFPSText

    def read():
        with work.path.open() as file:
            records = (line.rstrip().split("\t") for line in file if line[0] != "#")
            return [(CreateFromFPSText(digits), name) for digits, name in records]

    return Contender(read, read=None)


CASES = [
    *MATRICES,
    *CUSTOM,
    Case(
        "measures/read-fps", "Reading 1,000,000 FPS records of 2,048 bits", FpsFile, (rdkit_lines,), limit=1.5
    ),
]
