"""Calls, measures, shapes and dtypes drawn at random, so that nothing can have been tuned for them.

Set XPDIST_DRAW to another whole number for other cases.
"""

import math
import os
import random

from benchmarks.cases import sweep

SEED, COUNT = int(os.environ.get("XPDIST_DRAW", "0")), 24
# Pairs times features.
WORK = {"cpu": (3e5, 2e9), "gpu": (1e7, 1e11)}
MOST_NUMBERS = {"cpu": 2e7, "gpu": 2e8}
CALLS = {"cdist": 4, "knn": 5, "pdist": 1, "paired": 1, "within": 1}
METRICS = {"euclidean": 3, "cosine": 2, "manhattan": 1}
FORMS = {"float32": 6, "float64": 2, "fortran": 1, "uint8": 1}


def drawn_case(rng, on):
    """None if what was drawn is too large, too small or has no peer."""

    def between(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    call, metric, form = (rng.choices(list(odds), list(odds.values()))[0] for odds in (CALLS, METRICS, FORMS))
    n, m, width = between(10, 1e6), between(10, 1e6), between(2, 4096)
    m = n if call in ("pdist", "paired") else m
    k, pairs = min(between(1, 200), m // 2), n if call == "paired" else n * m
    numbers = max((n + m) * width, {"knn": 3 * n * k, "within": 90 * n}.get(call, pairs))
    if (
        not WORK[on][0] < pairs * width < WORK[on][1]
        or numbers > MOST_NUMBERS[on]
        or pairs > WORK[on][1] / 16
    ):
        return None
    if (on == "gpu" and (call == "within" or (call, metric) == ("pdist", "cosine"))) or (
        form == "uint8" and (call not in ("cdist", "knn") or metric == "cosine")
    ):
        return None
    shape, settings = (n, None if call == "pdist" else m, width), {"k": k} if call == "knn" else {}
    return sweep.case(call, metric, shape, form, on=on, topic="drawn", **settings)


def drawn(on):
    rng, cases = random.Random(f"{SEED} {on}"), []
    while len(cases) < COUNT:
        cases += filter(None, [drawn_case(rng, on)])
    return cases


CASES = [*drawn("cpu"), *drawn("gpu")]
