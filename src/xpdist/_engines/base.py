"""What an engine does: it plans a reduction over a set of pairs, builds the plan, and runs it."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias

from xpdist._base.arrays import Array, Namespace, Precision
from xpdist._base.cache import CACHE, keep
from xpdist._engines.job import Job
from xpdist._engines.pairs import NO_FILTER, NO_FILTER_FORM, Corpus, Pairs, Shape
from xpdist._engines.problem import Problem
from xpdist._engines.reductions import ranking
from xpdist._engines.reductions.base import Reduction

if TYPE_CHECKING:
    from xpdist._engines.backward import Backward

Plan: TypeAlias = Any
"""A named tuple of plain values, which says by what path a problem is computed."""
Executable: TypeAlias = Callable[[Job, Pairs, Any], Any]
"""Gives a reduction's result. It serves every call with the same `Problem`, from any number of threads."""
Squareform: TypeAlias = Callable[[Array], Array | None]
"""Converts contiguous arrays of one shape and dtype. It may give None for a matrix that is not symmetric."""


class Reducer(Protocol):
    """The module of an engine's package that is named after a reduction, and has kernels for it."""

    def estimates(self, problem: Problem) -> Mapping[Plan, float]:
        """Each plan that can compute the problem within its memory, with the seconds that it should take.

        An estimate is infinite if the plan is only to be forced, and NaN if the engine has no cost model.
        """

    def build(self, problem: Problem, plan: Plan) -> Executable: ...


class GenericPlan(NamedTuple):
    method: str = "tiles of the matrix, reduced by array operations"


class _Generic:
    """The reducer of an engine that has no kernels for a reduction."""

    def estimates(self, problem: Problem) -> Mapping[Plan, float]:
        return {GenericPlan(): math.nan}

    def build(self, problem: Problem, plan: Plan) -> Executable:
        return lambda job, pairs, reduction: reduction.from_tiles(problem.engine.run, job, pairs)


@cache
def _reducer(package: str, reduction: str) -> Any:
    # A reducer is imported when it is first needed, so a matrix does not wait for the search kernels.
    return importlib.import_module(f"{package}.{reduction}")


class Engine:
    """Computes a job's formula on rows that have been checked and encoded.

    Results are in the library and on the device of the rows, and are the same bit for bit whenever a call is
    repeated. Only the portable engine is ever given an axis of length 0.
    """

    name: str
    package: ClassVar[str]
    reducers: ClassVar[tuple[str, ...]]
    """The reductions for which its `package` has a `Reducer`. Only "store" is needed."""
    probing: ClassVar[tuple[str, ...]] = ()
    """Those of them whose kernels keep to a filter's probes."""
    backward: Backward | None = None
    """Its kernels for gradients. Without any, the library's operations evaluate them tile by tile."""

    def run(self, job: Job, pairs: Pairs, reduction: Reduction) -> Any:
        problem = self.describe(job, pairs, reduction)
        executable = CACHE.get(problem)
        if executable is None:
            self.check(problem)
            executable = keep(problem, self.reducer(problem).build(problem, self.plan(problem)[0]))
        return executable(job, pairs, reduction)

    def describe(self, job: Job, pairs: Pairs, reduction: Reduction) -> Problem:
        kind, x, y, allow, numbers, corpus = pairs
        return Problem(
            self, job.xp, job.graph, job.dtype, job.formula.symmetric, job.max_memory, job.threads,
            job.forced, reduction.name, reduction.setting, kind,
            x.shape, x.dtype, self.strides(x), y.shape, y.dtype, self.strides(y), x is y,
            None if numbers is None else numbers[0].shape[0],
            NO_FILTER_FORM if allow is NO_FILTER else allow.form,
            0 if corpus is None else self.reuse(corpus, x.shape[1]),
            None if allow.groups is allow.probes is None else self.block_sizes(pairs),
            job.formula.packed and self.has_sparse_bits(pairs, reduction),
        )  # fmt: skip

    def plan(self, problem: Problem) -> tuple[Plan, Mapping[Plan, float]]:
        """The quickest plan with the forced fields, and all estimates. A field that none has is ignored."""
        estimates = self.reducer(problem).estimates(problem)
        plans = list(estimates)
        for field, value in problem.forced:
            plans = [
                plan for plan in plans if field in plan._fields and getattr(plan, field) == value
            ] or plans
        return min(plans, key=estimates.__getitem__), estimates

    def reducer(self, problem: Problem) -> Reducer:
        is_fused = self.has_kernels(problem) and (
            not problem.filter.probed or problem.reduction in self.probing
        )
        return _reducer(self.package, problem.reduction) if is_fused else _Generic()

    def has_kernels(self, problem: Problem) -> bool:
        """Whether its reducer takes the problem. If not, the reduction is made from stored tiles."""
        return problem.reduction in self.reducers

    def viewed(self, job: Job, pairs: Pairs) -> Pairs:
        """The pairs in the arrays that its executables take."""
        return pairs

    def strides(self, rows: Array) -> Shape | None:
        """For a `Problem`: None, unless the rows are not contiguous and kernels read them by address."""
        return None

    def reuse(self, corpus: Corpus, n: int) -> int:
        """For a `Problem`: the grade, from 1 up, of a kept corpus that is being searched for `n` queries."""
        return 1

    def block_sizes(self, pairs: Pairs) -> Hashable:
        """For a `Problem`: a coarse grade of the blocks that the filter's groups or probes make."""
        return None

    def has_sparse_bits(self, pairs: Pairs, reduction: Reduction) -> bool:
        """For a `Problem` on packed bits: whether few are set in the corpus, if a plan can gain from that."""
        return False

    def check(self, problem: Problem) -> None:
        """Raises if its kernels would misread such rows."""

    def reads(self, job: Job, rows: Array) -> bool:
        """Whether `Store` takes these rows in any dtype and strides, unless it is given row numbers."""
        return False

    def converted(self, job: Job, rows: Array, dtype: Precision) -> Array | None:
        """A contiguous copy of any real rows in `dtype`, or None if their library makes one as quickly."""
        return None

    def squareform(
        self, xp: Namespace, lead: Shape, n: int, dtype: str, threads: int, *, square: bool
    ) -> Squareform | None:
        """Its kernel that makes matrices (*lead, n, n) `square`, or else condenses them, if it has one."""
        return None

    def most_similar_first(
        self, job: Job, distances: Array, values: Array, indices: Array
    ) -> tuple[Array, ...]:
        """As `ranking.most_similar_first`, for lists of equal length whose `values` are this job's."""
        return ranking.most_similar_first(job.xp, distances, values, indices)
