"""Saying how a call would run, and why."""

from __future__ import annotations

import math
from collections import namedtuple
from dataclasses import replace
from typing import Any, NamedTuple

from xpdist._base.hosting import hosted
from xpdist._base.options import flag
from xpdist._base.pickling import picklable
from xpdist._engines.base import GenericPlan, Plan
from xpdist._engines.reductions.base import Reduction
from xpdist._engines.reductions.partial import Op
from xpdist._engines.reductions.store import STORE
from xpdist._run.aggregation import Aggregation, reduce_request
from xpdist._run.arguments import Metric
from xpdist._run.call import Request
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.search import Search, search_request
from xpdist._run.terms import read_terms


class _Fields(NamedTuple):
    engine: str
    reason: str
    metric: str
    dtype: str


@picklable("Explanation")
class Explanation(_Fields):
    """The result of `explain`. It prints as a sentence, followed by the plans if there was a choice."""

    plan: Plan = None
    """The path that the engine takes, as a named tuple. It can be passed as the option ``plan``."""
    estimates: tuple[tuple[Plan, float], ...] = ()
    """Each plan that was considered, with the seconds that the engine's cost model expects of it."""

    def __getstate__(self) -> dict[str, Any]:
        # The classes of plans are private to the engines, so a pickle holds only their fields.
        estimates = [(plan and plan._asdict(), seconds) for plan, seconds in self.estimates]
        return {"plan": self.plan and self.plan._asdict(), "estimates": estimates}

    def __setstate__(self, state: dict[str, Any]) -> None:
        def plan(fields: Any) -> Plan:
            return fields and namedtuple("plan", fields)(**fields)

        self.plan = plan(state["plan"])
        self.estimates = tuple((plan(fields), seconds) for fields, seconds in state["estimates"])

    def __str__(self) -> str:
        lines = [f"{self.metric} in {self.dtype} runs on the {self.engine} engine because {self.reason}."]
        if not any(math.isnan(seconds) for _, seconds in self.estimates):
            for plan, seconds in self.estimates:
                if plan == self.plan or seconds < math.inf:
                    fields = ", ".join(f"{name}={value!r}" for name, value in plan._asdict().items())
                    lines.append(
                        f"{'takes' if plan == self.plan else '  not'} {fields}: estimated {seconds:.2g} s"
                    )
        return "\n".join(lines)


@hosted("x", "y")
def explain(
    x: Any,
    y: Any = None,
    metric: Metric = None,
    *,
    k: int | None = None,
    radius: float | None = None,
    min_similarity: float | None = None,
    similarity: bool = False,
    mask: Any = None,
    exclude: Any = None,
    groups: Any = None,
    op: Op | None = None,
    **params: Any,
) -> Explanation:
    """Which engine and plan ``cdist(x, y, metric, **params)`` would run on, and why. No distance is computed.

    With `k` it explains `knn`, and with `radius` or `min_similarity` it explains `within`. With `op`, and any
    of `kernel`, `bias`, `values` and `by`, it explains `reduce`. A call that is cut into blocks plans each,
    and the plan shown is that of the first.

    Examples
    --------
    >>> print(xd.explain([[0, 0]], engine="portable"))
    euclidean in float64 runs on the portable engine because engine='portable' was asked for.
    """
    similarity = flag("similarity", similarity) or min_similarity is not None
    reduction: Reduction = STORE
    filters = Filters(mask, exclude, groups)
    if op is not None:
        if not k is radius is min_similarity is None:
            raise TypeError("explain() takes op for reduce(), or k or a bound for a search, not both")
        given = {name: params.pop(name, None) for name in ("kernel", "bias", "values", "by")}
        terms = read_terms(op, similarity=similarity, **given)
        call = Aggregation(*Driver.start(reduce_request(similarity), x, y, metric, params), terms, filters)
        driver, operands, reduction = call.driver, call.operands, call.reduction()
    elif k is None and radius is None and min_similarity is None:
        if filters.is_active:
            raise TypeError(
                "mask, exclude and groups filter a search; pass k, radius or min_similarity with them"
            )
        request = Request("explain", similarity=similarity, strided=True)
        driver, operands = Driver.start(request, x, y, metric, params)
    else:
        search = Search(*Driver.start(search_request("explain", similarity), x, y, metric, params), filters)
        # A search for at most k within a bound is a search for k.
        reduction = (search.threshold(radius, min_similarity) if k is None else search.top_k(k, True))[1]
        driver, operands = search.driver, search.operands
    return driver.call.guarded(explained, driver, reduction, operands)


def explained(driver: Driver, reduction: Reduction, operands: Operands) -> Explanation:
    bound, call = driver.bound, driver.call
    if (pairs := driver.one_block(reduction, operands)) is None:
        block, bound, pairs = next(driver.blocks(reduction, operands))
        reduction = reduction.for_block(block)
    job = replace(bound.job, dtype="float64") if bound.rounds else bound.job
    found = Explanation(bound.engine.name, bound.reason, call.measure.info.name, call.dtype)
    if reduction.needs_tiles:
        found.plan = GenericPlan()
        return found
    found.plan, estimates = bound.engine.plan(
        bound.engine.describe(job, bound.engine.viewed(job, pairs), reduction)
    )
    found.estimates = tuple(sorted(estimates.items(), key=lambda item: (item[0] != found.plan, item[1])))
    return found
