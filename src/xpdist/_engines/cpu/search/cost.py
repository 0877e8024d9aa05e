"""The cost model of searches: it counts the operations of a plan, and `tuning.SEARCH_COSTS` prices them.

The time is linear in the prices, which is what lets benchmarks/tuning.py fit them.
"""

from __future__ import annotations

import math

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.prefilter.seeds import MOST_SEEDING_ROWS
from xpdist._engines.cpu.kernels.search.materialise import L2_BYTES
from xpdist._engines.cpu.kernels.search.selection import WORD
from xpdist._engines.cpu.kernels.tiles.microkernel import TileShape
from xpdist._engines.cpu.search.plans import SearchPlan, SearchProblem
from xpdist._engines.cpu.search.producers import int8_shape, tile_shape
from xpdist._engines.cpu.tasks import native_threads_for, threads_for
from xpdist._engines.cpu.tuning import SearchCosts


def seconds(search: SearchProblem, plan: SearchPlan, hits: float = 0) -> float:
    """`hits` is the number of rows that each query of a radius search is taken to find."""
    serial, shared = nanoseconds(search, plan, hits, tuning.SEARCH_COSTS)
    return (serial + shared / threads_of(search, plan, shared)) * 1e-9


def work_of(search: SearchProblem, plan: SearchPlan) -> int:
    """The work that the plan's threads share."""
    return int(nanoseconds(search, plan, 0, tuning.SEARCH_COSTS)[1] * tuning.WORK_A_NANOSECOND) + 1


def threads_of(search: SearchProblem, plan: SearchPlan, shared: float) -> int:
    count = native_threads_for if plan.selection == "materialise" else threads_for
    return count(int(shared * tuning.WORK_A_NANOSECOND), search.problem.threads)


def sample_for(k: int) -> tuple[int, int]:
    """The stride of the rows that are sampled, and the rank among them that very likely leaves k rows."""
    stride = tuning.SAMPLE_STRIDES[k > tuning.SAMPLE_STRIDES[1]]
    expected = k / stride
    return stride, min(math.ceil(expected + tuning.SAMPLE_DEVIATIONS * math.sqrt(expected) + 2), k)


