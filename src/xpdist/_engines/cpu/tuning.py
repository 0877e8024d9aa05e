"""Every number by which the CPU engine chooses a plan or cuts it into tasks. None of them changes a result.

*Work* counts operations on one 32-bit lane, as `Program.work` does. benchmarks/tuning.py fits `SEARCH_COSTS`.
"""

from typing import NamedTuple


class SearchCosts(NamedTuple):
    """Nanoseconds for each operation that search/cost.py counts."""

    packed_term: float = 0.0894
    partial: float = 0.588
    unpacked_term: float = 0.0984
    unpacked_pair: float = 1.79
    bit_vector: float = 1.1
    single_pair: float = 2.52
    int8_vector: float = 0.486
    int8_pair: float = 0.2
    packed_vector: float = 1.28
    prologue_vector: float = 1.12
    prologue_row: float = 4.49
    encoded_vector: float = 4.12
    encoded_row: float = 15.1
    memory_byte: float = 0.0351
    stored_vector: float = 2.48
    candidate: float = 31
    tree_box: float = 22.4
    quantiser: float = 141000
    streaming: float = 125000
    materialising: float = 13800
    query: float = 63.2
    sorted_entry: float = 2.5
    tree_row: float = 6.98
    single_term: float = 0.131
    rescored_pair: float = 13.7
    rescored_vector: float = 0.887
    packed_row: float = 4.06
    bit_pair: float = 0.573
    ordered_row: float = 57.2
    low_vector: float = 0.212
    written_byte: float = 0.141
    l3_byte: float = 0.0125
    estimate: float = 0.266
    spilled_byte: float = 0.014
    compared_vector: float = 1.13
    second_offer: float = 0.367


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
UNPRUNED_SHARE = 0.85
TREE_BUDGET_QUERIES = 8
