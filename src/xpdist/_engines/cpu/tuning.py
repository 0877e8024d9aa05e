"""Every number by which the CPU engine chooses a plan or cuts it into tasks.

benchmarks/tuning.py fits `SEARCH_COSTS`. To measure any other number, change it and run ``python -m
benchmarks`` on the rows that its heading names. *Work* counts operations on one 32-bit lane, as
`Program.work` does. All were measured on two cores, and the search costs on AMD Zen 3 with AVX2.
"""

from typing import NamedTuple

# Tasks, threads and caches: sweep/
WORK_A_NANOSECOND = 128  # On one core. It is the work of a Manhattan matrix over its time.
LONGEST_TASK = 2**30  # Work. An interrupt waits this long, or 100 times longer if every pair is recomputed.
WORTH_A_THREAD = 2**24  # The work that repays waking a worker.
SPINNING_GAIN = 16  # A worker that is already spinning is worth asking for this many times less work.
TASKS_A_THREAD = 8  # So many tasks even out the threads' speeds.
FEW_PAIRS = 2**17  # The work of pairs that take less time than Python does to ask for them.
BLOCK_BYTES = 2**18  # A block of panels of this size stays in the second-level cache.
L3_BYTES = 2**24  # A call can count on this much of the third-level cache.
LEAST_CONVERTED = 2**17  # NumPy converts fewer numbers than this as quickly as the threads do.

# Matrices: cdist pdist matrix/
MOST_SHARED_TERMS = 2**21  # Up to so many pairs times features, matrices of like shapes share a schedule.
LINE_WORK = 2**12  # The work of starting on a row or column of single pairs.
BATCH_WORK = 2**13  # The work of starting on a batch's tiles.
PACKED_BYTE_WORK, PACKED_ROW_WORK = 3, 128  # The work of packing each byte of a row, and each row.
LEAST_TASK = 2**16  # A task with fewer pairs spends much of its time on preparing its rows and columns.
BAND_ROWS = 512  # Each band packs the columns again, which for this many rows costs one part in fifty.
CHEAP_PAIR_WORK, CHEAP_BAND_ROWS = 96, 128  # Pairs of so little work take bands of so few rows.
STACKED_PAIRS = 64  # Batches with no more pairs than this cannot fill a vector from one row or column.
STACKED_GROUPS = 16  # At most so many vectors of such batches are transposed at a time.
WORTH_A_SAMPLE, SAMPLE, TOO_MANY_REPAIRS = 2**17, 8, 2
"""A float32 matrix of at least so many pairs first tries a few. If so many of those overflow or underflow,
recomputing them would take longer than float64 does, and so it is computed in float64."""

# Sums, extremes and log-sum-exps: reduce/
FOLD_WORK, EXPONENTIAL_WORK = 8, 24  # The work of adding a score to its total, and more for its exponential.
STRIP_WORK = 2**12  # The work of starting on a strip, and of adding its sums to the totals.
UNFETCHED_BYTE_WORK = 4  # The work of waiting for a byte of the corpus, which only tiles prefetch.
STRIP_BLOCK_BYTES = 2**17  # A block of this size stays in the second-level cache while the next one arrives.
FEWEST_STRIP_ROWS = 32  # So many rows repay fetching a panel and its totals.
BAND_BYTES = 2**21  # A band's panels and totals are read again for each block, and take at most this much.
LOWEST_BAND = 64  # A band of fewer queries spends much of its time on fetching and preparing the corpus.
AGGREGATE_TASKS = 64  # If there are fewer such bands, the corpus is cut into parts to make up this many.
PART_WORK = 2**24  # The least work in such a part.
WORK_A_JOINED_BYTE = (
    2**11
)  # The parts' results are joined on one thread, and must be this small beside the work.
LABELS_A_PART, MOST_LABELS = 4, 256  # Parts end where ascending labels do, if each gets between so many.
FOLDED_VECTORS = 4  # So many vectors are scored at a time, which hides the latency of an exponential.
UNROLLED_COST = 24  # Rows whose terms take at most so many instructions in all are not worth a register tile.
COLUMNS_AT_ONCE = 8  # At most so many columns of values are summed in registers.

