"""The first pass of a search, which gives each query a key for every group of consecutive corpus rows.

A key is an integer that sorts as a value does. The second pass rescores the rows that keys cannot rule out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from xpdist._base.arrays import Array, free_memory
from xpdist._base.spans import ceil_div, spans
from xpdist._engines.gpu import cost, operands, tile_shapes, tuning
from xpdist._engines.gpu.candidates import GroupKeys
from xpdist._engines.gpu.codegen.forward import needs_only_accumulator, tile_functions
from xpdist._engines.gpu.kernels import error_bounds
from xpdist._engines.gpu.kernels.arguments import PreparedRows
from xpdist._engines.gpu.kernels.fallback import recompute_keys
from xpdist._engines.gpu.kernels.pairwise import pairwise_keys
from xpdist._engines.gpu.kernels.simt import simt_keys
from xpdist._engines.gpu.kernels.tensor_cores import tensor_core_keys
from xpdist._engines.gpu.launcher import Launcher, raw_rows
from xpdist._engines.gpu.operands import Centring
from xpdist._engines.gpu.search_rows import SearchRows
from xpdist._engines.gpu.tile_shapes import LARGEST_TENSOR_CORE_TILE
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Pairs
from xpdist._engines.problem import Problem
from xpdist._ir.tiling import Side

# The most rows that fill up the last tile of either side.
PADDING = 512
# A launch stays within the limit of a grid.
MOST_KEYS_A_LAUNCH = 2**30


class SearchPlan(NamedTuple):
    kernel: Literal["pairs", "tiles"]
    """The exact first pass. With a prefilter, it serves only the queries that keep too many candidates."""
    prefilter: Literal["float16"] | None = None
    group: int = 1
    """Corpus rows for each key."""
    one_piece: bool = False
    """Whether it first tries one run of captured launches. Otherwise the host steers it block by block."""


def search_estimates(
    problem: Problem, groups: Callable[[SearchPlan], Sequence[int]], fits: Callable[[SearchPlan], bool]
) -> dict[SearchPlan, float]:
    """A reduction gives the `groups` that a plan can have, best first, and whether it `fits` in one piece."""
    kernels = cost.kernel_costs(problem)
    prefiltered = kernels.pop("float16", None)
    costs = {SearchPlan("pairs" if name == "pairwise" else "tiles"): each for name, each in kernels.items()}
    if prefiltered is not None:
        exact = [plan for plan in sorted(costs, key=costs.__getitem__) if FirstPass(problem, plan).has_room]
        costs |= {plan._replace(prefilter="float16"): math.inf for plan in exact}
        costs[exact[0]._replace(prefilter="float16")] = prefiltered
    found = {}
    # A forced plan is the first of those with the forced fields, so the better ones come first.
    for way in sorted(costs, key=costs.__getitem__):
        seconds = costs[way] * tuning.SECONDS_A_TERM
        for group in groups(way) if FirstPass(problem, way).has_room else ():
            plan = way._replace(group=group)
            for one_piece in (True, False) if fits(plan) else (False,):
                found[plan._replace(one_piece=one_piece)], seconds = seconds, math.inf
    return found


def groups_up_to(sizes: Sequence[int], most: int) -> list[int]:
    """The descending `sizes`, starting with the largest that is at most `most`, or else with the least."""
    return sorted(sizes, key=lambda size: size > max(most, sizes[-1]))


class PreparedCorpus(NamedTuple):
    """What a first pass needs of the corpus, whatever its group size. The pairwise kernel needs nothing."""

    rows: Any = None
    quantiser: Centring = Centring()
    arrays: Sequence[Array] = ()
    """All the arrays of both."""
    stream: int | None = None
    """The stream on which they were allocated."""


class FirstPass:
    """The first pass that a plan asks for. It holds no arrays."""

    def __init__(self, problem: Problem, plan: SearchPlan, adapt: Any = None) -> None:
        """The SIMT kernel computes ``adapt(tiling, dtype)`` if that is given, not the graph's tiling."""
        assert problem.graph is not None
        self.problem, self.group, self.is_prefilter = problem, plan.group, plan.prefilter is not None
        tiles = "int8" if problem.graph.packed else "simt"
        self.kernel = plan.prefilter or (tiles if plan.kernel == "tiles" else "pairwise")
        tiling = problem.graph.tiling
        self._tiling: Any = adapt(tiling, problem.dtype) if adapt and self.kernel == "simt" else tiling
        self.is_exact = self.kernel in ("pairwise", "int8")
        """Whether keys are those of the values that a search returns, and not only as accurate."""
        self._key_bytes = 8 if self.is_prefilter else problem.item_bytes
        feature_bytes = None if self.kernel == "simt" else 2
        self._row_bytes = 0 if self.kernel == "pairwise" else operands.row_bytes(problem, feature_bytes)
        self.has_room = 4 * PADDING * self._row_bytes <= problem.max_memory * tuning.CORPUS_SHARE
        """Whether the scratch holds enough prepared rows for a tile kernel."""

    def block_size(self, whole: Extent, kept: bool, query_bytes: int) -> Extent:
        """The largest block, if a query needs `query_bytes` besides its keys. A `kept` corpus needs none.

        A block has several batches only if it has all of their queries and rows.
        """
        (batches, n, m), memory = whole, self.problem.max_memory
        corpus_room, key_room = int(memory * tuning.CORPUS_SHARE), int(memory * tuning.KEY_SHARE)
        # Selecting among keys holds up to a quarter as many again, each with an index.
        key_bytes, prepared = self._key_bytes + 5, 0 if kept else self._row_bytes
        rows = corpus_room // prepared - 2 * PADDING if prepared else m
        rows = max(min(m, rows, key_room // key_bytes * self.group), 1)
        groups = ceil_div(rows, self.group)
        each = groups * key_bytes + self._row_bytes + query_bytes
        queries = max(min(key_room // each, MOST_KEYS_A_LAUNCH // groups), 1)
        if rows < m or queries < n:
            # Whole tiles of queries waste nothing.
            return Extent(1, queries // 128 * 128 or queries, rows)
        padded = (m + 2 * PADDING) * prepared + PADDING * self._row_bytes
        return Extent(max(min(batches, queries // n, corpus_room // max(padded, 1)), 1), n, m)

    def fits_in_one_piece(self, query_bytes: int) -> bool:
        problem = self.problem
        whole = Extent(problem.batches, problem.n, problem.m)
        if self.is_prefilter and math.prod(whole) * problem.d > tuning.MOST_REPEATED_TERMS:
            return False
        return self.block_size(whole, problem.reuse > 0, query_bytes) == whole

    def search_rows(self, job: Job, pairs: Pairs) -> SearchRows:
        """A corpus is not kept prepared if that would take over half of the memory that is free."""
        launcher, corpus = Launcher(self.problem.engine.gpu, job, pairs.x, pairs.y), pairs.corpus

        def fits() -> bool:
            size = pairs.y.shape[0] * pairs.y.shape[1] * self._row_bytes
            return size <= job.max_memory // 2 or 2 * size <= free_memory(job.xp, job.device)

        corpus = corpus if corpus is not None and corpus.derived(("gpu fits", self.kernel), fits) else None
        return SearchRows(launcher, *launcher.readable(pairs.x, pairs.y), pairs.allow, corpus)

    def in_one_piece(
        self, search: SearchRows, key: Hashable, results: Sequence[Array], finish: Callable[[GroupKeys], None]
    ) -> None:
        """Has `finish` fill the `results` from the keys of all queries, as captured launches."""
        launcher, filters, kept = search.launcher, search.allow.arrays, self._kept(search)
        radii = () if search.radii is None else (search.radii,)
        launcher.captured(
            (self, key, *map(launcher.gpu.strides, filters)),
            (search.x, search.y, *filters, *radii, *results, *(kept.arrays if kept else ())),
            lambda: finish(self._keys(search, kept or self._prepare(search))),
        )
        _release(launcher, kept)

    def in_steps(self, search: SearchRows, step: int) -> Iterator[tuple[slice, GroupKeys]]:
        """The keys of `step` queries at a time."""
        prepared = self._kept(search) or self._prepare(search)
        for queries in spans(search.x.shape[1], step):
            yield queries, self._keys(search.window(queries), prepared)
        _release(search.launcher, prepared)

    def _kept(self, search: SearchRows) -> PreparedCorpus | None:
        def prepare() -> PreparedCorpus:
            prepared = self._prepare(search)
            # Later searches may run on other streams.
            search.launcher.gpu.wait(search.launcher.stream)
            return prepared

        if search.corpus is None or self.kernel == "pairwise":
            return None
        return search.corpus.derived(("gpu", self.kernel), prepare)

    def _prepare(self, search: SearchRows) -> PreparedCorpus:
        launcher, side, quantiser = search.launcher, self._tiling and self._tiling.b, Centring()
        if self.kernel == "pairwise":
            return PreparedCorpus()
        if self.kernel == "simt":
            rows = operands.panels(launcher, side, search.y, self._simt_shape(1).others)
        else:
            quantiser = operands.quantiser_for(launcher, search.y)
            rows = _operand(launcher, side, search.y, quantiser, error_bounds.distance_bound_of_row)
        arrays = [array for array in (rows.data, rows.scalars, *quantiser) if array is not None]
        return PreparedCorpus(rows, quantiser, arrays, launcher.stream)

    def _keys(self, search: SearchRows, prepared: PreparedCorpus) -> GroupKeys:
        launcher, (batches, n, m) = search.launcher, search.extent
        keys = launcher.empty((batches * n, ceil_div(m, self.group)), f"int{8 * self._key_bytes}")
        if prepared.rows is None:
            arguments = raw_rows(search.x), raw_rows(search.y), keys, search.kernel_filter, batches * n * m
            launcher.launch_pairwise(pairwise_keys, launcher.programs_for(batches * n * m), *arguments)
        elif self.kernel == "simt":
            self._by_simt(search, keys, prepared.rows)
        else:
            _by_tensor_cores(search, keys, self.group, prepared)
        return GroupKeys(search, keys, self.group, self.is_prefilter, prepared.quantiser.scale)

    def _simt_shape(self, queries: int) -> tile_shapes.SimtShape:
        spread = 32 if queries <= 64 else 128 if queries < 2048 else 512
        problem, capability = self.problem, self.problem.engine.gpu.capability
        return tile_shapes.simt_shape(capability, self._tiling, problem.item_bytes, problem.d, spread, True)

    def _by_simt(self, search: SearchRows, keys: Array, y: PreparedRows) -> None:
        launcher, (batches, n, m), allow = search.launcher, search.extent, search.kernel_filter
        tiling, d, shape = self._tiling, launcher.d, self._simt_shape(n)
        x, bands = operands.panels(launcher, tiling.a, search.x, shape.queries), ceil_div(n, shape.queries)
        by_accumulator = tiling.geometry != "product" and needs_only_accumulator(tiling)
        chunk = max(tile_shapes.simt_chunk(launcher.gpu, shape, batches * bands * m, d), self.group)
        launcher.launch(
            simt_keys,
            batches * bands * ceil_div(m, chunk),
            *(x, y, keys, allow, chunk, d, operands.summed_apart(d), launcher.parameters),
            TILE=tile_functions(launcher.graph, tiling),
            SHAPE=shape,
            GROUP=self.group,
            BY_ACCUMULATOR=launcher.graph.monotone and by_accumulator,
            num_warps=shape.warps,
            maxnreg=shape.registers,
        )
        if tiling.recompute is not None:
            count, settings = math.prod(keys.shape), tile_shapes.fallback_settings(d, launcher.element_bytes)
            arguments = raw_rows(search.x), raw_rows(search.y), keys, allow, count, self.group
            launcher.launch_pairwise(recompute_keys, ceil_div(count, 512), *arguments, **settings, BLOCK=512)


def _operand(launcher: Launcher, side: Side, rows: Array, quantiser: Centring, bound: Any) -> PreparedRows:
    """`bound` is the one for a distance, which differs between queries and corpus rows."""
    bound = error_bounds.product_bound_of_row if launcher.tiling.geometry == "product" else bound
    return operands.tensor_core_operand(launcher, side, rows, LARGEST_TENSOR_CORE_TILE, quantiser, bound, 0)


def _by_tensor_cores(search: SearchRows, keys: Array, group: int, corpus: PreparedCorpus) -> None:
    launcher, (batches, n, m), graph = search.launcher, search.extent, search.launcher.graph
    x = _operand(
        launcher, launcher.tiling.a, search.x, corpus.quantiser, error_bounds.distance_bound_of_query
    )
    depth, by_value = operands.padded_length(launcher, matrix=False), graph.surrogate_bound is None
    shape = tile_shapes.search_shape(launcher.gpu, graph.packed, depth, n, by_value and not graph.packed)
    launcher.launch(
        tensor_core_keys,
        batches * ceil_div(n, shape.rows) * ceil_div(m, shape.columns * shape.span),
        *operands.loadable(shape, x, corpus.rows),
        *(keys, search.kernel_filter, depth // shape.depth, launcher.parameters),
        TILE=tile_functions(graph, launcher.tiling, launcher.may_finish_roughly),
        GROUP=group,
        BOUND_VALUE=by_value,
        **shape.settings,
    )


def _release(launcher: Launcher, prepared: PreparedCorpus | None) -> None:
    """Once an index is dropped, its memory is reused in the order of the stream that allocated it."""
    if prepared and prepared.stream not in (None, launcher.stream):
        launcher.gpu.wait(launcher.stream)
