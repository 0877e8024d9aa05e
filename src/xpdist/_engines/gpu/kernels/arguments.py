"""Records that several kernels take as one argument each. Their strides and counts are in elements."""

from typing import Any, NamedTuple


class RawRows(NamedTuple):
    """The caller's rows, `size` to a batch. Rows of packed bits may be read as words of four bytes."""

    data: Any
    size: int
    batch_stride: int
    """This stride counts rows. It is 0 if one batch is broadcast to all."""


class PreparedRows(NamedTuple):
    """The output of a kernel of `prologues`. Each batch is padded to whole tiles with its last row."""

    data: Any
    scalars: Any
    """The per-row scalars have the shape (scalars, rows of all batches)."""
    scalar_stride: int
    size: int
    batch_stride: int


class MatrixOutput(NamedTuple):
    """A whole matrix of `width` columns, and the corner of the block of it that a launch writes."""

    data: Any
    batch_stride: int
    width: int
    first_row: int
    first_column: int


class RecomputeFlags(NamedTuple):
    """One bit for each pair of a block of a matrix, which is set if a fallback must recompute the pair."""

    bits: Any
    """The bits are packed into int32 of the shape (batches, rows, words)."""
    words: int
    summary: Any
    """Of these two int32, the first is set if some word has a few flags, and the second if one has many."""


class KernelFilter(NamedTuple):
    """The filter of a search. The fields that do not apply are None."""

    active: int | None
    """This is None if there is no filter, as Triton 3.6 cannot compare a record holding None with None."""
    mask: Any
    mask_batch_stride: int
    mask_query_stride: int | None
    mask_row_stride: int
    query_labels: Any
    query_batch_stride: int
    query_stride: int
    row_labels: Any
    row_batch_stride: int
    row_stride: int
    diagonal: int | None
    numbers: Any
    """If only some of the filter's queries are searched, this holds the number of each."""
    query_groups: Any = None
    row_groups: Any = None


class Spans(NamedTuple):
    """Where the corpus rows of each query's group start and stop. All are None if it meets every row.

    A query that probes cells has a span for each. Spans then take the place of queries in a scan.
    """

    starts: Any = None
    stops: Any = None
    queries: Any = None
    """With probes, this holds the query of each span."""
    order: Any = None
    """With probes, this lists the corpus rows by cell, and spans count places in it."""


class Terms(NamedTuple):
    """The arrays of an `Aggregate`, of which `vectors` are its values. Those that it lacks are None."""

    scalars: Any
    bias: Any
    vectors: Any
    edges: Any
    """Label l has the rows from ``edges[l]`` to ``edges[l + 1]``, or those in these places of `order`."""
    order: Any
    bias_batch_stride: int
    vector_batch_stride: int
    """This stride counts rows."""
    columns: int
    """The vectors' columns, or else the number of labels, or else 1."""


class Radius(NamedTuple):
    """One radius for all queries, or else one for each, which the kernel widens."""

    shared: float | None
    each: Any = None
    tolerance: float | None = None
    floor: float | None = None
    """A query's own radius r becomes ``r + tolerance * (abs(r) + floor)``."""
