"""Inputs and results that are larger than the memory allowed."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.works import Matrix, Nearest

# The limit on data counts all writable memory of the process, and not a file that is mapped read-only.
SEARCH_UNDER_A_CAP = """
import json, resource, sys, time
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]),) * 2)
import numpy as np, xpdist as xd
queries, corpus = np.load(sys.argv[2]), np.load(sys.argv[3], mmap_mode="r")
seconds = []
for _ in range(3):
    start = time.perf_counter()
    found = xd.knn(queries, corpus, k=10)
    seconds.append(time.perf_counter() - start)
print(json.dumps([min(seconds), [side.tolist() for side in found]]))
"""
# Python, NumPy and the compiler need this much at any scale.
LEAST_CAP = 2**29


def folder(bench):
    return Path(bench.cleanup.enter_context(tempfile.TemporaryDirectory()))


class Capped(Nearest):
    def ours(self, bench):
        files = [folder(bench) / "rows.npy" for _ in range(2)]
        for file, rows in zip(files, (self.x, self.y), strict=True):
            np.save(file, rows)
        cap = max(self.y.nbytes // 4, LEAST_CAP)
        command = [sys.executable, "-c", SEARCH_UNDER_A_CAP, str(cap), *files]
        return Contender(
            lambda: json.loads(subprocess.check_output(command)),
            lambda found: (np.array(found[0], self.x.dtype), np.array(found[1])),
            times_itself=True,
        )


class Streamed(Nearest):
    def ours(self, bench):
        queries = bench.place(self.x) if bench.on_gpu else self.x
        return Contender(lambda: xd.knn(queries, self.y, k=self.k))


@peer("xpdist, corpus in memory")
def in_memory(work, bench):
    return Nearest(work.x, work.y).ours(bench)


@peer("xpdist, after copying it whole")
def copied_whole(work, bench):
    queries = bench.place(work.x)
    return Contender(lambda: xd.knn(queries, bench.place(work.y), k=work.k))


class IntoAFile(Matrix):
    def ours(self, bench):
        out = np.lib.format.open_memmap(
            folder(bench) / "out.npy", "w+", self.x.dtype, (len(self.x), len(self.y))
        )
        return Contender(lambda: xd.cdist(self.x, self.y, out=out))


CASES = [
    Case(
        "scale/capped",
        "Search of a 2 GiB memory map by a process capped at 512 MiB, 1,000 in 4,194,304 × 128",
        lambda bench: Capped(*data.gaussian(bench, 1000, 2**22, 128)),
        (in_memory,),
        0.7,
    ),
    Case(
        "scale/into-a-file",
        "Euclidean matrix of 2.2 billion entries into a memory map, 47,000² × 8",
        lambda bench: IntoAFile(*data.gaussian(bench, 47_000, 47_000, 8)),
    ),
    Case(
        "scale/streamed",
        "Search of a host corpus by GPU queries, 10,000 in 4,194,304 × 128",
        lambda bench: Streamed(*data.gaussian(bench, 10_000, 2**22, 128)),
        (copied_whole,),
        on="gpu",
    ),
    Case(
        "scale/large-matrix",
        "Euclidean matrix of 2.2 billion entries, 47,000² × 128",
        lambda bench: Matrix(*data.gaussian(bench, 47_000, 47_000, 128)),
        on="gpu",
    ),
]
