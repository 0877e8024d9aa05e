"""The state of one thread's search, which all of its kernels share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.filters import FilterFields
from xpdist._llvm.builder import Builder
from xpdist._llvm.records import Fields, record
from xpdist._llvm.values import I64, Pointer, Value

QUEUE_LENGTH = 64
"""The queue is emptied once it holds this many pairs."""
QUEUE_ROOM = QUEUE_LENGTH + 64


@record
class StreamState(FilterFields):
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

    thresholds: int
    threshold_indices: int
    """A query wants the rows that rank no later than a row with value `limit` and index `last` would.

    Other threads tighten this cut meanwhile. They write `last` first, and it is read second, as a new
    `last` with an old `limit` only lets more through.
    """
    k: int
    """0 in a search for all rows within the thresholds."""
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

    budget: int
    """How many more pairs the screen may let through before it gives up."""
    max_budget: int
    stopped_at: int


class Scan:
    """The arguments that every scanning kernel starts with: the state, and batches, queries and columns."""

    def __init__(self, builder: Builder, program: Program) -> None:
        self.builder, self.program = builder, program
        self.state = state = Fields(StreamState, builder.pointer())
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
        """The thresholds and threshold_indices of the current batch."""
        first = self.state["batch"] * self.state["n"]
        return self.state.pointer("thresholds", self.program.real) + first, self.state.pointer(
            "threshold_indices", I64
        ) + first


def operands(state: Fields, program: Program) -> tuple[Pointer, Pointer]:
    x, y = (
        state.pointer(name, program.stored) + state["batch"] * state[f"{name}_batch_step"] for name in "xy"
    )
    return x, y


def makes_the_cut(value: Value, limit: Value, early: Value) -> Value:
    """Whether a value ranks before the limit, or with it while its index is `early` enough. NaN is last."""
    return (value < limit) | (early & value.equals(limit)) | (limit.is_nan() & (early | ~value.is_nan()))
