"""The groups of arguments that several kernels take. Strides and counts are in elements."""

from __future__ import annotations

from typing import Any, NamedTuple


class RawRows(NamedTuple):
    """Rows as the engine was given them. Packed rows may be read as words of four bytes."""

    data: Any
    size: int
    """Rows in a batch."""
    batch_stride: int
    """In rows. It is 0 if one batch serves for all."""


class PreparedRows(NamedTuple):
    """Rows prepared for a tile kernel. The last row is repeated to fill the last tile of each batch."""

    data: Any
    scalars: Any
    """(stats, all rows). An operand for tensor cores has three of its own before the graph's."""
    scalar_stride: int
    size: int
    batch_stride: int


class MatrixOutput(NamedTuple):
    """Where a block of a matrix goes."""

    data: Any
    batch_stride: int
    width: int
    """Columns of the whole matrix."""
    first_row: int
    first_column: int


class RecomputeFlags(NamedTuple):
    """Which pairs of a block of a matrix are to be recomputed."""

    bits: Any
    """int32 (batches, rows, words), with a bit for each column."""
    words: int
    summary: Any
    """Two int32, set if some word has few bits and if some word has many."""


class KernelFilter(NamedTuple):
    """A search's filter. Whatever does not apply is None."""

    active: int | None
    """Triton 3.6 cannot compare a record that holds None with None, so this stands for the whole."""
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
    """The place in the filter of each query, where only some are being searched."""
