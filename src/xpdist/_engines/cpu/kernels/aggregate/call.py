"""The arguments that the kernels of an aggregate share."""

from __future__ import annotations

from typing import NamedTuple

from xpdist._engines.cpu.kernels.printer import SUM_CHUNK
from xpdist._engines.cpu.kernels.search.filters import FilterFields
from xpdist._llvm.builder import Builder
from xpdist._llvm.records import record
from xpdist._llvm.values import LaneType, Pointer, Value, integers

# At most so many values are folded at a time, and so a strip may be overrun by as many.
MOST_FOLDED = 64


@record
class AggregateCall(FilterFields):
    """The first argument of each kernel. The formula's parameters follow it. Steps count elements."""

    x: int
    y: int
    scalars: int
    bias: int
    values: int
    by: int
    """These are the addresses of an `Aggregate`'s arrays."""
    sums: int
    weights: int
    peaks: int
    """These are the addresses of a `Partial`'s arrays, each of which has a further leading axis of slots."""
    starts: int
    stops: int
    span_step: int
    """Query i meets the corpus rows from ``starts[i * span_step]`` to ``stops[i * span_step]``."""
    x_batch_step: int
    y_batch_step: int
    bias_batch_step: int
    values_batch_step: int
    y_size: int
    batches: int
    n: int
    m: int
    d: int
    labels: int
    columns: int
    """How many `values` has."""
    band_queries: int
    block_rows: int
    """At most `SUM_CHUNK`."""


class Strip(NamedTuple):
    """Where a strip lies among the pairs. Only some of its lanes and rows are in use."""

    batch: Value
    query: Value
    """The query in lane 0."""
    first_lane: Value
    last_lane: Value
    row: Value
    """The corpus row at which its block starts."""
    first: Value
    last: Value
    """The rows in use, counted from the block's start."""

    @staticmethod
    def declare(builder: Builder) -> Strip:
        return Strip(*builder.integers(len(Strip._fields)))


class StripScratch:
    """A strip's `values`, their `scores`, which of them are `allowed`, and the `guards` of its fallback."""

    def __init__(self, start: Pointer, width: int) -> None:
        self.values, self.scores, allowed, self.guards = (start + self._pitch(width) * i for i in range(4))
        self.allowed = allowed.cast(integers(start.kind.bits))

    @staticmethod
    def _pitch(width: int) -> int:
        return SUM_CHUNK * width + MOST_FOLDED

    @classmethod
    def size(cls, width: int, real: LaneType) -> int:
        return (3 * cls._pitch(width) + SUM_CHUNK + width) * real.size
