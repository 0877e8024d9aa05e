"""The kernels that prepare stored values, invert a panel of them, and make a tile.

A feature times an odd number is its hash, which no other feature shares. A panel groups its values in
buckets by the top bits of that, and each value's entry holds the other bits with its row.
"""

from __future__ import annotations

from dataclasses import replace

from xpdist._base.arrays import Precision
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator
from xpdist._engines.sparse.expansion import Expansion
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A
from xpdist._ir.tiling import Side, accumulator, row_scalar, row_vector
from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import F32, F64, I8, I32, I64, LaneType, Pointer, Value

MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
ROW_BITS = 12
"""A panel has at most this many bits of rows, and at least as many of buckets."""
ROW_MASK = 2**ROW_BITS - 1
ABSENT = -1
"""The bits of a NaN, which in a strip stand for no value. A row that holds a NaN is redone in any case."""
AHEAD, QUEUE = 6, 512
LINE = 8
"""Strips and totals start on a cache line, of so many values."""
SPARE = 64
"""Entries, planes and totals are followed by so many places, which a tile reads or writes and ignores."""


def _hashed(feature: Value) -> Value:
    return feature.to(I64) * MULTIPLIER


@cached
def preparing_kernel(machine: Machine, graph: Graph, side: Side) -> Kernel:
    """The planes and stats of `count` rows, for a graph that has no weights."""
    build, lanes = Builder(machine, "sparse_side"), machine.vector_bytes // F64.size
    printer = Printer(Program(machine, replace(graph, packed=False), lanes), build.pointer())
    ends, (values, planes, stats) = build.pointer(I64), (build.pointer(F64) for _ in range(3))
    count = build.integer()
    with build.loop(0, count) as number:
        start, length = ends[number], ends[number + 1] - ends[number]
        row = RowEvaluator(printer, {ROW_A: values + start}, length)
        row.prepare([*side.scalars, *side.vectors])
        for position, value in enumerate(row.values(side.scalars)):
            stats[count * position + number] = value
        if side.vectors != (ROW_A,):
            for place, mask in build.vectors(0, length, lanes):
                known = row.leaves(side.vectors, place, lanes, mask)
                for position, value in enumerate(printer(side.vectors, known)):
                    planes.store(ends[count] * position + start + place, value.splat(lanes), mask)
    return build.finish()


@cached
def picking_kernel(machine: Machine, index: LaneType) -> Kernel:
    """Lists the place and the row of each value whose hash is `wanted`, and returns how many there are."""
    build = Builder(machine, "sparse_picking")
    ends, features, wanted, picked = (build.pointer(kind) for kind in (I64, index, I8, I64))
    (count, shift), found = build.integers(2), build.variable(0)
    with build.loop(0, count) as row, build.loop(ends[row], ends[row + 1]) as own:
        picked[found.value] = own << ROW_BITS | row
        found.value += wanted[_hashed(features[own]).logical_shift_right(shift)].to(I64)
    return build.finish(found.value)


@cached
def inverting_kernel(machine: Machine, index: LaneType, planes: int) -> Kernel:
    """Sorts what was picked into buckets, whose `starts` must be 0. Returns how many are `crowded`."""
    build = Builder(machine, "sparse_inverting")
    picked, features, starts, entries = (build.pointer(kind) for kind in (I64, index, I32, I64))
    source, target, (count, stored, bits, crowded) = build.pointer(F64), build.pointer(F64), build.integers(4)
    with build.loop(0, count) as place:
        starts[_hashed(features[picked[place] >> ROW_BITS]).logical_shift_right(64 - bits)] += 1
    running, found = build.variable(0), build.variable(0)
    with build.loop(0, (1 << bits) + 1) as bucket:
        size = starts[bucket].to(I64)
        found.value += (size >= crowded).to(I64)
        running.value += size
        starts[bucket] = running.value.to(I32)
    with build.loop(0, count) as step:
        pick = picked[count - 1 - step]
        hashed = _hashed(features[pick >> ROW_BITS])
        bucket = hashed.logical_shift_right(64 - bits)
        starts[bucket] = left = starts[bucket] - 1
        entries[left.to(I64)] = hashed << ROW_BITS | pick & ROW_MASK
        for i in range(planes):
            target[count * i + left.to(I64)] = source[stored * i + (pick >> ROW_BITS)]
    return build.finish(found.value)


