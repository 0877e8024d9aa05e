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
    is_inside = (start <= left) & (stop >= right) & ((own >= right) | (own + queries <= left))
    with builder.when(is_inside & ~_has_arrays(call)):
        builder.early_return(builder.constant(Allowed.ALL))
    words, some, barred = builder.stack(I64, width), builder.variable(0), builder.variable(0)
    words[0] = builder.constant(0, I64, width)
    with builder.loop(left, right, WORD_ROWS) as row:
        count = (right - row).at_most(WORD_ROWS)
        full = builder.first_bits(count)
        with builder.loop(0, queries) as lane:
            query_filter, word = QueryFilter(call, strip.batch, strip.query + lane), Variable(full)
            with builder.when(~is_inside):
                word.value &= _in_range(span_of(call, strip.query + lane), query_filter.own_row, row)
            with builder.when(_has_arrays(call) & word.value.differs(0)):
                # The hardware cannot follow as many rows of a mask as a band has.
                with builder.when(call["mask_row_step"].equals(1)):
                    (query_filter.mask_row() + (row + call["block_rows"] + WORD_ROWS)).prefetch()
                _apply_arrays(query_filter, word, row, row + WORD_ROWS <= call["m"])
            words[lane] = word.value
            some.value, barred.value = some.value | word.value, barred.value | (word.value ^ full)
        _spread(words.load(0, width), count, out + (row - strip.row) * width)
    found = barred.value.equals(0).select(Allowed.ALL, Allowed.SOME)
    return builder.finish(some.value.equals(0).select(Allowed.NONE, found))


def span_of(call: RecordView, query: Value) -> list[Value]:
    return [call.pointer(name, I64)[query * call["span_step"]] for name in ("starts", "stops")]


def _has_arrays(call: RecordView) -> Value:
    return (call["mask"] | call["row_labels"]).differs(0)


def _in_range(span: list[Value], own_row: Value, row: Value) -> Value:
    """Returns a bit for each corpus row from `row`, which is set if it is in the span and not the query."""
    start, stop, own, after = (row.builder.first_bits(edge - row) for edge in (*span, own_row, own_row + 1))
    return stop & ~start & ~(own ^ after)


def _apply_arrays(query_filter: QueryFilter, word: Variable, row: Value, is_whole: Value) -> None:
    """Clears the bits of the rows that the mask or labels bar. The word `is_whole` if all its rows exist."""
    builder, at_once = row.builder, is_whole & query_filter.is_contiguous()
    with builder.when(at_once):
        word.value &= query_filter.passes(row, builder.constant(1, BOOL, WORD_ROWS)).bitmask()
    with builder.when(~at_once), builder.each_bit(word.value) as place:
        word.value ^= (~query_filter.passes(row + place)).to(I64) << place


def _spread(words: Value, count: Value, out: Pointer) -> None:
    """Writes a row of `out` for each of the words' lowest `count` bits."""
    builder, bits = count.builder, out.kind.bits
    with builder.loop(0, count, bits) as first:
        # Each bit is moved to the top of a lane in turn, from where it is copied to all the others.
        last = count.at_most(first + bits) - 1
        left = Variable(
            words.logical_shift_right(first).to(out.kind) << (bits - 1 - (last - first)).to(out.kind)
        )
        with builder.loop(0, last - first + 1) as turn:
            out[(last - turn) * words.lanes] = left.value >> (bits - 1)
            left.value += left.value
