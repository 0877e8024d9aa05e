"""The state of one thread's streaming search, which its kernels share, and their common arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.filters import FilterFields
from xpdist._engines.cpu.kernels.tiles.loops import Members
from xpdist._llvm.builder import Builder
from xpdist._llvm.records import RecordView, record
from xpdist._llvm.values import I64, LaneType, Pointer, Value

QUEUE_LENGTH = 64
"""The queue is emptied once it holds this many pairs."""
QUEUE_ROOM = QUEUE_LENGTH + 64


@record
class StreamState(FilterFields):
    """Every array with one item for each query has the shape (batches, n)."""

    parameters: int
    d: int
    n: int
    x: int
    x_batch_step: int
    y: int
    y_batch_step: int
    stride: int
    """Column j is corpus row ``j * stride``. A stride above 1 searches a sample."""

    thresholds: int
    threshold_indices: int
    """A query wants the rows that rank no later than a row with this value and this index would.

    Other threads tighten a threshold meanwhile. They write the index first and it is read second, since a
    new index with an old value only lets more candidates through.
    """
    k: int
    """This is 0 in a radius search, whose thresholds stay fixed."""
    capacity: int
    entries: int
    counts: int
    """In a top-k search all threads share these: `capacity` entries, a count and a lock for each query."""
    is_shared: int
    hits: int
    query_shift: int
    """In a radius search each thread has one list, with the query shifted into the index of each entry.

    `hits` goes on counting when the list is full.
    """

    members: int
    member_count: int
    first_row: int
    """A kernel for listed blocks searches only for these queries, and ignores the columns before this row."""
    row_numbers: int
    gathered: int
    """With probes, column j is corpus row ``row_numbers[j]``, and a block's rows are copied to here."""

    batch: int
    queued: int
    queued_queries: int
    queued_indices: int
    queued_columns: int
    queued_values: int
    """The queue of candidates, which is on the running kernel's stack."""

    budget: int
    """The work that the prefilter or the tree may still waste before it gives up."""
    max_budget: int
    stopped_at: int
    stopped_column: int


class StreamTask:
    """Declares the leading arguments of a streaming kernel: the state, batches, queries and columns.

    If it `is_listed`, it prepares all of those queries, but searches only for the state's `members`.
    """

    def __init__(self, builder: Builder, program: Program, is_listed: bool = False) -> None:
        self.builder, self.program, self.is_listed = builder, program, is_listed
        self.state = state = RecordView(StreamState, builder.pointer())
        self._batches = builder.integer()
        self.top, self.bottom, self.left, self.right = builder.integers(4)
        self.printer, self.d = Printer(program, state.pointer("parameters")), state["d"]
        self.members = Members(self.bottom - self.top)
        if is_listed:
            self.members = Members(state["member_count"], state.pointer("members", I64))
        self.stride, self.row_numbers = state["stride"], state.pointer("row_numbers", I64)
        self.step = self.d * self.stride
        for field in ("queued_queries", "queued_indices", "queued_columns", "queued_values"):
            state[field] = builder.stack(I64, QUEUE_ROOM).address()

    @contextmanager
    def each_batch(self) -> Iterator[list[Pointer]]:
        """Loops over the batches, and yields x and y."""
        with self.builder.loop(0, self._batches) as batch:
            self.state["batch"] = batch
            yield operands(self.state, self.program)

    def thresholds(self) -> Pointer:
        return self._of_batch("thresholds", self.program.real)

    def threshold_indices(self) -> Pointer:
        return self._of_batch("threshold_indices", I64)

    def _of_batch(self, name: str, kind: LaneType) -> Pointer:
        first = self.state["batch"] * self.state["n"]
        return self.state.pointer(name, kind) + first


def operands(state: RecordView, program: Program) -> list[Pointer]:
    kinds = {"x": program.for_queries.stored, "y": program.stored}
    return [
        state.pointer(side, kind) + state["batch"] * state[f"{side}_batch_step"]
        for side, kind in kinds.items()
    ]


def beats_threshold(value: Value, threshold: Value, wins_tie: Value) -> Value:
    """Returns whether a value ranks before the threshold, where NaN ranks last and ties with itself."""
    beats_nan = threshold.is_nan() & (wins_tie | ~value.is_nan())
    return (value < threshold) | (wins_tie & value.equals(threshold)) | beats_nan
