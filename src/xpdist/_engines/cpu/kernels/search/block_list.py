"""Runs a search kernel on each block of a list, and makes that list from the cells that queries probe.

A block is `BLOCK_FIELDS` integers: a range of places in a list of query numbers, and a range of corpus rows.
"""

from __future__ import annotations

from xpdist._engines.cpu.kernels.search.state import StreamState
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import I8, I64, Pointer, Value

BLOCK_FIELDS = 4
# While a row is copied, the one that comes this many later is prefetched.
ROWS_AHEAD = 4


def _block(table: Pointer, number: Value) -> list[Value]:
    return [table[number * BLOCK_FIELDS + field] for field in range(BLOCK_FIELDS)]


@cached
def materialise_blocks_kernel(machine: Machine, materialise: Kernel) -> Kernel:
    """Takes a `MaterialiseCall`, the batches, `count` blocks of consecutive queries, and the scratch."""
    builder = Builder(machine, "materialise_blocks")
    call, batches, table, count = (
        builder.pointer(),
        builder.integer(),
        builder.pointer(I64),
        builder.integer(),
    )
    scratch = builder.integers(len(materialise.argument_types) - 8)
    with builder.loop(0, count) as number:
        builder.call(materialise, call, 0, batches, *_block(table, number), 0, *scratch)
    return builder.finish()


@cached
def stream_blocks_kernel(machine: Machine, stream: Kernel, may_give_up: bool) -> Kernel:
    """Runs a streaming kernel on `count` blocks, whose queries are all among the state's n.

    If panels of `panel` rows were packed beforehand, a block is widened to as few tiles of `width` rows as
    cover its panels. It returns the number of the block in which a prefilter gave up, or else `count`.
    """
    builder = Builder(machine, "stream_blocks")
    state = RecordView(StreamState, builder.pointer())
    (table, members), (count, panel, width) = builder.pointers(I64, I64), builder.integers(3)
    rest = builder.integers(len(stream.argument_types) - 6)
    with builder.loop(0, count) as number:
        first, last, left, right = _block(table, number)
        state["members"], state["member_count"] = (members + first).address(), last - first
        state["first_row"] = left
        with builder.when((first < last) & (left < right)):
            end = (right + panel - 1) & -panel
            start = (end + ((left - end) & -width)).at_least(0)
            reached = builder.call(stream, state.base, 1, 0, state["n"], start, right, *rest)
            if may_give_up:
                with builder.when(reached < right, rarely=True):
                    state["stopped_column"] = reached
                    builder.early_return(number)
    return builder.finish(count)


@cached
def gather_kernel(machine: Machine) -> Kernel:
    """Copies the `count` rows with some numbers, of `size` bytes each, to consecutive places."""
    builder, lanes = Builder(machine, "gather"), machine.vector_bytes
    count, rows, size = builder.integer(), builder.pointer(), builder.integer()
    numbers, target = builder.pointers(I64, I8)
    with builder.loop(0, count) as place:
        row, copy = rows + numbers[place] * size, target + place * size
        later = rows + numbers[(place + ROWS_AHEAD).at_most(count - 1)] * size
        with builder.loop(0, size, CACHE_LINE) as at:
            (later + at).prefetch()
        with builder.when(size < lanes), builder.loop(0, size) as at:
            copy[at] = row[at]
        with builder.when(size >= lanes), builder.loop(0, size, lanes) as at:
            at = at.at_most(size - lanes)
            copy.store(at, row.load(at, lanes))
    return builder.finish()


@cached
def gathering_pack_kernel(machine: Machine, pack: Kernel) -> Kernel:
    """Runs a kernel that packs rows on those that `gather_kernel` copies to the last of its scratch."""
    builder = Builder(machine, "gathering_pack")
    settings, (d, count, rows, size, numbers, panels, staging, copy) = builder.pointer(), builder.integers(8)
    builder.call(gather_kernel(machine), count, rows, size, numbers, copy)
    builder.call(pack, settings, d, count, copy, d, panels, staging)
    return builder.finish()


@cached
def probed_blocks_kernel(machine: Machine) -> Kernel:
    """Sorts n queries' p probes by cell into `members`, unless that is null, and lists the blocks.

    Each query's first probe comes in an earlier round of blocks than its others, which therefore meet a tight
    threshold. `places` holds a zero for each cell of both rounds. It returns the number of blocks.
    """
    builder = Builder(machine, "probed_blocks")
    probes, edges, places, table, members = builder.pointers(I64, I64, I64, I64, I64)
    n, p, cells = builder.integers(3)

    def count_probes(writes: bool) -> None:
        with builder.loop(0, n) as query, builder.loop(0, p) as rank:
            cell = probes[query * p + rank]
            with builder.when((cell >= 0) & (cell < cells)):
                place = places + (cell + (rank > 0).select(cells, 0))
                if writes:
                    members[place[0]] = query
                place[0] += 1

    count_probes(False)
    count, total = builder.variable(0), builder.variable(0)
    with builder.loop(0, 2 * cells) as place, builder.when(places[place] > 0):
        cell, first = (place < cells).select(place, place - cells), total.value
        total.value += places[place]
        places[place] = first
        for field, value in enumerate((first, total.value, edges[cell], edges[cell + 1])):
            table[count.value * BLOCK_FIELDS + field] = value
        count.value += 1
    with builder.when(members.exists()):
        count_probes(True)
    return builder.finish(count.value)
