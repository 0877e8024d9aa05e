"""Every number by which the CPU engine chooses a plan or cuts it into tasks."""

WORK_A_SECOND = 2**38
LONGEST_TASK = 2**30
"""Short enough for an interrupt even when every pair has to be recomputed, a hundred times more slowly."""
WORTH_A_THREAD = 2**24
SPINNING_GAIN = 16
"""A worker that is already spinning is worth asking for this many times less work."""
BLOCK_BYTES = 2**18
"""Panels are packed in blocks that stay in the second-level cache."""
READING = 8
"""Reading and packing a row costs about as much as this many more queries."""
TREE_AFTER = 256
LEAST_CONVERTED = 2**17

# Matrices
BAND_ROWS = 512
"""Each band packs the columns again, which for this many rows costs about one part in fifty."""
MATRIX_TASKS_A_THREAD = 8
LEAST_TASK = 2**16
"""Each task prepares its own rows and columns, which for fewer pairs than this is much of its work."""
FEW_PAIRS = 2**17
"""The work of pairs that take less time than Python does to ask for them."""
LINE_WORK = 2**12
"""The work of starting on a row or column of single pairs."""
BATCH_WORK = 2**13
"""The work of starting on a batch's tiles."""
STACKED_PAIRS = 64
"""Batches with no more pairs than this cannot fill a vector from one row or column."""
WORTH_A_SAMPLE, SAMPLE, TOO_MANY_REPAIRS = 2**17, 8, 2
"""A float32 matrix of at least so many pairs first tries a few. If some overflow or underflow, so that
recomputing them would take longer than float64 does, it is computed in float64."""
