"""The cost model: the time that each kernel should take, and the sizes that follow from those times.

Costs are in the terms of tuning.py. A cost is infinite if the kernel gives the right result but never pays.
"""

from __future__ import annotations

import math

from xpdist._engines.gpu import tuning
from xpdist._engines.gpu.tile_shapes import round_up, unpacked_shape
from xpdist._engines.problem import Problem

# GPUs of these compute capabilities have float64 tensor cores.
FLOAT64_CAPABILITIES = (80, 90)
# One running float64 sum of more features than this would miss the promised 1e-12.
MOST_FLOAT64_FEATURES = 4096


def suits_tensor_cores(problem: Problem) -> bool:
    """Only a formula that is monotone in its sum is known to tolerate their rounding. Counts have none."""
    graph = problem.graph
    assert graph is not None
    return bool(graph.tiling and graph.tiling.geometry) and (graph.packed or graph.monotone)


def _row_length(problem: Problem) -> int:
    """The elements in which a row is read. Packed rows are read in words of four bytes where they can be."""
    assert problem.graph is not None
    return problem.d // 4 if problem.graph.packed and problem.d % 4 == 0 else problem.d


def _in_tiles(problem: Problem, rows: int, columns: int, sides: tuple[int, int] | None = None) -> int:
    """The pairs in tiles of that shape. A few tiles take as long as enough to fill the GPU."""
    n, m = sides or (problem.n, problem.m)
    pairs = problem.batches * round_up(n, rows) * round_up(m, columns)
    return max(pairs, problem.engine.gpu.processors * tuning.PAIRS_A_PROCESSOR)


def pairwise(problem: Problem) -> float:
    pairs = problem.batches * problem.n * problem.m
    return pairs * max(_row_length(problem), tuning.SHORTEST_ROW) * tuning.PAIRWISE_COST


def _preparing(problem: Problem) -> int:
    features = problem.batches * (problem.n + problem.m) * _row_length(problem)
    return features * tuning.PREPARING_COST + tuning.LAUNCH_COST


def unpacked(problem: Problem) -> float:
    graph, sides = problem.graph, (min(problem.n, problem.m), max(problem.n, problem.m))
    assert graph is not None
    assert graph.tiling is not None
    shape = unpacked_shape(graph.tiling, problem.item_bytes, problem.n, problem.m)
    passes = _in_tiles(problem, shape.held, shape.spread, sides) * graph.fast_path.depth
    return passes * (problem.d + tuning.SHORTEST_ROW) * tuning.UNPACKED_COST


def simt(problem: Problem, *, stores: bool) -> float:
    """Unless it `stores` every value, the kernel keeps only the best of each group."""
    return _preparing(problem) + _in_tiles(problem, 16, 128) * (problem.d + stores * tuning.EPILOGUE_COST)


def int8_tensor_cores(problem: Problem) -> float:
    pairs = problem.batches * round_up(problem.n, 64) * round_up(problem.m, 128)
    return _preparing(problem) + pairs * (8 * problem.d // tuning.BITS_A_TERM + tuning.BIT_EPILOGUE_COST)


def float_tensor_cores(problem: Problem) -> float:
    if problem.d < tuning.FEWEST_FEATURES[problem.dtype]:
        return math.inf
    each = problem.d / tuning.TENSOR_CORE_SPEEDUP[problem.dtype] + tuning.EPILOGUE_COST
    return _preparing(problem) + _in_tiles(problem, 128, 128) * each


def prefilter(problem: Problem) -> float:
    """A search whose first pass is one float16 product, where a float32 matrix needs three."""
    batches, n, m, d = problem.batches, problem.n, problem.m, problem.d
    if d < tuning.FEWEST_FEATURES["float32"] or m * d < tuning.QUERY_COST:
        return math.inf
    products = batches * n * m * d / (3 * tuning.TENSOR_CORE_SPEEDUP["float32"])
    if problem.reuse:
        # An index has its rows ready, and the GPU multiplies while the host queues the later launches.
        return max(products, tuning.LAUNCH_COST) if pairwise(problem) > tuning.LAUNCH_COST else math.inf
    # Rows are padded for tensor cores, whereas the SIMT kernel stores a key for each row of a short corpus.
    padding = batches * (n + m) * (round_up(d, 64) - d) * tuning.PREPARING_COST // 2
    saved = batches * round_up(n, 32) * (m * d + min(m, tuning.UNGROUPED_ROWS) * tuning.EPILOGUE_COST)
    pays = simt(problem, stores=False) < pairwise(problem) and saved > padding + tuning.LAUNCH_COST
    return _preparing(problem) + products if pays else math.inf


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