# Gradients: training/
GRADIENT_PAIRS = 2**22  # The most pairs in a block.
GRADIENT_VECTOR_ROW = 8  # Rows of this many features or more are summed in whole vectors.
UNTILED_GRADIENT = 16  # A pair's gradient takes this many times more work outside a tile.


class SearchCosts(NamedTuple):
    """The nanoseconds that one core takes for each operation that search/cost.py counts."""

    materialising: float = 12900  # a call that materialises
    streaming: float = 150000  # a pass that streams
    quantiser: float = 186000  # fitting a quantiser
    packed_term: float = 0.102  # an instruction on a vector in a packed tile
    unpacked_term: float = 0.0932  # the same in an unpacked tile
    single_term: float = 0.183  # the same for a single pair
    unshared_vector: float = 0.32  # loading a vector that only one query uses
    partial_sum: float = 0.299  # adding up a vector of partial accumulators
    lane_sum: float = 2.86  # adding up the lanes of one pair
    bit_vector: float = 1.09  # counting the common bits of two vectors
    bit_epilogue: float = 6.66  # making a vector of values from such counts
    int8_vector: float = 0.443  # the dot product of two vectors of codes
    int8_bound: float = 1.94  # bounding a vector of pairs
    rescored_pair: float = 10.2  # scoring a pair that passes
    rescored_vector: float = 0.211  # each vector of that pair's rows
    fetched_vector: float = 1.57  # each such vector that is not in the cache
    prologue_row: float = 7.99  # a reduction over one row, such as a norm
    prologue_vector: float = 0.788  # each vector of that row
    packed_row: float = 2.03  # packing a row
    packed_vector: float = 1.78  # each vector of that row
    encoded_row: float = 11.2  # making a row's int8 codes
    encoded_vector: float = 5.53  # each vector of that row
    ordered_row: float = 38.6  # ordering a row by its popcount
    tree_row: float = 9.26  # placing a row in one level of a k-d tree
    stored_vector: float = 2.87  # storing a vector of values and selecting from it
    compared_vector: float = 2.23  # holding a vector of values against a threshold
    second_offer: float = 0.147  # holding a value against its other row's threshold
    candidate: float = 42  # adding a value to a streamed list
    tree_box: float = 21.5  # opening a box of a k-d tree
    query: float = 44.5  # starting and finishing a list
    entry: float = 7  # each entry of a finished list
    comparison: float = 1.37  # a comparison in sorting it
    l3_byte: float = 0.0259  # reading a byte of corpus from beyond the second-level cache
    memory_byte: float = 0.0905  # more for one from beyond the third
    prefetched_byte: float = 0.148  # the same if it is prefetched
    reread_byte: float = 0.013  # the same for each query of a materialised band
    written_byte: float = 0.35  # writing a byte of panels beyond the second-level cache
    spilled_byte: float = 0.0695  # the same for a byte of materialised values


SEARCH_COSTS = SearchCosts()

# What the cost model assumes: these are judged by the regret that benchmarks/tuning.py reports
BOXES_A_FEATURE = 1.8  # Each feature multiplies the boxes that a query opens in a k-d tree by this.
RESCORED_A_PLACE = 5  # A materialised prefilter scores about this many pairs for each place in a list.
CONCENTRATED_FEATURES = 2048  # In rows this long, twice as many pairs pass a streaming prefilter.
UNPRUNED_SHARE = 0.85  # Popcounts leave this share of the tiles, and far fewer in a tight radius.
FOLDED_SHARE = 0.1  # Comparing folds takes this share of the time that counting whole rows does.
UNFOLDED_ROWS = 800  # Folds spare half of the tiles of a corpus with so many rows for each place in a list.
DOT_GAIN = 2  # An estimate of how many times quicker a dot product of codes is with VNNI, or ARM's sdot.
LEAST_INT8_FEATURES = 8  # Shorter rows are never prefiltered unasked.
MOST_REUSE = 2**12  # What a corpus keeps must be repaid within this many queries.
ROW_COUNT_BITS = 4  # Estimates are made for a number of rows that is rounded to so many significant bits.

