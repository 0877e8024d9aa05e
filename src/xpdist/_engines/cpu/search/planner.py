"""The plans that can run a search within its memory, with the time that each should take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from xpdist._base.cache import remembered
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.prefilter import codes
from xpdist._engines.cpu.kernels.prefilter.products import has_int8_dot
from xpdist._engines.cpu.kernels.program import LONG_ROW_VECTORS
from xpdist._engines.cpu.kernels.search.kd_tree import supports_kd_tree
from xpdist._engines.cpu.kernels.search.selection import WORD
from xpdist._engines.cpu.kernels.search.streaming import has_popcount_bound
from xpdist._engines.cpu.search.cost import sample_for, seconds
from xpdist._engines.cpu.search.materialise import Materialise, materialise_for
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem, TileKind
from xpdist._engines.cpu.search.streaming_tasks import streaming_for
from xpdist._engines.cpu.search.symmetry import rounds_symmetrically

SMALLEST_PLAN = SearchPlan("streaming", "single pairs")


def search_estimates(search: SearchProblem) -> dict[SearchPlan, float]:
    """Unless some are forced, plans that could not be chosen anyway are not checked against the memory."""
    found = all_estimates(search)
    if search.problem.forced:
        return {plan: estimate for plan, estimate in found.items() if _fits(search, plan)}
    best = quickest(search, found) or SMALLEST_PLAN
    return {plan: estimate for plan, estimate in found.items() if plan == best or estimate > found[best]}


def quickest(search: SearchProblem, estimates: Mapping[SearchPlan, float]) -> SearchPlan | None:
    """The quickest of these plans that stays within the memory."""
    for plan in sorted(estimates, key=estimates.__getitem__):
        if _fits(search, plan):
            return plan
    return None


def all_estimates(search: SearchProblem) -> dict[SearchPlan, float]:
    """They are remembered for a rounded number of rows, as a growing index has more at every search."""
    problem, program, batches, n, m, d, k = search
    if not problem.same and m >= tuning.PACKED_BAND:
        dropped = m.bit_length() - tuning.ROW_COUNT_BITS
        m = max(m >> dropped << dropped, k)

    def estimated() -> dict[SearchPlan, float]:
        rounded = search._replace(m=m)
        found = {plan: _estimate(rounded, plan) for plan in _materialising_plans(rounded)}
        # A search that is over before streaming is set up must not spend as long on counting its plans.
        least = min(found.values(), default=math.inf)
        is_tiny = not problem.forced and least < tuning.SEARCH_COSTS.streaming * 1e-9
        for plan in [SMALLEST_PLAN] if is_tiny else _streaming_plans(rounded):
            found[plan] = _estimate(rounded, plan)
        return found

    rest = problem.threads, problem.reuse, problem.same, problem.y_shape[0], problem.filter.mask is None
    key = (
        program,
        batches,
        n,
        m,
        d,
        k,
        problem.forced,
        problem.blocks,
        problem.filter.probed,
        problem.sparse_bits,
        *rest,
    )
    return remembered(("search estimates", *key), estimated)


def _estimate(search: SearchProblem, plan: SearchPlan) -> float:
    return seconds(search, plan) if is_prudent(search, plan) else math.inf


def _tile_kinds(search: SearchProblem) -> tuple[TileKind, ...]:
    program = search.program
    if program.graph.tiling is None:
        return ("single pairs",)
    if program.graph.packed or search.d < LONG_ROW_VECTORS * program.lanes:
        return "single pairs", "packed"
    return "single pairs", "packed", "unpacked"


def has_int8(search: SearchProblem) -> bool:
    program, graph = search.program, search.program.graph
    if graph.packed or not graph.monotone or graph.surrogate_bound is None or graph.tiling is None:
        return False
    suitable = graph.tiling.geometry is not None and search.d <= codes.LONGEST_ROW
    return suitable and search.problem.y_shape[0] == 1 and has_int8_dot(program.machine)


def _can_keep(search: SearchProblem) -> bool:
    return search.problem.reuse > 0 and search.problem.y_shape[0] == 1


def _may_keep_panels(search: SearchProblem) -> bool:
    """Panels double a corpus, so a large one keeps them only if it has no use for codes or a tree.

    They are several times the size of compact rows, which keep them only if too short to be read in place.
    """
    is_compact = search.stored_bytes < search.row_bytes
    if (
        not _can_keep(search)
        or search.problem.filter.probed
        or (is_compact and "unpacked" in _tile_kinds(search))
    ):
        return False
    is_small = search.m * search.row_bytes <= tuning.L3_BYTES
    return is_small or not (has_int8(search) or supports_kd_tree(search.program))


def _materialising_plans(search: SearchProblem) -> Iterator[SearchPlan]:
    if search.is_listed:
        # Each query must be in one block, and its values must fit in a task's scratch.
        if search.k and search.problem.filter.grouped and search.problem.blocks.widest <= tuning.WIDEST_PART:
            yield from (SearchPlan("materialise", tiles) for tiles in _tile_kinds(search))
        return
    may_keep = _may_keep_panels(search)
    for tiles in _tile_kinds(search):
        yield SearchPlan("materialise", tiles)
        if may_keep and tiles != "single pairs":
            yield SearchPlan("materialise", tiles, None, True)
    if search.k and search.batches == 1 and has_int8(search):
        yield SearchPlan("materialise", "single pairs", "int8", _can_keep(search))


def _streaming_plans(search: SearchProblem) -> Iterator[SearchPlan]:
    program, kept = search.program, _can_keep(search)
    exact = [SearchPlan("streaming", tiles) for tiles in _tile_kinds(search)]
    fallback = min(exact, key=lambda plan: seconds(search, plan)).tiles
    if has_popcount_bound(program) and not search.is_listed:
        exact.append(SearchPlan("streaming", "packed", "popcount"))
    # Beyond 2**24 bits, float32 could not hold the counts that the bound subtracts.
    if has_popcount_bound(program) and tuning.LEAST_FOLDED_BYTES <= search.d <= 2**21:
        exact += [plan._replace(folded_bits=True) for plan in exact[1:]]
    plans = exact + [plan._replace(keeps_prepared=True) for plan in exact[1:] if _may_keep_panels(search)]
    if has_int8(search):
        plans.append(SearchPlan("streaming", fallback, "int8", kept))
    if search.is_listed:
        yield from plans
        return
    if search.batches == 1 and supports_kd_tree(program):
        yield SearchPlan("streaming", fallback, "k-d tree", kept)
    is_symmetric = search.problem.same and search.batches == 1 and rounds_symmetrically(program.graph)
    for plan in plans:
        yield plan
        if search.k and search.batches == 1 and search.m >= math.prod(sample_for(search.k)):
            yield plan._replace(sampled_thresholds=True)
        if is_symmetric and plan.tiles != "single pairs" and plan.prefilter != "popcount":
            yield plan._replace(each_pair_once=True)


def is_prudent(search: SearchProblem, plan: SearchPlan) -> bool:
    """Whether a plan may be chosen unasked, in view of what the cost model does not count."""
    search = search.typical
    # Single pairs compile soonest, and for so few no other plan could be noticeably quicker.
    if search.batches * search.n * search.m * search.program.single_work(search.d) <= tuning.FEW_PAIRS:
        return plan.tiles == "single pairs" and plan.prefilter is None
    # Among rows of very few features, neighbours often lie closer together than int8 codes can resolve.
    if plan.prefilter == "int8" and search.d < tuning.LEAST_INT8_FEATURES:
        return False
    is_exposed = plan.selection == "streaming" and plan.prefilter != "k-d tree" and not plan.each_pair_once
    if not is_exposed or plan.sampled_thresholds or not search.k or search.batches > 1 or search.is_listed:
        return True
    # If rows come ever nearer, each is a candidate. Sampled thresholds prevent that at little cost.
    return (
        search.n * search.k < tuning.SAMPLED_PLACES
        or search.m < tuning.SAMPLED_CORPUS * sample_for(search.k)[0]
    )


def queries_with_room_for_hits(search: SearchProblem) -> int:
    """How many queries a materialised radius search takes at a time, as each may hit every row."""
    room = min(search.problem.max_memory // 3, tuning.MOST_LIST_BYTES)
    return min(room // (search.m * (search.program.real.size + 8)), search.n)


def _fits(search: SearchProblem, plan: SearchPlan) -> bool:
    problem = search.problem
    if plan.selection == "streaming":
        return streaming_for(search, plan).fits
    if search.k:
        # No thread needs many times the bytes of all rows and values, which spares a small search the count.
        sizes = (search.n + search.m + WORD) * (search.row_bytes + search.n * 8 + WORD)
        is_small = 16 * sizes * min(problem.threads, search.batches * search.n) <= problem.max_memory
        return is_small or materialise_for(search, plan).memory <= problem.max_memory
    queries = queries_with_room_for_hits(search)
    if queries < min(search.n, tuning.FEW_QUERIES):
        return False
    return Materialise(search._replace(n=queries), plan).memory <= problem.max_memory * 2 // 3
