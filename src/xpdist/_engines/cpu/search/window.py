"""The part of a search that is being worked on, and its filter as the kernels take it."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.spans import broadcast_window, ceil_div, length
from xpdist._engines.cpu.kernels.search.filters import NO_DIAGONAL, FilterFields
from xpdist._engines.pairs import Filter, Pairs
from xpdist._llvm.native import address


class Window(NamedTuple):
    """Some queries (batches, n, d), and the corpus and the filter that go with them."""

    x: Array
    y: Array
    allow: Filter
    batches: int
    query_numbers: Array | None = None
    """The places of the queries in the filter, if they are a selection."""
    stride: int = 1
    """Only one in this many corpus rows is searched."""

    @staticmethod
    def whole(pairs: Pairs) -> Window:
        return Window(pairs.x, pairs.y, aligned(pairs.allow), max(len(pairs.x), len(pairs.y)))

    @property
    def n(self) -> int:
        return self.x.shape[1]

    @property
    def m(self) -> int:
        return ceil_div(self.y.shape[1], self.stride)

    def part(self, batches: slice, queries: slice) -> Window:
        if length(batches) == self.batches and length(queries) == self.n:
            return self
        x, y = broadcast_window(self.x, batches, queries), broadcast_window(self.y, batches)
        return Window(x, y, self.allow.window(queries, slice(None), batches), length(batches))


def aligned(allow: Filter) -> Filter:
    return allow.map(lambda array: array if array.flags.aligned else array.copy())


def set_filter(fields: FilterFields, allow: Filter) -> FilterFields:
    """The filter must be `aligned`, and must live for as long as the fields are used."""
    fields.diagonal = NO_DIAGONAL if allow.diagonal is None else allow.diagonal
    if allow.mask is not None:
        fields.mask, fields.mask_length = address(allow.mask), allow.mask.shape[2]
        fields.mask_batch_step, fields.mask_query_step, fields.mask_row_step = steps(allow.mask)
    if allow.labels is not None:
        fields.query_labels, fields.row_labels = map(address, allow.labels)
        fields.query_labels_batch_step, fields.query_labels_step = steps(allow.labels[0])
        fields.row_labels_batch_step, fields.row_labels_step = steps(allow.labels[1])
    return fields


def steps(array: Array) -> list[int]:
    """The strides in elements, with 0 for an axis that broadcasts."""
    strides = zip(array.shape, array.strides, strict=True)
    return [0 if size == 1 else stride // array.itemsize for size, stride in strides]
