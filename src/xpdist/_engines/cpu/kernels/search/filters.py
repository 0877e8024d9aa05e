"""Decides which corpus rows a query may return, by its mask, its label and the excluded diagonal."""

from __future__ import annotations

from xpdist._engines.cpu.kernels.single_pair import listed
from xpdist._llvm.records import Record, RecordView, record
from xpdist._llvm.values import I8, I64, Pointer, Value

NO_DIAGONAL = -(2**62)


@record
class FilterFields(Record):
    """A `Filter` as the kernels take it. Absent arrays are null, and steps count elements."""

    query_numbers: int
    """Each query's row in the mask and labels, or null if the queries are in that order."""
    diagonal: int
    """Query i may not return row ``i + diagonal``."""
    mask: int
    mask_batch_step: int
    mask_query_step: int
    mask_row_step: int
    mask_length: int
    query_labels: int
    query_labels_batch_step: int
    query_labels_step: int
    row_labels: int
    row_labels_batch_step: int
    row_labels_step: int


class QueryFilter:
    """Applies the `FilterFields` to one query of one batch."""

    def __init__(self, filters: RecordView, batch: Value, query: Value) -> None:
        self._filters, self._batch = filters, batch
        self._number = listed(filters.pointer("query_numbers", I64), query)
        self.own_row = self._number + filters["diagonal"]

    def mask_row(self) -> Pointer:
        filters = self._filters
        place = self._batch * filters["mask_batch_step"] + self._number * filters["mask_query_step"]
        return filters.pointer("mask") + place

    def _labels(self, side: str) -> Pointer:
        return self._filters.pointer(side, I64) + self._batch * self._filters[f"{side}_batch_step"]

    def is_contiguous(self) -> Value:
        """Returns whether `passes` can test several rows at once."""
        filters = self._filters
        mask = filters["mask"].equals(0) | filters["mask_row_step"].equals(1)
        return mask & (filters["row_labels"].equals(0) | filters["row_labels_step"].equals(1))

    def allows(self, index: Value) -> Value:
        return index.differs(self.own_row) & self.passes(index)

    def passes(self, index: Value, present: Value | None = None) -> Value:
        """Tests the mask and labels only. Given `present` lanes, it tests contiguous rows from `index`."""
        filters, builder, lanes = self._filters, index.builder, 1 if present is None else present.lanes
        passed = builder.variable(1, I8, lanes)
        with builder.when(filters["mask"].differs(0)):
            passed.value = self.mask_row().load(index * filters["mask_row_step"], lanes, present)
        with builder.when(filters["row_labels"].differs(0)):
            own = self._labels("query_labels")[self._number * filters["query_labels_step"]]
            labels = self._labels("row_labels").load(index * filters["row_labels_step"], lanes, present)
            passed.value = labels.equals(own).select(0, passed.value)
        return passed.value.differs(0)