# The tasks of searches: knn within
PACKING_QUERIES = 8  # Reading and packing a row costs about as much as this many more queries.
PACKED_BAND = 256  # So many queries repay packing the corpus once more.
FEW_QUERIES = 24  # Up to this many queries make one band, and threads take separate parts of the corpus.
WIDEST_PART, ROWS_A_PLACE = 2**14, 16  # The most rows in a part, and the fewest for each place in a list.
LOW_TILE = 4  # A few queries take tiles of this height, if the usual ones would be left partly idle.
IN_PLACE_QUERIES = 1  # Eight-bit rows are read in place by so many queries for each vector that a row fills.
BAND_TILES = 8  # A materialised band is at most this many tiles high.
FEATURES_A_BAND_ROW = 6  # With a prefilter it has at least one query for every so many features.
TALLEST_STREAMED_BAND = 2**12  # The most queries in one call of a streaming kernel.
MOST_STREAMED_PAIRS = 2**24  # A task of so many pairs is short even if all of them are hits.
MOST_LIST_BYTES = 2**25  # Larger lists cost more to fault in than the corpus does to read again.
FIRST_HITS = 2**18  # A thread starts with room for this many hits.
SORTING_WORK, SORTED_AT_ONCE = 2**12, 2**16  # The work of sorting an entry, and the entries in a task.

# Lists of blocks: groups/
TALLEST_PROBING_BAND = 2**14  # The most queries that share one reading of the cells that they probe.
ROWS_A_LIST = 64  # Starting a query on a block costs about as much as this many more rows.
LARGE_GROUP_WORK, LARGE_GROUP_QUERIES = 2**30, 256  # A group with so much of both gets a plan of its own.

# Samples and prefilters: search/k hard/
SAMPLE_STRIDES = 127, 31  # In rows, for small and large k. They are primes, as data often has a round period.
SAMPLE_DEVIATIONS = 3.5  # A sampled threshold is this many standard deviations looser than expected.
SAMPLED_PLACES, SAMPLED_CORPUS = 256, 128  # With so many places and sampled rows, streaming always samples.
SAMPLED_QUERIES, SAMPLED_ROWS = 18, 64  # An adaptive radius search counts the hits among so many.
QUANTISER_SAMPLE = 81  # A quantiser is fitted to this many rows, which is a power of three.
SECOND_BOUND_FEATURES = 256  # For rows this long, a second bound costs little beside a product of codes.
WARM_UP_PAIRS, SPARE_BUDGET = 64, 1024  # Pairs that may pass in vain at first, for a query and a thread.
FIRST_WAIT = 4096  # A prefilter that has given up waits for this many rows, and longer each time.
LEAST_FOLDED_BYTES = 64  # Shorter rows of bits are not worth folding.
WORTH_FOLDING, DENSITY_SAMPLE = 2**21, 8  # From so many bytes of pairs, the bits of so many rows are counted.
MOST_FOLDED_BITS = {"top_k": 100, "threshold": 200}  # The folds of rows with more bits rule out little.
LOWEST_FOLDED_TILE = 3  # In queries. A lower tile of folds spends half of its time waiting for divisions.
PAIRS_A_SURVIVOR = 8  # A tile is computed whole if folds leave more than one in so many of its pairs.
FOLD_MISSES = 32  # After so many such tiles in a row, folds are tried on only one in so many.
TREE_BUDGET_QUERIES = 8  # A k-d tree can save up the work of so many exact queries.
