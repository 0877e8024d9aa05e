"""Saying which engine a call would use."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xpdist._api.matrices import start
from xpdist._run.arguments import Metric, leading_shape, matched, read_operands


class Explanation(NamedTuple):
    """The result of `explain`. It prints as a sentence."""

    engine: str
    reason: str
    metric: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.metric} in {self.dtype} runs on the {self.engine} engine because {self.reason}."


def explain(x: Any, y: Any = None, metric: Metric = None, **params: Any) -> Explanation:
    """Which engine ``cdist(x, y, metric, **params)`` would run on, and why. No distance is computed.

    Examples
    --------
    >>> print(xd.explain([[0, 0]], engine="portable"))
    euclidean in float64 runs on the portable engine because engine='portable' was asked for.
    """
    operands = matched(*read_operands("explain", ("x", "y"), x, y))
    pairs = math.prod(leading_shape(operands)) * operands[0].count * operands[-1].count
    # The choice depends only on whether there are any pairs, and one is too few to be warned about.
    call = start(operands, metric, params, min(pairs, 1), similarity=False)
    engine, reason = call.run(call.bind(operands), operands).choice
    return Explanation(engine.name, reason, call.measure.info.name, call.dtype)
