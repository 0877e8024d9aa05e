"""The arguments of a call once they have been read: its fitted measure, its options, and where it runs."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from xpdist._base.arrays import (
    Precision,
    detached,
    free_memory,
    in_transform,
    is_array,
    is_cuda,
    library,
    plain_arithmetic,
    to_library,
    tracks_gradient,
)
from xpdist._base.cache import keep, recalled
from xpdist._base.capacity import always_fits
from xpdist._base.options import OPTIONS, Options, current_options, for_passes, split_options
from xpdist._engines.choice import choose
from xpdist._engines.job import Job
from xpdist._engines.pairs import PairKind
from xpdist._inputs.bits import Bits
from xpdist._inputs.rows import ArrayRows, BitRows, Rows
from xpdist._ir.formula import negated
from xpdist._ir.graph import graph_of
from xpdist._measures.base import Binding, Measure, OwnValues, Setting, adapted
from xpdist._measures.integers import may_round, refuse_rounded_integers
from xpdist._run.arguments import Metric, learnt, matched, read_metric, read_operands
from xpdist._run.bound import BoundMeasure
from xpdist._run.keys import Key, family_of
from xpdist._run.placement import Place, on_host, remote_place, streaming_place
from xpdist._run.segments import Segment

T = TypeVar("T")

CPU_SCRATCH, GPU_SCRATCH = 2**30, 2**32


class Request(NamedTuple):
    """What a public function asks for, besides the user's arguments."""

    name: str
    kind: PairKind = "all"
    similarity: bool = False
    search: bool = False
    """Whether pairs are ranked by distance. A measure then learns from the corpus alone."""
    strided: bool = False
    """Whether an engine that can convert rows as it reads them may be left to."""
    farthest: bool = False
    """Whether a search ranks by the negated distance."""
    mirrors: bool = True
    """Whether, outside a search, the blocks above the diagonal of a symmetric matrix give those below it."""

    @property
    def operand_names(self) -> tuple[str, str]:
        return ("queries", "corpus") if self.search else ("x", "y")


def read_call(
    request: Request, key: Key | None, x: Any, y: Any, metric: Metric, params: dict[str, Any]
) -> tuple[Call, list[Rows]]:
    """The call, which may come from the cache, and the rows of its one or two operands."""
    if (call := recalled(family := family_of(key))) is not None:
        return call, call.checked([x] if y is None else [x, y])
    operands = read_operands(request.name, request.operand_names, x, y)
    delivery = streaming_place(*operands) if request.search and len(operands) == 2 else None
    options, params = split_options(params)
    chosen = current_options(options)
    operands = matched(on_host(operands[0], chosen) if delivery else operands[0], *operands[1:])
    measure = read_metric(metric, params, operands, request.similarity)
    if request.kind == "listed" and measure.needs_data(operands):
        raise ValueError(
            f"metric {measure.info.name!r} learns from data, which paired() cannot do for you; "
            f"pass metric=xd.measure({measure.info.name!r}).fit(data), or give what it would learn"
        )
    fitted = learnt(measure, operands[-1:] if request.search else operands, chosen)
    return Call(request, fitted, chosen, operands, delivery, family if measure.fitted else None), operands


