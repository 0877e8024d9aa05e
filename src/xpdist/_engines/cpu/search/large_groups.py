"""The reducer of a search in which some group takes milliseconds.

Such a group repays a plan of its own, as with a k-d tree or each pair once, so it is searched as a whole
corpus would be. The groups between two large ones make one list of blocks.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpdist._engines.base import Executable
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.search.block_list import QUERIES, ROWS, BlockList
from xpdist._engines.cpu.search.planner import has_int8
from xpdist._engines.cpu.search.plans import SearchProblem
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.apart import reduced_apart
from xpdist._engines.reductions.base import Reduction
from xpdist._llvm.parallel import parallel_map


class LargeGroupsPlan(NamedTuple):
    method: str = "each large group by a plan of its own"


def are_among(problem: Problem) -> bool:
    if not problem.filter.grouped or problem.batches > 1:
        return False
    search = SearchProblem.of(problem)
    # A group that was searched on its own would have to make the codes that its corpus keeps.
    keeps_codes = problem.reuse and search.d >= tuning.LEAST_INT8_FEATURES and has_int8(search)
    return not keeps_codes and problem.blocks.largest >= _least_pairs(search)


def _least_pairs(search: SearchProblem) -> int:
    """It is a power of two, so that `BlockSizes.largest` tells exactly whether a group has so many."""
    return 1 << (tuning.LARGE_GROUP_WORK // search.program.work(search.d)).bit_length()


def estimates(problem: Problem) -> dict[LargeGroupsPlan, float]:
    return {LargeGroupsPlan(): math.nan}


def build(problem: Problem, plan: LargeGroupsPlan) -> Executable:
    return partial(_search, problem, _least_pairs(SearchProblem.of(problem)))


def _search(problem: Problem, least_pairs: int, job: Job, pairs: Pairs, reduction: Reduction) -> Any:
    groups = BlockList.of_groups(pairs.allow)
    heights = groups.lengths(QUERIES)
    sizes = heights * groups.lengths(ROWS)
    large = groups.table[(heights >= tuning.LARGE_GROUP_QUERIES) & (sizes >= least_pairs)]
    # Threads take whole groups if those are many and even enough, and otherwise all work on each in turn.
    apart = job.threads if sizes.max() * tuning.TASKS_A_THREAD * job.threads <= sizes.sum() else 1
    job = replace(job, xp=np, device="cpu", tracked=False)
    each = replace(job, threads=job.threads // apart, max_memory=job.max_memory // apart)
    mapped: Any = partial(parallel_map, threads=apart) if apart > 1 else map
    return reduced_apart(partial(problem.engine.run, each), job, pairs, reduction, large.tolist(), mapped)
