"""The reducer of a search within groups so large that it is worth waiting for the GPU to learn their sizes.

A scan uses no tensor cores, so a large group of long rows is searched by a plan of its own.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._engines.base import Executable
from xpdist._engines.gpu import tuning
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.apart import reduced_apart
from xpdist._engines.reductions.base import Reduction


class LargeGroupsPlan(NamedTuple):
    large_group: float = tuning.LARGE_GROUP_TERMS
    """The pairs times features from which a group is searched on its own."""


def may_be_among(problem: Problem) -> bool:
    terms = problem.n * problem.m * problem.d * (problem.d >= tuning.FEWEST_FEATURES[problem.dtype])
    return problem.batches == 1 and terms >= _plan(problem).large_group


def _plan(problem: Problem) -> LargeGroupsPlan:
    forced: dict[str, Any] = dict(problem.forced)
    return LargeGroupsPlan(forced.get("large_group", tuning.LARGE_GROUP_TERMS))


def estimates(problem: Problem) -> dict[LargeGroupsPlan, float]:
    return {_plan(problem): math.nan}


def build(problem: Problem, plan: LargeGroupsPlan) -> Executable:
    def search(job: Job, pairs: Pairs, reduction: Reduction) -> Any:
        starts, stops = map(to_numpy, pairs.allow.spans())
        tops = np.flatnonzero(np.diff(starts, prepend=-1) | np.diff(stops, prepend=-1))
        groups = np.stack([tops, np.append(tops[1:], problem.n), starts[tops], stops[tops]], axis=1)
        sizes = (groups[:, 1] - groups[:, 0]) * (groups[:, 3] - groups[:, 2])
        large = groups[sizes >= max(plan.large_group / problem.d, 1)].tolist()
        # The groups that are left are scanned, however many pairs they span together.
        scanning = replace(job, forced=(*job.forced, ("large_group", math.inf)))
        return reduced_apart(partial(problem.engine.run, scanning), job, pairs, reduction, large)

    return search