class Call:
    """It holds no rows. If it has a `key` and its binding suits any rows of their kinds, it is cached."""

    def __init__(
        self,
        request: Request,
        measure: Measure,
        options: Options,
        operands: Sequence[Rows],
        delivery: Place | None = None,
        key: Hashable = None,
    ) -> None:
        self.request, self.measure = request, measure
        self.xp, self.device = operands[0].xp, operands[0].device
        self.options = options = options.for_library(self.xp)
        self.dtype: Precision = options.dtype or max(rows.precision for rows in operands)
        self.delivery = delivery
        """Where the queries were before they were brought to the corpus. The result goes back there."""
        self.remote = remote_place(options.device, operands, delivery)
        """Where the work is done, if the rows are on the host and it is not."""
        self._place = self.remote or Place(self.xp, self.device)
        self.max_memory = options.max_memory or (GPU_SCRATCH if is_cuda(*self._place) else CPU_SCRATCH)
        self._always_fits, self._for_passes = always_fits(*self._place), for_passes(options)
        self._may_round = any(may_round(rows, self.dtype) for rows in operands)
        refuse_rounded_integers(measure, operands, self.dtype)
        # The device that "cuda" or "auto" stands for may change.
        self._key = None if options.device or self.remote or delivery else key
        self._shared: BoundMeasure | None = None

    def checked(self, given: Sequence[Any], segments: Sequence[Segment] = ()) -> list[Rows]:
        """The rows of a later call with the same key. Only their values are left to check."""
        operands: list[Rows] = []
        for data, name in zip(given, self.request.operand_names, strict=False):
            operands.append(BitRows(data, name) if type(data) is Bits else ArrayRows(data, name))
            self.measure.check(operands[-1])
        if self._may_round:
            refuse_rounded_integers(self.measure, [*operands, *(each.rows for each in segments)], self.dtype)
        return operands

    def bind(self, operands: Sequence[Rows], similarity: bool) -> Binding:
        return adapted(self.measure, Setting(tuple(operands), self.xp, self.device, self.dtype, similarity))

    @property
    def is_cached(self) -> bool:
        return self._shared is not None

    def bound_to(
        self, queries: Sequence[Rows], segments: Sequence[Segment], *, idle: bool
    ) -> list[list[BoundMeasure]]:
        """For each part of the queries and each segment. An `idle` call has no pairs to compute."""
        if self._shared is not None and not idle:
            return [[self._shared] * len(segments)] * len(queries)
        bounds = [
            [self.guarded(self._bound, rows, segment, idle) for segment in segments] for rows in queries
        ]
        # Results are merged field by field, so if the values of one segment are scored, those of all must be.
        if any(bound.scoring for row in bounds for bound in row):
            return [
                [bound if bound.scoring else replace(bound, scoring=bound) for bound in row] for row in bounds
            ]
        return bounds

    def _bound(self, queries: Rows, segment: Segment, idle: bool) -> BoundMeasure:
        operands, similarity, search = [queries, segment.rows], self.request.similarity, self.request.search
        binding = segment.binding(self.bind, queries, similarity and not search)
        ranking = replace(binding, formula=negated(binding.formula)) if self.request.farthest else binding
        bound = self._with_engine(ranking, operands, idle, gradients=not search)
        parameters = binding.formula.parameters.values()
        if search and (similarity or tracks_gradient(queries.storage, segment.rows.storage, *parameters)):
            scoring = segment.binding(self.bind, queries, True) if similarity else binding
            if self.request.farthest:
                scoring = replace(scoring, formula=replace(scoring.formula, from_distance=None))
            bound = replace(bound, scoring=self._with_engine(scoring, operands, idle, gradients=True))
        # A tensor that is made inside a transform of torch.func belongs to it.
        lasts = (
            binding.general and binding.lasting and not (in_transform() and any(map(is_array, parameters)))
        )
        if self._key is not None and lasts and not idle:
            self._shared = bound
            keep(self._key, self)
        return bound

    def _with_engine(
        self, binding: Binding, operands: Sequence[Rows], idle: bool, *, gradients: bool
    ) -> BoundMeasure:
        formula, remote = binding.formula, None if idle else self.remote
        place, options = remote or (self.xp, self.device), self.options
        tracked = tracks_gradient(*formula.parameters.values(), *(rows.storage for rows in operands))
        if remote or (tracked and not gradients):
            arrays = {
                name: value for name, value in formula.parameters.items() if not isinstance(value, float)
            }
            placed = {name: to_library(detached(value), *place) for name, value in arrays.items()}
            formula, tracked = replace(formula, parameters={**formula.parameters, **placed}), False
        tracked = tracked or (in_transform() and library(self.xp) == "torch")
        traced = graph_of(formula, "float64" if formula.double or formula.sparse else self.dtype)
        graph, untraceable = (None, traced) if isinstance(traced, str) else (traced, None)
        if compact := self.request.search and isinstance(binding.encode, OwnValues):
            binding = replace(binding, is_ready=partial(_is_searchable, binding.is_ready))
        ready = all(map(binding.is_ready, operands))
        job = Job(formula, graph, *place, self.dtype, self.max_memory, options.cores, tracked, options.plan)
        job = replace(job, compact=True) if compact else job
        # Blocks that have to be encoded take half of the memory, and sending them takes half of the rest.
        job = job if ready else job.halved()
        job = job.halved() if remote else job
        engine, reason = choose(job, options.engine, untraceable, idle)
        bound = BoundMeasure(binding, job, engine, reason, self.max_memory, bool(remote), ready)
        if ready or remote or tracked or bound.rounds or not self.request.strided:
            return bound
        strided = isinstance(binding.encode, OwnValues) and all(
            isinstance(rows, ArrayRows) and len(rows.shape) < 4 and engine.reads(job, rows.array)
            for rows in operands
        )
        return replace(bound, ready=strided, strided=strided)

    def memory_for(self, queries: Sequence[Rows], segments: Sequence[Segment], pairs: int) -> int | None:
        """The scratch of a call so large that the memory that is free now has to be asked. None otherwise."""
        # Scratch grows with the rows, and by much less than a byte a pair. An index's rows take none.
        read = [*queries, *[segment.rows for segment in segments if not segment.keep]]
        size = pairs // 4 + 8 * sum(map(_stored_values, read))
        if size < self._always_fits or self.options.max_memory:
            return None
        return max(min(self.max_memory, free_memory(*self._place, 2 * self.max_memory) // 2), 1)

    @property
    def inner_options(self) -> Options:
        """For the calls that this one makes on its own behalf: they keep its precision and show no bar."""
        return self.options._replace(dtype=self.dtype, progress=False)

    def guarded(self, work: Callable[..., T], *arguments: Any) -> T:
        """``work(*arguments)`` with `plain_arithmetic`, and this call's options for passes over its rows."""
        # What is set in a copy of the context cannot outlive the call, not even after an interrupt.
        return contextvars.copy_context().run(self._guarded, work, arguments)

    def _guarded(self, work: Callable[..., T], arguments: Sequence[Any]) -> T:
        OPTIONS.set(self._for_passes)
        with plain_arithmetic(self.xp, self.device):
            if self.remote is None:
                return work(*arguments)
            with plain_arithmetic(*self.remote):
                return work(*arguments)


def _is_searchable(is_ready: Callable[[Rows], bool], rows: Rows) -> bool:
    return is_ready(rows) or rows.is_compact


def _stored_values(rows: Rows) -> int:
    """A byte of packed bits counts as one, and a sparse value as four, as it is inverted with its place."""
    return (
        4 * rows.storage.nnz if rows.sparse else math.prod(rows.shape) // (8 if type(rows) is BitRows else 1)
    )
