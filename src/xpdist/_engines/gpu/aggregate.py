"""Sums, extremes, log-sum-exps and softmaxes on a GPU: a scan of the rows, or of stored tiles."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from xpdist._base.arrays import Array, is_contiguous, to_library
from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.base import Executable
from xpdist._engines.gpu import cost, tile_shapes, tuning
from xpdist._engines.gpu.codegen.printer import DeviceFunctions, TritonPrinter
from xpdist._engines.gpu.kernels.aggregate import aggregate_scores, join_parts
from xpdist._engines.gpu.kernels.arguments import Terms
from xpdist._engines.gpu.scan import Scan
from xpdist._engines.gpu.sorting import lists_in_tile
from xpdist._engines.gpu.store import MOST_TILED_PAIRS
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Pairs
from xpdist._engines.problem import Problem
from xpdist._engines.reductions.aggregate import LIVE_RESULTS, Aggregate, AggregateForm, kernel_scalar
from xpdist._engines.reductions.base import Whole
from xpdist._engines.reductions.partial import FIELDS, Partial
from xpdist._engines.reductions.store import STORE
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import Node
from xpdist._ir.tiled_vjp import VALUE

# A launch stays within the limit of a grid.
MOST_RESULTS = 2**30


class AggregatePlan(NamedTuple):
    kernel: Literal["pairs", "unpacked", "tiles"]
    """The first two are fused. "tiles" stores blocks of the matrix by their own plan, and reduces those."""


STORED = AggregatePlan("tiles")


def estimates(problem: Problem) -> dict[AggregatePlan, float]:
    form = cast(AggregateForm, problem.setting)
    passes = 1 if form.values is None else ceil_div(form.values[2], tuning.COLUMNS_A_SCAN)
    costs = {AggregatePlan(kernel): passes * each for kernel, each in cost.scan_costs(problem).items()}
    # Only the GPU knows where the groups lie, so stored tiles would have to cover all pairs.
    if not problem.filter.grouped:
        blocks = math.prod(map(ceil_div, _extent(problem), _block_size(problem, STORED)))
        storing = min(cost.kernel_costs(problem._replace(reduction="store")).values())
        reading = math.prod(_extent(problem)) * passes * tuning.READING_COST
        costs[STORED] = storing + reading + blocks * tuning.LAUNCH_COST
    return {plan: each * tuning.SECONDS_A_TERM for plan, each in costs.items()}


def _extent(problem: Problem) -> Extent:
    return Extent(problem.batches, problem.n, problem.m)


def _block_size(problem: Problem, plan: AggregatePlan) -> Extent:
    """Half of the scratch is for a stored tile, a quarter for computing it, and the rest for results."""
    form, (batches, n, m) = cast(AggregateForm, problem.setting), _extent(problem)
    columns = form.labels or (1 if form.values is None else form.values[2])
    pairs = max(problem.max_memory // (2 * problem.item_bytes), 1) if plan == STORED else MOST_TILED_PAIRS
    queries = MOST_RESULTS // columns
    if queries >= batches * n and (problem.filter.grouped or pairs >= batches * n * m):
        return Extent(batches, n, m)
    queries = min(queries, problem.max_memory // 8 // (LIVE_RESULTS * columns * problem.item_bytes))
    # Square tiles prepare the fewest rows.
    height = even_step(n, min(queries, max(pairs // m, math.isqrt(pairs) if plan == STORED else 1)))
    width = even_step(m, pairs // height) if plan == STORED else m
    return Extent(max(min(pairs // (n * m), queries // n), 1), height, width)


def build(problem: Problem, plan: AggregatePlan) -> Executable:
    size, extent = _block_size(problem, plan), _extent(problem)

    def reduce(job: Job, pairs: Pairs, aggregate: Aggregate) -> Partial:
        scan, stored = Scan.of(problem, job, pairs, "pairs" if plan.kernel == "tiles" else plan.kernel), None
        if plan == STORED:
            stored = problem.engine.run(job.halved().halved(), Pairs("all", pairs.x, pairs.y), STORE)
            run = pairs.extent.m // aggregate.count
            scan = scan._replace(shape=tile_shapes.stored_scan_shape(run, aggregate.values is not None))
        elif aggregate.values is not None and plan.kernel == "unpacked":
            scan = scan._replace(shape=tile_shapes.beside_vectors(scan.shape))
        launcher, terms = scan.search.launcher, _terms(job, pairs.extent, aggregate)
        out = _allocated(scan, aggregate)
        arrays = [each for each in (stored, *terms, *out) if each is not None and not isinstance(each, int)]
        key = reduce, aggregate.setting, *scan.key
        launcher.captured(key, (*scan.arrays, *arrays), lambda: _launch(scan, aggregate, stored, terms, out))
        job.advance(0 if plan == STORED else math.prod(pairs.extent))
        return out

    def run(job: Job, pairs: Pairs, aggregate: Aggregate) -> Partial:
        if size == extent:
            return reduce(job, pairs, aggregate)
        whole = Whole(job, "all", extent)
        parts = ((b, reduce(job, b.of(pairs), aggregate.for_block(b))) for b in whole.blocks(size))
        return aggregate.merge(whole, parts)

    return run


def _terms(job: Job, extent: Extent, aggregate: Aggregate) -> Terms:
    def batch_stride(array: Array | None) -> int:
        if array is None:
            return 0
        assert is_contiguous(array)
        assert tuple(array.shape[:2]) in ((1, extent.m), (extent.batches, extent.m))
        return extent.m if array.shape[0] > 1 else 0

    (scalars, bias, vectors), by, edges, order = aggregate.arrays, aggregate.by, None, None
    if by is not None:
        sizes = np.bincount(by + 1, minlength=aggregate.count + 1)
        edges = to_library(np.cumsum(sizes, dtype=np.int64), job.xp, job.device)
        if not aggregate.setting.ascending:
            order = to_library(np.argsort(by, kind="stable").astype(np.int64), job.xp, job.device)
    strides = batch_stride(bias), batch_stride(vectors)
    return Terms(scalars, bias, vectors, edges, order, *strides, aggregate.columns)


def _allocated(scan: Scan, aggregate: Aggregate, *parts: int) -> Partial:
    launcher, queries = scan.search.launcher, scan.search.extent[:2]
    widths = {"sums": aggregate.columns, "weights": aggregate.count, "peaks": aggregate.count}
    arrays = {
        name: launcher.empty((*queries, widths[name], *parts), launcher.job.dtype)
        for name in FIELDS[aggregate.op]
    }
    return Partial(**arrays)


def _launch(scan: Scan, aggregate: Aggregate, stored: Array | None, terms: Terms, out: Partial) -> None:
    launcher, (batches, n, m), least = scan.search.launcher, scan.search.extent, aggregate.op == "min"
    shared, job, results = aggregate.columns // aggregate.count, launcher.job, batches * n * aggregate.columns
    columns = min(tile_shapes.power_of_two(shared), tuning.COLUMNS_A_SCAN)
    copies, room = ceil_div(aggregate.columns, columns), job.max_memory // 8 // (len(out) * job.item_bytes)
    parts = scan.parts(
        min(room // results, m // (aggregate.count * tuning.TILES_A_PART * scan.shape.held)), copies
    )
    found = out if parts == 1 else _allocated(scan, aggregate, parts)
    # A stored tile needs no functions of the measure, so measures share its compiled kernel.
    settings: dict[str, Any] = {} if stored is None else {"SCAN": None}
    scan.launch(
        aggregate_scores,
        *(parts, stored, terms, found, copies),
        copies=copies,
        SCORE=_score_functions(launcher.graph, aggregate.kernel, aggregate.setting.scalars),
        COLUMNS=columns,
        LEAST=least,
        **settings,
    )
    if parts > 1:
        block = next(size for size in (16, 128, tuning.MOST_PARTS) if parts <= size)
        settings = {"LEAST": least, "ROWS": lists_in_tile(block), "BLOCK": block}
        launcher.launch(
            join_parts, ceil_div(results, settings["ROWS"]), found, out, results, shared, parts, **settings
        )


@lru_cache(maxsize=512)
def _score_functions(graph: Graph, kernel: Node, scalars: int) -> DeviceFunctions:
    """Prints the caller's `kernel`, which turns a tile of values into scores."""
    code = TritonPrinter(graph, "value, scalars")
    code.known[VALUE] = "value"
    for place in range(scalars):
        code.known[kernel_scalar(place)] = code.let(
            f"tl.full((1, 1), tl.load(scalars + {place}), {code.dtype})"
        )
    return DeviceFunctions(graph, kernel=code.returning(code.value(kernel, "value.shape")))
