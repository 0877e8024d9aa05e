"""The state of one thread's search, which all of its kernels share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.rows import listed
from xpdist._llvm.builder import Builder
from xpdist._llvm.records import Fields, Record, record
from xpdist._llvm.values import I8, I64, Pointer, Value, Variable

NO_DIAGONAL = -(2**62)
QUEUE_LENGTH = 64
"""The queue is emptied once it holds this many pairs."""
QUEUE_ROOM = QUEUE_LENGTH + 64


@record
class Filters(Record):
    """A `Filter` as the kernels take it. Steps count elements."""

    numbers: int
    """The number by which the filters know each query, or null if that is its place."""
    diagonal: int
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


@record
class State(Filters):
    """Queries, and whatever there is one of for each, are (batches, n)."""

    parameters: int
    d: int
    n: int
    x: int
    x_batch_step: int
    y: int
    y_batch_step: int
    stride: int
    """Column j is row ``j * stride`` of y, which is its index."""

    limits: int
    lasts: int
    """A query wants the rows that rank no later than a row with value `limit` and index `last` would.

    Other threads tighten this cut meanwhile. They write `last` first, and it is read second, as a new
    `last` with an old `limit` only lets more through.
    """
    k: int
    """0 in a search for all rows within the limits."""
    capacity: int
    entries: int
    counts: int
    """For the k nearest, common to all threads: `capacity` entries a query, and a count and a lock."""
    is_shared: int
    hits: int
    query_shift: int
    """Otherwise one list a thread, whose indices hold the query too. `hits` counts on when it is full."""

    batch: int
    queued: int
    queued_queries: int
    queued_indices: int
    queued_values: int
    queued_folds: int

    credit: int
    """How many more pairs the screen may let through before it gives up."""
    most_credit: int
    stopped_at: int


class Admission:
    """Which rows the `Filters` allow one query of one batch."""

    def __init__(self, filters: Fields, batch: Value, query: Value) -> None:
        self._filters, self._batch = filters, batch
        self._number = listed(filters.pointer("numbers", I64), query)
        self.own_row = self._number + filters["diagonal"]

    def flags(self) -> Pointer:
        filters = self._filters
        place = self._batch * filters["mask_batch_step"] + self._number * filters["mask_query_step"]
        return filters.pointer("mask") + place

    def _labels(self, side: str) -> Pointer:
        return self._filters.pointer(side, I64) + self._batch * self._filters[f"{side}_batch_step"]

    def allows(self, index: Value) -> Value:
        return index.differs(self.own_row) & self.passes(index)

    def passes(self, index: Value, present: Value | None = None) -> Value:
        """By the mask and the labels. With `present`, for those rows from `index` on, whose steps are 1."""
        filters, builder, lanes = self._filters, index.builder, 1 if present is None else present.lanes
        passed = Variable(builder.constant(1, I8, lanes))
        with builder.when(filters["mask"].differs(0)):
            passed.value = self.flags().load(index * filters["mask_row_step"], lanes, present)
        with builder.when(filters["row_labels"].differs(0)):
            own = self._labels("query_labels")[self._number * filters["query_labels_step"]]
            labels = self._labels("row_labels").load(index * filters["row_labels_step"], lanes, present)
            passed.value = labels.equals(own).select(0, passed.value)
        return passed.value.differs(0)


class Scan:
    """The arguments that every scanning kernel starts with: the state, and batches, queries and columns."""

    def __init__(self, builder: Builder, program: Program) -> None:
        self.builder, self.program = builder, program
        self.state = state = Fields(State, builder.pointer())
        self._batches = builder.integer()
        self.top, self.bottom, self.left, self.right = builder.integers(4)
        self.printer, self.d = Printer(program, state.pointer("parameters")), state["d"]
        self.stride = state["stride"]
        self.step = self.d * self.stride
        for field in ("queued_queries", "queued_indices", "queued_values"):
            state[field] = builder.stack(I64, QUEUE_ROOM).address()

    @contextmanager
    def each_batch(self) -> Iterator[tuple[Pointer, Pointer]]:
        """Loops over x and y."""
        with self.builder.loop(0, self._batches) as batch:
            self.state["batch"] = batch
            yield operands(self.state, self.program)

    def cuts(self) -> tuple[Pointer, Pointer]:
        """The limits and lasts of the current batch."""
        first = self.state["batch"] * self.state["n"]
        return self.state.pointer("limits", self.program.real) + first, self.state.pointer(
            "lasts", I64
        ) + first


def operands(state: Fields, program: Program) -> tuple[Pointer, Pointer]:
    x, y = (
        state.pointer(name, program.stored) + state["batch"] * state[f"{name}_batch_step"] for name in "xy"
    )
    return x, y


def makes_the_cut(value: Value, limit: Value, early: Value) -> Value:
    """Whether a value ranks before the limit, or with it while its index is `early` enough. NaN is last."""
    return (value < limit) | (early & value.equals(limit)) | (limit.is_nan() & (early | ~value.is_nan()))
