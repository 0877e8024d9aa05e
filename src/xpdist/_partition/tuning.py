"""The numbers by which a search to a stated recall is sized. None of them bears on its promise.

To measure one, change it and run ``python -m benchmarks recall/``.
"""

# Cells
CELLS_A_ROOT = 1.5  # A corpus of m rows has this many times the root of m cells.
QUERIES_A_CELL = 24  # A partition that serves only one batch has at most one cell for so many queries.
ROWS_A_CENTRE, ROUNDS = 40, 4  # k-means runs on so many rows for each cell, for so many rounds.
ROW_BYTES = 24  # The scratch for each row's cell, and for ordering the rows by those.
FEWEST_CELLS = 16  # With fewer cells, too few rows are skipped.

# Probes
MOST_PROBED = 0.5  # No query probes a greater share of the cells.
OVER_THE_MEDIAN = 2  # No query probes more than this many times the cells that the median query does.
PROBE_BYTES = 48  # The scratch for choosing one probe.
BAND = 2**14  # Each thread is given up to so many queries at a time.

# Samples
PILOT = 64, 1024  # The fewest and most queries in a pilot. Between those, it has one in a hundred.
EXPECTED_MISSES = 12  # A sample is so large that the stated recall would let it miss so many whole lists.
MOST_SAMPLED = 2**11  # An index keeps at most so many sample queries, unless its recall needs more.
CHECKED, FEWEST_CHECKED = 250, 4  # A calibrated batch checks one query in so many, if that makes so many.
ORDINARY = 0.97  # In `within`, a query with more hits than this share of the pilot's is searched exactly.

# Costs, beside those of the engine's model
LEAST_WORK = 2**28  # A batch of fewer pairs times features is over before it could have been priced.
MOST_AT_STAKE = 0.1  # The share of an exact search's time that finding out whether skipping pays may take.
WORTH_TRYING = 0.8  # The most that the rest may be expected to take, as a share of that time.
LEAST_SCANNED = 0.02  # The share of the rows that a query is hoped to scan, until the pilot has measured it.
PROBING_FACTOR = 1.5  # A pair takes this many times longer in a cell than in a whole corpus.
PROBING_SECONDS, STEP_SECONDS = 2e-4, 3e-4  # The fixed time of a probed search, and of a step of building.
