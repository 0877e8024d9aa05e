"""The CPU's native kernels. Each `*_kernel` function writes one with a `Builder` and compiles it once.

A kernel's arguments are what its builder declares, in order, and it trusts them. `single_pair` defines the
exact value of a pair and `tiles` computes many at once. `matrix`, `search` and `gradients` consume those.

Queries x are the rows of the result, `top` to `bottom`, and corpus rows y are its columns, `left` to `right`.
A *band* is a run of queries. A *block* is a run of corpus rows, packed into *panels*. The *prologue* computes
what depends on one row only: *row vectors*, such as the normalised row, and *row scalars*, such as its norm.
Feature reductions run in *accumulators*, and the *epilogue* turns those into a value. Where that may have
overflowed or underflowed, a *recompute flag* sends the pair to the *fallback*, the measure's careful form.
"""
