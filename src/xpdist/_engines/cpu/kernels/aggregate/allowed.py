"""Works out which pairs of a strip the filter allows."""

from __future__ import annotations

from enum import IntEnum

from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall, Strip
from xpdist._engines.cpu.kernels.search.filters import QueryFilter
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import BOOL, I64, LaneType, Pointer, Value, Variable, integers

# A query's filter is read for so many corpus rows at a time, which are the bits of a word.
WORD_ROWS = 64


class Allowed(IntEnum):
    NONE = 0
    SOME = 1
    ALL = 2


@cached
def allowed_kernel(machine: Machine, real: LaneType, width: int) -> Kernel:
    """Returns how many of the `Strip`'s pairs are `Allowed`, counting every lane that holds a query.

    If only some are, `out` is like the strip, with all bits set for those pairs and none for the others.
    """
    builder, kind = Builder(machine, "allowed"), integers(real.bits)
    call, strip, out = (
        RecordView(AggregateCall, builder.pointer()),
        Strip.declare(builder),
        builder.pointer(kind),
    )
    queries, left, right = (
        (call["n"] - strip.query).at_most(width),
        strip.row + strip.first,
        strip.row + strip.last,
    )
    # Spans never fall, so the last query has the latest start and the first has the earliest stop.
    start, stop = span_of(call, strip.query + queries - 1)[0], span_of(call, strip.query)[1]
    own = strip.query + call["diagonal"]
    is_plain = (
        call["mask"].equals(0) & call["row_labels"].equals(0) & ((own >= right) | (own + queries <= left))
    )
    with builder.when(is_plain & (start <= left) & (stop >= right)):
        builder.early_return(builder.constant(Allowed.ALL))
    words, some, barred = builder.stack(I64, width), builder.variable(0), builder.variable(0)
    words[0] = builder.constant(0, I64, width)
    with builder.loop(left, right, WORD_ROWS) as row:
        count = (right - row).at_most(WORD_ROWS)
        with builder.loop(0, queries) as lane:
            word = _word(call, strip.batch, strip.query + lane, row, count)
            words[lane] = word
            some.value, barred.value = some.value | word, barred.value | (word ^ builder.first_bits(count))
        _spread(words.load(0, width), count, out + (row - strip.row) * width)
    found = barred.value.equals(0).select(Allowed.ALL, Allowed.SOME)
    return builder.finish(some.value.equals(0).select(Allowed.NONE, found))


def span_of(call: RecordView, query: Value) -> list[Value]:
    return [call.pointer(name, I64)[query * call["span_step"]] for name in ("starts", "stops")]


def _word(call: RecordView, batch: Value, query: Value, row: Value, count: Value) -> Value:
    """Returns a bit for each of `count` corpus rows from `row`, which is set if the query may meet it."""
    builder, query_filter, (start, stop) = row.builder, QueryFilter(call, batch, query), span_of(call, query)
    own = query_filter.own_row - row
    word = builder.variable(
        builder.first_bits((stop - row).at_most(count)) & ~builder.first_bits(start - row)
    )
    word.value &= ~(builder.first_bits(own + 1) ^ builder.first_bits(own))
    with builder.when((call["mask"] | call["row_labels"]).differs(0) & word.value.differs(0)):
        is_whole = (row + WORD_ROWS <= call["m"]) & query_filter.is_contiguous()
        with builder.when(is_whole):
            word.value &= query_filter.passes(row, builder.constant(1, BOOL, WORD_ROWS)).bitmask()
        with builder.when(~is_whole), builder.each_bit(word.value) as place:
            word.value ^= (~query_filter.passes(row + place)).to(I64) << place
    return word.value


def _spread(words: Value, count: Value, out: Pointer) -> None:
    """Writes a row of `out` for each of the words' lowest `count` bits."""
    builder, bits = count.builder, out.kind.bits
    with builder.loop(0, count, bits) as first:
        # Each bit is moved to the top of a lane in turn, from where it is copied to all the others.
        last = count.at_most(first + bits) - 1
        left = Variable((words >> first).to(out.kind) << (bits - 1 - (last - first)).to(out.kind))
        with builder.loop(0, last - first + 1) as turn:
            out[(last - turn) * words.lanes] = left.value >> (bits - 1)
            left.value += left.value
