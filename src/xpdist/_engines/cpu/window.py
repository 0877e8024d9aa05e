"""The part of a search that is being worked on."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._base.arrays import to_numpy
from xpdist._base.spans import broadcast_window, ceil_div
from xpdist._engines.cpu.kernels.search.filters import NO_DIAGONAL, FilterFields
from xpdist._engines.cpu.workload import Host
from xpdist._engines.pairs import Filter
from xpdist._llvm.native import address


class Window(NamedTuple):
    """Some queries (batches, n, d), and the rows and the filters that go with them."""

    x: Host
    y: Host
    allow: Filter
    batches: int
    numbers: Host | None = None
    """The places of the queries in the filters, if they are a selection."""
    stride: int = 1
    """Only one in this many rows is searched."""

    @staticmethod
    def whole(x: Host, y: Host, allow: Filter) -> Window:
        return Window(x, y, on_host(allow), max(len(x), len(y)))

    @property
    def n(self) -> int:
        return self.x.shape[1]

    @property
    def m(self) -> int:
        return ceil_div(self.y.shape[1], self.stride)

    def part(self, batches: slice, queries: slice) -> Window:
        count = batches.stop - batches.start
        if count == self.batches and queries.stop - queries.start == self.n:
            return self
        x, y = broadcast_window(self.x, batches, queries), broadcast_window(self.y, batches)
        return Window(x, y, self.allow.window(queries, slice(None), batches), count)

    def selection(self, queries: Host) -> Window:
        return self._replace(
            x=self.x.take(queries, 1),
            numbers=queries if self.numbers is None else self.numbers[queries],
        )


def on_host(allow: Filter) -> Filter:
    if allow.mask is None and allow.labels is None:
        return allow
    mask = None if allow.mask is None else to_numpy(allow.mask)
    labels = None if allow.labels is None else (_labels(allow.labels[0]), _labels(allow.labels[1]))
    return Filter(mask, labels, allow.diagonal)


def set_filters(fields: FilterFields, allow: Filter) -> FilterFields:
    """From a filter that is `on_host`, and that must outlive their use."""
    fields.diagonal = NO_DIAGONAL if allow.diagonal is None else allow.diagonal
    if allow.mask is not None:
        fields.mask, fields.mask_length = address(allow.mask), allow.mask.shape[2]
        fields.mask_batch_step, fields.mask_query_step, fields.mask_row_step = _steps(allow.mask)
    if allow.labels is not None:
        fields.query_labels, fields.row_labels = map(address, allow.labels)
        fields.query_labels_batch_step, fields.query_labels_step = _steps(allow.labels[0])
        fields.row_labels_batch_step, fields.row_labels_step = _steps(allow.labels[1])
    return fields


def _steps(array: Host) -> list[int]:
    return [
        0 if size == 1 else step // array.itemsize
        for size, step in zip(array.shape, array.strides, strict=True)
    ]


def _labels(given: object) -> Host:
    labels = to_numpy(given)
    return labels if labels.flags.aligned else labels.copy()
