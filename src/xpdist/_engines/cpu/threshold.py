"""TRANSITIONAL"""

import math

from xpdist._engines.base import GenericPlan
from xpdist._engines.cpu.radius_searches import within
from xpdist._engines.reductions.threshold import Inside


def estimates(problem):
    return {GenericPlan(): math.nan}


def build(problem, plan):
    return lambda job, pairs, r: Inside(*within(problem.engine.machine, job, pairs, r.radius, problem.reuse))