def triangle_band(n: int) -> int:
    """Tall bands compute more pairs twice on the diagonal, and short ones pack the rows more often."""
    return math.isqrt(n * tuning.PACKED_BAND // 2)


def nanoseconds(
    search: SearchProblem, plan: SearchPlan, hits: float, price: SearchCosts
) -> tuple[float, float]:
    """The time that more threads would not shorten, and the time that threads share."""
    problem, program, batches, n, m, d, k = search = search.typical
    # A kept corpus is prepared once. As in the ski rental problem, a call is charged its share of the
    # queries so far, so that the corpus is prepared as soon as doing so at the start would have paid.
    charged = min(n / problem.reuse, 1) if plan.keeps_prepared else 1
    if search.is_listed and plan.keeps_prepared:
        # The whole corpus is prepared, however little of it the blocks cover. That costs little beside
        # cutting it into cells, so a corpus that is probed is not charged.
        charged = (not problem.filter.probed) * min(problem.n / problem.reuse, 1) * problem.m / (batches * m)
    found, streams, is_int8 = k or hits, plan.selection != "materialise", plan.prefilter == "int8"
    serial = price.streaming if streams else price.materialising
    sorting = price.query + found * (price.entry + math.log2(found + 1) * price.comparison)
    if plan.prefilter == "k-d tree":
        boxes = tuning.BOXES_A_FEATURE**d * math.sqrt(found + 4)
        query = sorting + boxes * price.tree_box + 2 * found * price.candidate
        return serial, n * query + charged * m * math.log2(m) * price.tree_row

    pair, query, row = _producing(search, plan, price)
    vectors = search.row_bytes / program.machine.vector_bytes
    read: float = d if is_int8 else search.stored_bytes
    if plan.keeps_prepared:
        read *= _unfolded_share(search, plan)
    past_l2, past_l3 = read * _beyond(m * read, L2_BYTES), read * _beyond(m * read, tuning.L3_BYTES)
    is_one_band = batches == 1 and k > 0 and n <= tuning.FEW_QUERIES
    if (is_int8 or plan.tiles == "packed") and (plan.keeps_prepared or not (streams or is_one_band)):
        row += past_l2 * price.written_byte
    query, row = query + sorting, row * charged + past_l2 * price.l3_byte
    if search.is_listed:
        row += read * _beyond(problem.m * read, tuning.L3_BYTES) * price.memory_byte
    # A pair that passes the int8 prefilter is scored on its own, for which its row may have to be fetched.
    rescoring = fetching = 0.0
    if is_int8:
        serial += charged * price.quantiser * (program.tiling.geometry == "difference")
        rescoring = price.rescored_pair + vectors * price.rescored_vector
        fetched = search.stored_bytes / program.machine.vector_bytes
        fetching = fetched * _beyond(m * search.stored_bytes, L2_BYTES) * price.fetched_vector

    if not streams:
        value = 4 if is_int8 else program.real.size
        pair += value / program.machine.vector_bytes * price.stored_vector
        query += found * (tuning.RESCORED_A_PLACE * rescoring + fetching)
        if is_one_band:
            # The kernel prefetches, so the more queries there are, the less it waits for the rows.
            row += past_l3 * price.prefetched_byte / (4 + n)
        else:
            stored = m * value * min(n, tuning.FEW_QUERIES)
            pair += past_l3 * price.reread_byte + value * _beyond(stored, L2_BYTES) * price.spilled_byte
            row += past_l3 * price.memory_byte
        return serial, batches * (n * (m * pair + query) + m * row)

    pair, row = (
        pair + (not is_int8) * price.compared_vector / program.lanes,
        row + past_l3 * price.memory_byte,
    )
    # Among rows in a random order, row i is one of the k best so far with probability k / i.
    candidates = k * (1 + math.log(m / k)) if k else hits
    unbounded = (k > 0) * min(m, WORD)
    if search.is_listed and is_int8 and 0 < k <= int8_shape(search).width:
        candidates, unbounded = k * (2 + math.log(max(m / MOST_SEEDING_ROWS, 1))), 0
    if plan.sampled_thresholds:
        stride, rank = sample_for(k)
        candidates = rank * (1 + math.log(m / stride / rank)) + k * (1 + math.log(max(rank * stride / k, 1)))
        serial, pair, row = serial + price.streaming, pair * (1 + 1 / stride), row * (1 + 1 / stride)
    if plan.each_pair_once:
        band = min(triangle_band(n), n // 2 + 1)
        pair, row = (pair + price.second_offer) * (1 + band / n) / 2, row * (1 + n / band) / 2
    # The first word of rows meets no threshold. Very long rows lie at much the same distances, so more pass.
    passing = candidates * (1 + (d / tuning.CONCENTRATED_FEATURES) ** 2)
    query += candidates * price.candidate + passing * (rescoring + fetching) + unbounded * rescoring
    return serial, batches * (n * (m * pair + query) + m * row)


def _producing(search: SearchProblem, plan: SearchPlan, price: SearchCosts) -> tuple[float, float, float]:
    """The times to compute or bound the value of a pair, to prepare a query, and to prepare a corpus row."""
    program, d = search.program, search.d
    vectors = search.row_bytes / program.machine.vector_bytes
    prologue = len(program.row_reductions) * (vectors * price.prologue_vector + price.prologue_row)
    if plan.prefilter == "int8":
        shape, encoding = int8_shape(search), prologue + vectors * price.encoded_vector + price.encoded_row
        dots = d / program.machine.vector_bytes / (tuning.DOT_GAIN if program.machine.dots_bytes else 1)
        pair = dots * price.int8_vector + price.int8_bound / shape.lanes
        return pair * _padding(search, shape), encoding, encoding
    if plan.tiles == "single pairs":
        steps = d / 8 if program.graph.packed else ceil_div(d, program.partials)
        pair = steps * program.term_cost * price.single_term + price.lane_sum + 2 * prologue
        if plan.selection == "materialise":
            # Among long rows it works out a query's own reductions only once.
            return pair - prologue * (program.partials == program.lanes), 0, 0
        # Streaming scores only the pairs that a mask allows, which are taken to be half.
        return pair / (2 if search.problem.filter.mask else 1), 0, 0
    shape, row, terms = tile_shape(search, plan.tiles), prologue, vectors * program.term_cost
    if plan.tiles == "unpacked":
        pair = terms * price.unpacked_term + price.lane_sum
    else:
        row += vectors * price.packed_vector + price.packed_row
        pair = terms * price.packed_term + program.partials / program.lanes * price.partial_sum
    if program.graph.packed:
        counted = vectors * _unfolded_share(search, plan)
        pair = counted * price.bit_vector + price.bit_epilogue / program.lanes
    if plan.prefilter == "popcount":
        pair, row = pair * tuning.UNPRUNED_SHARE, row + price.ordered_row
    return (
        pair * _padding(search, shape) + (shape.height == 1) * vectors * price.unshared_vector,
        prologue,
        row,
    )


def _unfolded_share(search: SearchProblem, plan: SearchPlan) -> float:
    """How much of the counting of bits remains. The nearer a threshold is, the more folds rule out."""
    if not plan.folded_bits:
        return 1
    unsettled = search.k * tuning.UNFOLDED_ROWS
    left = unsettled / (unsettled + search.m) if search.problem.sparse_bits else 1 + tuning.FOLDED_SHARE
    return left + (1 - left) * tuning.FOLDED_SHARE


def _padding(search: SearchProblem, shape: TileShape) -> float:
    """How many pairs whole tiles hold for each one that is wanted."""
    return (1 + -search.n % shape.height / search.n) * (1 + -search.m % shape.width / search.m)


def _beyond(size: float, cache: int) -> float:
    """The share of so many bytes that does not stay in a cache."""
    return 1 - cache / size if size > cache else 0
