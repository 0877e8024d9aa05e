"""Top-k and radius search, by one of two methods that give the same result.

`streaming` and `kd_tree` keep a threshold and a list for each query, and pass the pairs that beat the
threshold to `candidates`. `materialise` stores all values of a few queries, from which `selection` picks.
"""