@cached
def spreading_kernel(machine: Machine, planes: int) -> Kernel:
    """Moves one feature of each crowded bucket to a strip, which has a place for each row, `m` in all.

    The bucket's note is that feature's entry for row 0, the place of its strip, and where the rest start.
    """
    build = Builder(machine, "sparse_spreading")
    starts, (entries, values, strips, notes) = build.pointer(I32), (build.pointer(I64) for _ in range(4))
    (count, m, bits, crowded), used = build.integers(4), build.variable(0)
    with build.loop(0, 1 << bits) as bucket:
        start, stop = starts[bucket].to(I64), starts[bucket + 1].to(I64)
        with build.when(stop - start >= crowded, rarely=True):
            tag, strip, rest = (
                entries[start + stop >> 1] & ~ROW_MASK,
                strips + used.value,
                build.variable(stop),
            )
            with build.loop(0, m * planes) as place:
                strip[place] = ABSENT
            with build.loop(0, stop - start) as step:
                entry, own = (
                    entries[stop - 1 - step],
                    [values[count * i + stop - 1 - step] for i in range(planes)],
                )
                moves = (entry & ~ROW_MASK).equals(tag)
                with build.when(moves):
                    for i, value in enumerate(own):
                        strip[m * i + (entry & ROW_MASK)] = value
                with build.when(~moves):
                    rest.value -= 1
                    entries[rest.value] = entry
                    for i, value in enumerate(own):
                        values[count * i + rest.value] = value
            for slot, field in enumerate((tag, used.value, rest.value)):
                notes[start // crowded * 3 + slot] = field
            used.value += m * planes
    return build.finish()


@cached
def tile_kernel(machine: Machine, expansion: Expansion, dtype: Precision, index: LaneType) -> Kernel:
    """It rounds exactly as `pairs.summed` and `pairs.finished` do."""
    build, lanes = Builder(machine, "sparse_tile"), machine.vector_bytes // F64.size
    printer = Printer(Program(machine, expansion.graph, 1), build.pointer())
    ends, features, starts, entries, notes = (build.pointer(kind) for kind in (I64, index, I32, I64, I64))
    b_planes, strips, b_stats, a_planes, a_stats, sums = (build.pointer(F64) for _ in range(6))
    out = build.pointer(F32 if dtype == "float32" else F64)
    n, m, b_stored, bits, crowded = build.integers(5)
    a, b, a_stored, pitch = expansion.a, expansion.b, ends[n], m.rounded_up(LINE)
    totals = [sums + (pitch + SPARE) * place for place in range(len(expansion.crosses))]
    # Terms wait here with their rows, as a loop over each short bucket would mostly be mispredicted.
    queued, rows = build.variable(0), build.stack(I64, QUEUE + lanes)
    terms = [build.stack(F64, QUEUE + lanes) for _ in totals]

    def drain() -> None:
        def add_term(place: Value) -> None:
            for running, waiting in zip(totals, terms, strict=True):
                running[rows[place]] += waiting[place]

        whole = queued.value & -4
        with build.loop(0, whole, 4) as first:
            for step in range(4):
                add_term(first + step)
        with build.loop(whole, queued.value) as place:
            add_term(place)
        queued.value = build.index(0)

    def bucket_of(own: Value) -> Pointer:
        return starts + _hashed(features[own.at_most(a_stored - 1)]).logical_shift_right(64 - bits)

    def crosses(mine: list[Value], theirs: list[Value]) -> list[Value]:
        sides = (("a", mine), ("b", theirs))
        return printer(
            expansion.crosses, {row_vector(side, i): v for side, own in sides for i, v in enumerate(own)}
        )

    def add(own: Value) -> None:
        bucket_of(own + 2 * AHEAD).prefetch()
        later = bucket_of(own + AHEAD)[0].to(I64)
        for array in (entries, b_planes):
            (array + later).prefetch()
        mine, bucket = [a_planes[a_stored * i + own] for i in range(len(a.vectors))], bucket_of(own)
        tag, start, stop = (
            _hashed(features[own]) << ROW_BITS,
            build.variable(bucket[0].to(I64)),
            bucket[1].to(I64),
        )
        with build.when(stop - start.value >= crowded):
            note = notes + start.value // crowded * 3
            strip, start.value = strips + note[1], note[2]

            def add_strip(row: Value) -> None:
                theirs = [strip.load(pitch * i + row, lanes) for i in range(len(b.vectors))]
                present = theirs[0].bits().differs(ABSENT)
                for running, cross in zip(totals, crosses(mine, theirs), strict=True):
                    before = running.load(row, lanes)
                    running.store(row, present.select(before + cross, before))

            with build.when(note[0].equals(tag)):
                drain()
                with build.loop(0, m, lanes) as row:
                    add_strip(row)
        with build.loop(start.value, stop.at_least(start.value + 1), lanes) as other:
            row = entries.load(other, lanes) ^ tag
            rows.store(queued.value, (row & ~ROW_MASK).equals(0).select(row, (row & SPARE - 1) + m))
            theirs = [b_planes.load(b_stored * i + other, lanes) for i in range(len(b.vectors))]
            for waiting, cross in zip(terms, crosses(mine, theirs), strict=True):
                waiting.store(queued.value, cross.splat(lanes))
            queued.value += (stop - other).at_most(lanes)
            with build.when(queued.value >= QUEUE, rarely=True):
                drain()

    with build.loop(0, n) as query:
        with build.loop(ends[query], ends[query + 1]) as own:
            add(own)
        drain()
        mine = {row_scalar("a", i): a_stats[n * i + query].splat(lanes) for i in range(len(a.scalars))}
        for row, mask in build.vectors(0, m, lanes):
            known = mine | {
                row_scalar("b", i): b_stats.load(m * i + row, lanes, mask) for i in range(len(b.scalars))
            }
            for place, running in enumerate(totals):
                known[accumulator(place)] = running.load(row, lanes, mask)
                running.store(row, build.constant(0, F64, lanes), mask)
            out.store(m * query + row, printer([expansion.value], known)[0].to(out.kind), mask)
    return build.finish()
