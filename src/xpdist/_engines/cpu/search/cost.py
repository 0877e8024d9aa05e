"""The cost model of searches: it counts the operations of a plan, and `tuning.SEARCH_COSTS` prices them.

The time is linear in the prices, which is what lets benchmarks/tuning.py fit them.
"""

from __future__ import annotations

import math

from xpdist._engines.cpu import tuning
from xpdist._engines.cpu.kernels.search.materialise import L2_BYTES
from xpdist._engines.cpu.search.plans import Search, SearchPlan
from xpdist._engines.cpu.search.producers import tile_shape
from xpdist._engines.cpu.tasks import native_threads_for, threads_for
from xpdist._engines.cpu.tuning import SearchCosts


def seconds(search: Search, plan: SearchPlan, hits: float = 0) -> float:
    """`hits` is the number of rows that each query of a radius search is taken to find."""
    serial, shared = nanoseconds(search, plan, hits, tuning.SEARCH_COSTS)
    return (serial + shared / threads_of(search, plan, shared)) * 1e-9


def work_of(search: Search, plan: SearchPlan) -> int:
    """The work that the plan's threads share."""
    return int(nanoseconds(search, plan, 0, tuning.SEARCH_COSTS)[1] * tuning.WORK_A_NANOSECOND) + 1


def threads_of(search: Search, plan: SearchPlan, shared: float) -> int:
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


def nanoseconds(search: Search, plan: SearchPlan, hits: float, price: SearchCosts) -> tuple[float, float]:
    """The time that more threads would not shorten, and the time that threads share."""
    problem, program, batches, n, m, d, k = search
    # A kept corpus is prepared once. As in the ski rental problem, a call is charged its share of the
    # queries so far, so that the corpus is prepared as soon as doing so at the start would have paid.
    charged = min(n / problem.reuse, 1) if plan.keeps_prepared else 1
    found, streams, is_int8 = k or hits, plan.selection != "materialise", plan.prefilter == "int8"
    serial = price.streaming if streams else price.materialising
    query = price.query + found * (price.entry + math.log2(found + 1) * price.sorted_entry)
    if plan.prefilter == "k-d tree":
        query += tuning.BOXES_A_FEATURE**d * math.sqrt(found + 4) * price.tree_box + 2 * found * price.candidate
        return serial, n * query + charged * m * math.log2(m) * price.tree_row

    # These are the times to produce a pair's value, to prepare a query, and to prepare a corpus row.
    row_bytes = d * program.stored.size
    vectors = row_bytes / program.machine.vector_bytes
    row = len(program.row_reductions) * (vectors * price.prologue_vector + price.prologue_row)
    steps = d / 8 if program.graph.packed else -(-d // program.partials)
    pair = single = steps * program.term_cost * price.single_term + price.single_pair
    rescored = 0.0
    if is_int8:
        row += vectors * price.encoded_vector + price.encoded_row
        query, row_bytes = query + row, d
        rescored = price.rescored_pair + vectors * price.rescored_vector
        pair = (
            n + -n % 4 if n > 2 else n
        ) / n * d / program.machine.vector_bytes * price.int8_vector + price.int8_pair
        serial += charged * price.quantiser * (program.tiling.geometry == "difference")
    elif plan.tiles == "single pairs":
        pair, row = single + price.streamed_single * streams + price.short_single * d * (program.partials == 1 and not streams) + row * (2 if streams or program.partials < program.lanes else 1) * 1.0, 0
        # Streaming scores only the pairs that a mask allows.
        pair /= 2 if streams and problem.filter.mask else 1
    else:
        shape, query = tile_shape(search, plan.tiles), query + row
        if plan.tiles == "unpacked":
            pair = vectors * program.term_cost * price.unpacked_term + price.unpacked_pair
        else:
            row += vectors * price.packed_vector + price.packed_row
            pair = (
                vectors * program.term_cost * price.packed_term
                + program.partials / program.lanes * price.partial
            )
        if program.graph.packed:
            pair = vectors * price.bit_vector + price.bit_pair
        if plan.prefilter:
            pair, row = pair * tuning.UNPRUNED_SHARE, row + price.ordered_row
        pair *= (n + -n % shape.height) * (m + -m % shape.width) / (n * m)
        if shape.height == 1:
            pair += vectors * price.low_vector

    size = m * row_bytes
    uncached, in_memory = row_bytes * _beyond(size, L2_BYTES), row_bytes * _beyond(size, tuning.L3_BYTES)
    is_few = n <= tuning.FEW_QUERIES and k and batches == 1
    is_whole = plan.keeps_prepared or (not streams and (is_int8 or not is_few))
    row += is_whole * (is_int8 or plan.tiles == "packed") * uncached * price.written_byte
    row = row * charged + uncached * price.l3_byte
    if is_int8:
        rescored += price.rescored_ram * vectors * _beyond(m * d * program.stored.size, tuning.L3_BYTES) + price.rescored_long * vectors * math.sqrt(d) + price.rescored_far * vectors * _beyond(m * d * program.stored.size, L2_BYTES)
    if not streams:
        row += in_memory * price.prefetched_byte * (1 if not is_few else 1 / (1 + n * 0.25))
        value = 4 if is_int8 else program.real.size
        pair += value / program.machine.vector_bytes * price.stored_vector + is_int8 * price.estimate
        if is_int8:
            query += found * price.res_pair + price.res_query + found * price.res_vector * vectors
        if not is_few:
            pair += uncached * price.reread_l3 + in_memory * price.reread_byte + value * _beyond(m * value * min(n, 32), L2_BYTES) * price.spilled_byte
        return serial, batches * (n * (m * pair + query + found * rescored) + m * row)

    row += in_memory * price.memory_byte
    pair += price.compared_vector / program.lanes * (not is_int8)
    # Among rows in a random order, row i is one of the k best so far with probability k / i.
    candidates = k * (1 + math.log(m / k)) if k else hits
    if plan.sampled_thresholds:
        stride, rank = sample_for(k)
        candidates = rank * (1 + math.log(m / stride / rank)) + k * (1 + math.log(max(rank * stride / k, 1)))
        serial, pair, row = serial + price.streaming, pair * (1 + 1 / stride), row * (1 + 1 / stride)
    if plan.each_pair_once:
        band = min(triangle_band(n), n // 2 + 1)
        pair, row = (pair + price.second_offer) * (1 + band / n) / 2, row * (1 + n / band) / 2
    query += candidates * (price.candidate + rescored) + (k > 0) * min(m, 64) * rescored
    return serial, batches * (n * (m * pair + query) + m * row)


def _beyond(size: int, cache: int) -> float:
    """The share of so many bytes that does not stay in a cache."""
    return 1 - cache / size if size > cache else 0
