"""Choosing how to compute many pairs: one by one, by a straight or a direct fold, or on tensor cores."""

from __future__ import annotations

from typing import Literal, TypeAlias

from xpdist._engines.gpu.shapes import round_up, straight_shape
from xpdist._engines.gpu.work import Work

Method: TypeAlias = Literal["pairs", "straight", "fold", "products"]

# Costs are in terms of the direct fold: one feature of one pair.
PAIR_COST, PREPARING_COST, SORTING_COST, LAUNCH_COST = 16, 64, 4000, 4 * 10**8
# What a search by bounds spends on each query, beyond what the direct fold does.
QUERY_COST = 2000
# A term straight from the rows, for each pass over them; and finishing and storing a pair of a tile.
STRAIGHT_COST, FINISH_COST = 3, 36
BITS_FOR_A_TERM = 128
# With fewer features the direct fold is as quick as tensor cores.
FEWEST_FEATURES = 16
# These GPUs have float64 tensor cores. One running sum of more features than this would miss 1e-12.
MULTIPLY_DOUBLES, MOST_DOUBLES = (80, 90), 4096


def multiplies(work: Work) -> bool:
    """Whether tensor cores can serve the graph. Only a monotone one is known to tolerate their error."""
    graph = work.graph
    if graph.tiling is None or graph.tiling.geometry is None:
        return False
    return graph.packed or (graph.monotone and work.d >= FEWEST_FEATURES)


def tiles_pay(work: Work, batches: int, n: int, m: int) -> bool:
    """Whether preparing the rows for a tile kernel costs less than it saves."""
    if work.graph.tiling is None or (work.graph.packed and not multiplies(work)):
        return False
    one_by_one = batches * n * m * max(work.d, 16) * PAIR_COST
    preparing = batches * (n + m) * work.d * PREPARING_COST
    if work.graph.packed:
        tiled = batches * round_up(n, 64) * round_up(m, 128) * (work.features // BITS_FOR_A_TERM + 8)
        return tiled + preparing + LAUNCH_COST < one_by_one
    # A few tiles of very long rows would leave most of the GPU idle.
    busy = max(batches * round_up(n, 16) * round_up(m, 128), work.gpu.processors * 8192)
    return busy * work.d + preparing + LAUNCH_COST < one_by_one


def for_matrix(work: Work, batches: int, n: int, m: int) -> Method:
    tiling, d = work.graph.tiling, work.d
    if tiling is None or work.graph.packed:
        return "products" if tiles_pay(work, batches, n, m) else "pairs"

    def busy(short: int, long: int, sides: tuple[int, int] = (n, m)) -> int:
        """The pairs in tiles of that shape. A few tiles take as long as enough to fill the GPU."""
        return max(batches * round_up(sides[0], short) * round_up(sides[1], long), work.gpu.processors * 8192)

    shape = straight_shape(tiling, work.job.item_bytes, n, m)
    straight = busy(shape.held, shape.spread, (min(n, m), max(n, m))) * work.graph.fast_path.depth
    costs: dict[Method, float] = {
        "pairs": batches * n * m * max(d, 16) * PAIR_COST,
        "straight": straight * (d + 16) * STRAIGHT_COST,
    }
    preparing, single = batches * (n + m) * d * PREPARING_COST + LAUNCH_COST, work.job.dtype == "float32"
    doubles = work.gpu.capability in MULTIPLY_DOUBLES and 3 * FEWEST_FEATURES <= d <= MOST_DOUBLES
    if multiplies(work) and (single or doubles):
        costs["products"] = preparing + busy(128, 128) * (d / (7 if single else 2) + FINISH_COST)
    else:
        costs["fold"] = preparing + busy(16, 128) * (d + FINISH_COST)
    return min(costs, key=costs.__getitem__)


def bounds_pay(work: Work, batches: int, n: int, m: int, kept: bool) -> bool:
    """Whether a search should start from float16 bounds. A corpus that is `kept` has them ready."""
    if work.graph.packed or not multiplies(work):
        return False
    if m * work.d < QUERY_COST:
        return False
    if kept:
        return batches * n * m * work.d * PAIR_COST > LAUNCH_COST
    # Rows are padded for tensor cores, and the direct fold stores a key for each of few rows.
    padding = batches * (n + m) * (round_up(work.d, 64) - work.d) * PREPARING_COST // 2
    folding = batches * round_up(n, 32) * (m * work.d + min(m, 256) * FINISH_COST)
    return tiles_pay(work, batches, n, m) and folding > padding + LAUNCH_COST


def most_candidates(work: Work, m: int) -> int:
    """Beyond this many for one query, the direct fold costs less than rescoring and sorting them."""
    return m * work.d // (3 * PAIR_COST * work.d // 2 + SORTING_COST) + 512
