"""The cost model: the time that each kernel should take, and the sizes that follow from those times.

Costs are in the terms of tuning.py. A cost is infinite if the kernel gives the right result but never pays.
"""

from __future__ import annotations

import math

from xpdist._engines.gpu import generations, tuning
from xpdist._engines.gpu.tile_shapes import ScanKernel, round_up, unpacked_shape
from xpdist._engines.problem import Problem

# One running float64 sum of more features than this would miss the promised 1e-12.
MOST_FLOAT64_FEATURES = 4096


def kernel_costs(problem: Problem) -> dict[str, float]:
    """The cost of each kernel that can compute the pairs. Tensor cores are named by their operands."""
    graph, batches, n, m, d = problem.graph, problem.batches, problem.n, problem.m, problem.d
    assert graph is not None
    # Packed rows are read in words of four bytes where they can be.
    length = d // 4 if graph.packed and d % 4 == 0 else d
    features: float = batches * n * m * max(length, tuning.SHORTEST_ROW)
    costs = {"pairwise": features * tuning.PAIRWISE_COST}
    capability = problem.engine.gpu.capability
    if problem.kind == "listed" or graph.tiling is None:
        return costs
    if graph.packed and not (graph.tiling.geometry and generations.multiplies_bytes(capability)):
        return costs
    preparing = batches * (n + m) * length * tuning.PREPARING_COST + tuning.LAUNCH_COST
    if graph.packed:
        each = 8 * d // tuning.BITS_A_TERM + tuning.BIT_EPILOGUE_COST
        return costs | {"int8": preparing + batches * round_up(n, 64) * round_up(m, 128) * each}

    def in_tiles(pairs: int) -> int:
        """A few tiles take as long as enough to fill the GPU."""
        return max(batches * pairs, problem.engine.gpu.processors * tuning.PAIRS_A_PROCESSOR)

    # Only a formula that is monotone in its sum is known to tolerate the rounding of tensor cores.
    multiplies = (
        graph.tiling.geometry is not None and graph.monotone and generations.multiplies_floats(capability)
    )
    simt_pairs = in_tiles(round_up(n, 16) * round_up(m, 128))
    if problem.reduction != "store":
        costs["simt"] = preparing + simt_pairs * d
        return costs | {"float16": _prefilter(problem, costs, preparing)} if multiplies else costs
    shape = unpacked_shape(graph.tiling, problem.item_bytes, n, m)
    pairs = in_tiles(round_up(min(n, m), shape.held) * round_up(max(n, m), shape.spread))
    # That kernel alone loads rows without converting them.
    if not problem.is_compact:
        costs["unpacked"] = pairs * graph.fast_path.depth * (d + tuning.SHORTEST_ROW) * tuning.UNPACKED_COST
    costs["simt"] = preparing + simt_pairs * (d + tuning.EPILOGUE_COST)
    has_float64 = capability in generations.FLOAT64_TENSOR_CORES and d <= MOST_FLOAT64_FEATURES
    if multiplies and (problem.dtype == "float32" or has_float64):
        each_pair = d / tuning.TENSOR_CORE_SPEEDUP[problem.dtype] + tuning.EPILOGUE_COST
        costs["float"] = preparing + in_tiles(round_up(n, 128) * round_up(m, 128)) * each_pair
        # Which of the two tile kernels is quicker depends on the length of the rows alone.
        costs["float" if d < tuning.FEWEST_FEATURES[problem.dtype] else "simt"] = math.inf
    return costs


def scan_costs(problem: Problem) -> dict[ScanKernel, float]:
    """The cost of each way to scan all pairs. Only the GPU knows how many of them any groups leave."""
    graph, pairs = problem.graph, problem.batches * round_up(problem.n, 32) * problem.m
    assert graph is not None
    costs: dict[ScanKernel, float] = {"pairs": kernel_costs(problem)["pairwise"]}
    if graph.tiling is not None and not graph.packed and not problem.is_compact:
        costs["unpacked"] = pairs * graph.fast_path.depth * problem.d * tuning.UNPACKED_COST
    return costs


def _prefilter(problem: Problem, others: dict[str, float], preparing: float) -> float:
    """A search whose first pass is one float16 product, where a float32 matrix needs three."""
    batches, n, m, d = problem.batches, problem.n, problem.m, problem.d
    if d < tuning.FEWEST_FEATURES["float32"] or m * d < tuning.QUERY_COST:
        return math.inf
    products = batches * n * m * d / (3 * tuning.TENSOR_CORE_SPEEDUP["float32"])
    if problem.reuse:
        # An index has its rows ready, and the GPU multiplies while the host queues the later launches.
        return max(products, tuning.LAUNCH_COST) if others["pairwise"] > tuning.LAUNCH_COST else math.inf
    # Rows are padded for tensor cores, whereas the SIMT kernel stores a key for each row of a short corpus.
    padding = batches * (n + m) * (round_up(d, 64) - d) * tuning.PREPARING_COST // 2
    saved = batches * round_up(n, 32) * (m * d + min(m, tuning.UNGROUPED_ROWS) * tuning.EPILOGUE_COST)
    pays = others["simt"] < others["pairwise"] and saved > padding + tuning.LAUNCH_COST
    return preparing + products if pays else math.inf


def most_candidates(m: int, d: int) -> int:
    """Beyond this many for one query, an exact first pass costs less than rescoring and sorting them."""
    return m * d // (3 * tuning.PAIRWISE_COST * d // 2 + tuning.SORTING_COST) + tuning.SPARE_CANDIDATES


def candidate_room(max_memory: int) -> int:
    """How many candidates the scratch holds at once."""
    return max(int(max_memory * (1 - tuning.CORPUS_SHARE - tuning.KEY_SHARE)) // tuning.BYTES_A_CANDIDATE, 1)


def neighbour_room(max_memory: int, queries: int, k: int) -> int:
    """Places to append the candidates of all but hard queries to, or 0 if there cannot be so many."""
    # Appended candidates are sorted in one pass, which takes no copies.
    most = 3 * candidate_room(max_memory)
    if 8 * k > tuning.LONGEST_APPEND or 3 * queries * k > most:
        return 0
    expected = queries * (tuning.PLACES_A_NEIGHBOUR * k + tuning.PLACES_A_QUERY) + tuning.SPARE_PLACES
    return min(queries * tuning.LONGEST_APPEND, expected, most)


def hit_room(max_memory: int, queries: int, longest: int) -> int:
    """The same for `within`, where a query may append at most `longest`."""
    expected = queries * tuning.HITS_A_QUERY + tuning.SPARE_HITS
    return min(queries * longest, expected, 2 * candidate_room(max_memory))
