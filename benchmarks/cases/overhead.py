"""What a call costs besides its arithmetic."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Work
from benchmarks.peers.families import peers_of
from benchmarks.works import Matrix

IMPORT = """
import time, numpy
start = time.perf_counter()
import xpdist as xd
print([time.perf_counter() - start, float(xd.cdist([[0, 0]], [[3, 4]], engine="portable")[0, 0])])
"""

FIRST_CALL = """
import time, numpy, xpdist as xd
x = numpy.random.default_rng(0).standard_normal(({rows}, 128), "float32")
x[:2] = 0
x[1, :2] = 3, 4
seconds = []
for _ in range(2):
    start = time.perf_counter()
    distance = float(xd.cdist(x, x[:-1])[0, 1])
    seconds.append(time.perf_counter() - start)
print([seconds[0] - seconds[1], distance])
"""


@dataclass
class FreshProcess(Work):
    """A script that prints the seconds to report, and the distance from (0, 0) to (3, 4)."""

    script: str

    def ours(self, bench):
        command = [sys.executable, "-c", self.script]
        # An installed package has its bytecode, which a checkout may lack. The first run writes it here.
        bytecode = bench.cleanup.enter_context(tempfile.TemporaryDirectory())
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        return Contender(
            lambda: json.loads(subprocess.check_output(command, env=environment)),
            compiles=True,
            times_itself=True,
        )

    def check(self, result):
        error = abs(result - 5) / 5
        return Accuracy(error, error <= 1e-4)


CASES = [
    Case(
        "overhead/tiny-call",
        "Euclidean matrix, 10² × 4",
        lambda bench: Matrix(*data.gaussian(bench, 10, 10, 4)),
        peers_of("cdist", "euclidean", on="cpu", queries=10, width=4),
        limit=25e-6,
    ),
    Case("overhead/import", "`import xpdist` after NumPy", lambda bench: FreshProcess(IMPORT), limit=0.06),
    Case(
        "overhead/first-call",
        "Extra time of a first large call, which loads the compiler and compiles",
        lambda bench: FreshProcess(FIRST_CALL.format(rows=bench.rows(2000))),
        limit=0.15,
    ),
    Case(
        "overhead/small-call",
        "Euclidean matrix, 256² × 128",
        lambda bench: Matrix(*data.gaussian(bench, 256, 256, 128)),
        peers_of("cdist", "euclidean", on="gpu", queries=256, width=128),
        1.5,
        on="gpu",
    ),
]
