"""The numbers by which the GPU engine chooses a plan and sizes its scratch. They were fitted on an H100.

A *term* is the time that the SIMT kernel takes for one feature of one pair. To measure a cost, time the call
named beside it under each of the plans that `xd.explain` lists. The tiles of kernels are in tile_shapes.py.
"""

# Costs in terms, from `cdist` of 16,384 rows with 16,384 as the number of features varies.
SECONDS_A_TERM = 5.8e-14  # The Manhattan distance by the SIMT kernel.
EPILOGUE_COST = 36  # Finishing and storing a pair of a tile: the time that is left at 0 features.
PAIRWISE_COST = 16  # A feature in the pairwise kernel.
UNPACKED_COST = 3  # A feature in the unpacked kernel, for each pass over the rows.
SHORTEST_ROW = 16  # Features. Both of those kernels spend this many on a pair, however short its rows.
TENSOR_CORE_SPEEDUP = {"float32": 7, "float64": 2}  # Features of a pair in one term.
BITS_A_TERM, BIT_EPILOGUE_COST = 128, 8  # The same for packed bits, and their `EPILOGUE_COST`.
FEWEST_FEATURES = {"float32": 16, "float64": 48}  # Features from which tensor cores beat the SIMT kernel.

# Costs in terms, from `cdist` of few rows with many.
PREPARING_COST = 64  # Rewriting one feature of one row for a tile kernel.
LAUNCH_COST = 4 * 10**8  # The further launches that a tile kernel needs: the time for a tiny matrix.
PAIRS_A_PROCESSOR = 8192  # Pairs. With fewer for each multiprocessor, a tile kernel gets no quicker.

# Costs in terms, from `knn` with and without the prefilter.
QUERY_COST = 2000  # What the prefilter adds for each query: the corpus size at which it breaks even.
SORTING_COST = 4000  # Listing and sorting one candidate, in a search of tight clusters.
SPARE_CANDIDATES = 512  # Candidates that a query may always have before the exact first pass takes over.

# Corpus rows in a group. Time `knn` and `within` with each `group` as the corpus and k vary.
LARGEST_GROUP = 128  # Prepared rows are padded to a multiple of this, which each group must divide.
PREFILTER_GROUPS, EXACT_GROUPS = (128, 32, 8), (128, 32, 16, 4, 1)
BIT_THRESHOLD_GROUP, THRESHOLD_GROUP = 128, 16
GROUPS_A_NEIGHBOUR = 24  # With so many groups, few hold two neighbours and have to be rescored whole.
FEWEST_GROUPS_A_NEIGHBOUR = 4  # With fewer, the prefilter rules out too little.
THRESHOLD_GROUPS = 1024  # `GROUPS_A_NEIGHBOUR` for all the hits of a query, taken to be a few dozen.
UNGROUPED_ROWS = 256  # Rows. A corpus up to this size gets a key for every row.

# Limits of a search in one piece. Time it against `one_piece=False`.
MOST_REPEATED_TERMS = 2**37  # Pairs times features. The prefilter runs again if its candidates overflow.
MOST_GROUPS, MOST_KEYS = 2**16, 2**26  # Keys of one query of `within`, which one program reads, and of all.

# Places in the array to which queries append candidates. Count the searches of real data that overflow it.
LONGEST_APPEND = 2048  # For one query. Its list is sorted by comparing all of its keys with one another.
PLACES_A_NEIGHBOUR, PLACES_A_QUERY, SPARE_PLACES = 6, 64, 2**17  # For `knn`.
HITS_A_QUERY, SPARE_HITS = 256, 2**18  # For `within`.

# Scans. These are estimates from counts of instructions and registers, and have not been timed.
WARPS_A_PROCESSOR, MOST_PARTS = 32, 2048  # Spans are cut into parts until there are so many warps or parts.
GROUPS_A_KEPT_GROUP = 8  # The fewest groups that a part of the whole corpus has for each one that it keeps.
SCAN_GROUP = 4  # Rows for each key if they are short. Time `knn` of point clouds with 1 and with 4.
LIST_BYTES_A_THREAD = 512  # Keys and indices that an unpacked scan keeps. Look for spills in `ptxas -v`.
MOST_GROUPED_NEIGHBOURS = 2046  # With the spare ones, these fill the registers of a pairwise scan's warp.
LARGE_GROUP_TERMS = 2**31  # Pairs times features. Scanning such a group takes as long as a search's launches.
TILES_A_PART = 2  # The fewest tiles that a part of an aggregate has, to repay its start and its joining.
COLUMNS_A_SCAN = 8  # Columns of `values` whose sums a thread holds. Each further so many take another scan.
READING_COST = 26  # Terms for reading a stored value back: 4 bytes at the speed of the memory.

# Shares of `max_memory`. Check them against the allocator's peak. The rest is for candidates.
CORPUS_SHARE, KEY_SHARE = 0.55, 0.3
BYTES_A_CANDIDATE = 80  # Its query, index and key, and their copies while they are filtered and sorted.
