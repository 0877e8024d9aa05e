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
    """The time that no more threads would shorten, and the time that threads share."""
    problem, program, n, m, d, k = search.problem, search.program, search.n, search.m, search.d, search.k
    queries, rows, row_bytes = search.batches * n, search.batches * m, search.row_bytes
    vectors, is_int8 = row_bytes / program.machine.vector_bytes, plan.prefilter == "int8"
    prologue = len(program.row_reductions) * (vectors * price.prologue_vector + price.prologue_row)
    single = program.single_work(d) * price.single_pair
    serial, query = 0.0, prologue
    if is_int8:
        row = query = prologue + vectors * price.encoded_vector + price.encoded_row
        pair = (
            n + -n % tuning.LOW_TILE if n > 2 else n
        ) / n * d / program.machine.vector_bytes * price.int8_vector + price.int8_pair
        row_bytes = d
        serial = 0.0 if plan.keeps_prepared else price.quantiser
    elif plan.tiles == "single pairs":
        row, pair = 0.0, single
    else:
        shape = tile_shape(search, plan.tiles)
        padding = (n + -n % shape.height) * (m + -m % shape.width) / (n * m)
        if program.graph.packed:
            row, pair = vectors * price.packed_vector, padding * vectors * price.bit_vector
        elif plan.tiles == "packed":
            row, pair = (
                vectors * price.packed_vector,
                padding
                * (
                    vectors * program.term_cost * price.packed_term
                    + program.partials / program.lanes * price.partial
                ),
            )
        else:
            row, pair = (
                0.0,
                padding * (vectors * program.term_cost * price.unpacked_term + price.unpacked_pair),
            )
        row += prologue
        if plan.prefilter == "popcount":
            row, pair = row + price.packed_vector * vectors, pair * 0.8
    share = min(n / problem.reuse, 1) if plan.keeps_prepared else 1
    read = rows * row_bytes * price.memory_byte * (rows * row_bytes > L2_BYTES)
    if plan.keeps_prepared:
        row += row_bytes * price.fresh_byte * (plan.tiles == "packed" or is_int8)
    wanted = k or hits
    if plan.selection == "materialise":
        pair += program.real.size / program.machine.vector_bytes * price.stored_vector
        query += price.selected_list + wanted * price.selected_place
        if is_int8:
            query += k * 3 * single
        if n > tuning.FEW_QUERIES:
            read *= n / 32
        return serial, queries * (m * pair + query) + rows * row * share + read
    candidates = k * (1 + math.log(m / k)) + 16 if k else hits
    serial += price.streaming
    if plan.sampled_thresholds:
        stride, rank = sample_for(k)
        candidates = (
            rank * (1 + math.log(max(m / stride / rank, 1)))
            + k * (1 + math.log(max(rank * stride / k, 1)))
            + 16
        )
        serial += price.streaming
    if plan.each_pair_once:
        pair *= 0.6 + triangle_band(n) / n / 2
        row *= n / triangle_band(n) / 2
    if plan.prefilter == "k-d tree":
        build = m * math.log2(m + 1) * price.tree_row_level * share
        return serial, build + queries * (2**d * price.tree_box + candidates * price.candidate / 2)
    query += price.streamed_list + candidates * (price.candidate + is_int8 * 1.5 * single)
    return serial, queries * (m * pair + query) + rows * row * share + read
