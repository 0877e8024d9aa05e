"""TRANSITIONAL"""

import math

from xpdist._engines.base import GenericPlan
from xpdist._engines.cpu.searches import nearest
from xpdist._engines.reductions.top_k import Nearest


def estimates(problem):
    return {GenericPlan(): math.nan}


def build(problem, plan):
    return lambda job, pairs, top: Nearest(*nearest(problem.engine.machine, job, pairs, top.k, problem.reuse))
