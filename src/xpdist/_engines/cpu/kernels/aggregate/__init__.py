"""The kernels that reduce each query's scores to a sum, a mean, an extreme, a log-sum-exp or a softmax.

Here the operands change places: the queries are packed into panels, and the corpus rows are read where they
lie. Each lane of a vector then belongs to one query, so nothing is ever added across lanes, and a corpus
row's bias, label and values are scalars. A *strip* holds the values of one panel of queries with one block of
corpus rows, as (rows, lanes), and stays in the first-level cache until it is folded into the queries' totals.
"""
