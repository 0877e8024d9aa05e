"""Every number by which the sparse engine chooses a plan or cuts it into tasks. None changes a result.

To measure one, vary it and time the case in brackets: ``python -m benchmarks sparse/CASE``.
"""

# Seconds for one pair of a tile [matrix]. Reading a row, or a single pair, costs as much as so many of them
# [xd.paired with each method forced]. Both are for rows of about 100 stored values.
TILE_PAIR_SECONDS, SINGLE_PAIR_COST = 1e-8, 500
# Rows in a panel, at most 2**kernels.ROW_BITS, so that a query's accumulators stay in the L1 cache [cosine].
# The second size is only ever forced, by tests that need several panels.
PANEL_ROWS = (4096, 32)
# Rows in a panel of a search within small groups. Fewer waste fewer pairs, and take more time in Python
# [xd.knn with groups of 20 rows].
GROUPED_PANEL_ROWS = 256
# Stored values in a panel, which is inverted within the L2 cache [few-queries] or kept [one-query].
PANEL_VALUES, KEPT_PANEL_VALUES = 2**18, 2**20
# Pairs in a tile, enough to hide the time spent in Python [cosine].
TILE_PAIRS = 2**19
# A feature is stored as a dense strip if one row in so many has it, and at least MIN_STRIP_ROWS do [cosine].
# A kept panel has fewer strips, to save memory.
STRIP_SHARE, KEPT_STRIP_SHARE, MIN_STRIP_ROWS = 6, 2, 8
# Stored values of all queries, up to which a table of their features stays in the cache [few-queries].
MAX_FILTERED_VALUES = 2**15
# A thread is worth waking for so many stored values or twice as many pairs [small-matrix], if it can have
# so many bytes of scratch [cosine, with a low max_memory].
WORK_A_THREAD, BYTES_A_THREAD = 2**16, 2**22
# Listed pairs in a thread's task, and the bytes of a piece of it that stays in the cache [xd.paired].
LISTED_TASK_PAIRS, LISTED_PIECE_BYTES = 2**11, 2**23
# Compensating a single pair costs as much as so many pairs of a compensated tile. One value of a tile in
# SAMPLE_STEP is read to choose between the two [euclidean, with a large number added to one feature].
COMPENSATED_PAIR_COST, SAMPLE_STEP = 256, 61
# Top-k takes its first threshold from the minima of at least so many groups of a tile's columns [cosine].
MIN_GROUPS = 128
# Peak bytes of scratch for a stored value, and for a pair of a tile. A row takes as much as VALUES_A_ROW
# stored values [tracemalloc].
BYTES_A_VALUE, BYTES_A_PAIR, VALUES_A_ROW = 128, 96, 2
