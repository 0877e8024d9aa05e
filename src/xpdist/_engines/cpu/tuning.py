"""Every number by which the CPU engine chooses a plan or cuts it into tasks. None of them changes a result.

*Work* counts operations on one 32-bit lane, as `Program.work` does. benchmarks/tuning.py fits `SEARCH_COSTS`.
"""

from typing import NamedTuple


class SearchCosts(NamedTuple):
    """Nanoseconds for each operation that search/cost.py counts."""

    packed_term: float = 0.103
    unpacked_term: float = 0.0912
    bit_vector: float = 1.11
    int8_vector: float = 0.451
    packed_vector: float = 1.68
    prologue_vector: float = 0.749
    prologue_row: float = 7.16
    encoded_vector: float = 5.67
    encoded_row: float = 9.31
    memory_byte: float = 0.096
    stored_vector: float = 2.34
    candidate: float = 34.7
    tree_box: float = 21.3
    quantiser: float = 180000
    streaming: float = 148000
    materialising: float = 13300
    query: float = 41.5
    tree_row: float = 8.52
    single_term: float = 0.17
    rescored_pair: float = 8.47
    rescored_vector: float = 0.305
    packed_row: float = 2.33
    ordered_row: float = 44.6
    written_byte: float = 0.0783
    l3_byte: float = 0.0119
    spilled_byte: float = 0.0747
    compared_vector: float = 1.81
    second_offer: float = 0.371
    entry: float = 7.97
    comparison: float = 1.18
    fetched_vector: float = 0.968
    prefetched_byte: float = 0.247
    reread_byte: float = 0.0112
    int8_bound: float = 2.2
    lane_sum: float = 3.21
    partial_sum: float = 0.296
    bit_epilogue: float = 6.57
    unshared_vector: float = 0.346


SEARCH_COSTS = SearchCosts()

WORK_A_NANOSECOND = 128
LONGEST_TASK = 2**30
WORTH_A_THREAD = 2**24
SPINNING_GAIN = 16
TASKS_A_THREAD = 8
BLOCK_BYTES = 2**18
L3_BYTES = 2**24
LEAST_CONVERTED = 2**17

BAND_ROWS = 512
CHEAP_PAIR_WORK, CHEAP_BAND_ROWS = 96, 128
LEAST_TASK = 2**16
FEW_PAIRS = 2**17
MOST_SHARED_TERMS = 2**21
LINE_WORK = 2**12
BATCH_WORK = 2**13
PACKED_BYTE_WORK, PACKED_ROW_WORK = 3, 128
STACKED_PAIRS, STACKED_GROUPS = 64, 16
WORTH_A_SAMPLE, SAMPLE, TOO_MANY_REPAIRS = 2**17, 8, 2

GRADIENT_PAIRS = 2**22
GRADIENT_VECTOR_ROW = 8
UNTILED_GRADIENT = 16

ROW_COUNT_BITS = 4
MOST_REUSE = 2**12
PACKING_QUERIES = 8
PACKED_BAND = 256
FEW_QUERIES = 24
LOW_TILE = 4
WIDEST_PART = 2**14
ROWS_A_PLACE = 16
BAND_TILES = 8
LONG_ROW, FEATURES_A_BAND_ROW = 1024, 6
TALLEST_STREAMED_BAND = 2**12
MOST_STREAMED_PAIRS = 2**24
MOST_LIST_BYTES = 2**25
PACKED_BYTES_A_PLACE = 256
SORTING_WORK, SORTED_AT_ONCE = 2**12, 2**16
FIRST_HITS = 2**18
SAMPLE_STRIDES, SAMPLE_DEVIATIONS = (127, 31), 3.5
SAMPLED_QUERIES, SAMPLED_ROWS = 18, 64
QUANTISER_SAMPLE = 81
SECOND_BOUND_FEATURES = 256
WARM_UP_PAIRS, SPARE_BUDGET, FIRST_WAIT = 64, 1024, 4096
BOXES_A_FEATURE = 1.8
VNNI_GAIN = 2
RESCORED_A_PLACE = 5
LEAST_INT8_FEATURES = 8
SAMPLED_PLACES, SAMPLED_CORPUS = 256, 128
UNPRUNED_SHARE = 0.85
TREE_BUDGET_QUERIES = 8
