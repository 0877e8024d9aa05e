"""The kernels that prepare stored values, invert a panel of them, and compute a tile.

A feature's hash is its number times an odd constant, so no two features share one. A panel groups its values
in buckets by the top bits of the hash, and each value's entry holds the other bits and its row. A feature
that many rows have is moved to a strip, which is a dense vector with a place for each row.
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
from xpdist._llvm.values import F32, F64, I8, I32, I64, Pointer, Value, integers

MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
# A panel has at most 2**ROW_BITS rows, and at least as many buckets.
ROW_BITS, ROW_MASK = 12, 2**12 - 1
# These bits of a NaN mark an empty place in a strip. A row that holds a NaN is recomputed in any case.
ABSENT = -1
# Buckets are prefetched so many values ahead, and so many terms are queued before they are added.
AHEAD, QUEUE = 6, 512
# Strips and accumulators start on a cache line of LINE values. Entries, values and accumulators are followed
# by SPARE places, which a tile reads or writes and then ignores.
LINE, SPARE = 8, 64


def _hash(feature: Value) -> Value:
    return feature.to(I64) * MULTIPLIER


@cached
def prologue_kernel(machine: Machine, graph: Graph, side: Side) -> Kernel:
    """Computes the row vectors and row scalars of `count` rows, for a graph that has no weights."""
    build, lanes = Builder(machine, "sparse_prologue"), machine.vector_bytes // F64.size
    printer = Printer(Program(machine, replace(graph, packed=False), lanes), build.pointer())
    (ends, values, vectors, scalars), count = build.pointers(I64, F64, F64, F64), build.integer()
    with build.loop(0, count) as number:
        start, length = ends[number], ends[number + 1] - ends[number]
        row = RowEvaluator(printer, {ROW_A: values + start}, length)
        row.prepare([*side.scalars, *side.vectors])
        for position, value in enumerate(row.values(side.scalars)):
            scalars[count * position + number] = value
        if side.vectors != (ROW_A,):
            for place, mask in build.vectors(0, length, lanes):
                known = row.leaves(side.vectors, place, lanes, mask)
                for i, value in enumerate(printer(side.vectors, known)):
                    vectors.store(ends[count] * i + start + place, value.splat(lanes), mask)
    return build.finish()


@cached
def filter_kernel(machine: Machine, index_bytes: int) -> Kernel:
    """Lists the place and the row of each value whose hash is `wanted`, and returns how many there are."""
    build = Builder(machine, "sparse_filter")
    ends, features, wanted, picked = build.pointers(I64, integers(8 * index_bytes), I8, I64)
    (count, shift), found = build.integers(2), build.variable(0)
    with build.loop(0, count) as row, build.loop(ends[row], ends[row + 1]) as own:
        picked[found.value] = own << ROW_BITS | row
        found.value += wanted[_hash(features[own]).logical_shift_right(shift)].to(I64)
    return build.finish(found.value)


@cached
def invert_kernel(machine: Machine, index_bytes: int, vectors: int) -> Kernel:
    """Counting-sorts the picked values into buckets. Returns how many hold at least `crowded` values."""
    build = Builder(machine, "sparse_invert")
    (starts, entries, values), (count, bits, crowded) = build.pointers(I32, I64, F64), build.integers(3)
    (picked, features, source), stored = build.pointers(I64, integers(8 * index_bytes), F64), build.integer()
    with build.loop(0, count) as place:
        starts[_hash(features[picked[place] >> ROW_BITS]).logical_shift_right(64 - bits)] += 1
    running, found = build.variable(0), build.variable(0)
    with build.loop(0, (1 << bits) + 1) as bucket:
        size = starts[bucket].to(I64)
        found.value += (size >= crowded).to(I64)
        running.value += size
        starts[bucket] = running.value.to(I32)
    with build.loop(0, count) as step:
        pick = picked[count - 1 - step]
        hashed = _hash(features[pick >> ROW_BITS])
        bucket = hashed.logical_shift_right(64 - bits)
        starts[bucket] = target = starts[bucket] - 1
        entries[target.to(I64)] = hashed << ROW_BITS | pick & ROW_MASK
        for i in range(vectors):
            values[count * i + target.to(I64)] = source[stored * i + (pick >> ROW_BITS)]
    return build.finish(found.value)


@cached
def strip_kernel(machine: Machine, vectors: int) -> Kernel:
    """Moves one feature of each crowded bucket to a strip, and its other entries to the bucket's end.

    The bucket's header holds that feature's entry for row 0, its strip's place, and where the others start.
    """
    build = Builder(machine, "sparse_strip")
    (starts, entries, values), (count, bits, crowded) = build.pointers(I32, I64, I64), build.integers(3)
    (strips, headers), pitch, used = build.pointers(I64, I64), build.integer(), build.variable(0)
    with build.loop(0, 1 << bits) as bucket:
        start, stop = starts[bucket].to(I64), starts[bucket + 1].to(I64)
        with build.when(stop - start >= crowded, rarely=True):
            tag = entries[start + stop >> 1] & ~ROW_MASK
            strip, rest = strips + used.value, build.variable(stop)
            with build.loop(0, pitch * vectors) as place:
                strip[place] = ABSENT
            with build.loop(0, stop - start) as step:
                place = stop - 1 - step
                entry, own = entries[place], [values[count * i + place] for i in range(vectors)]
                moves = (entry & ~ROW_MASK).equals(tag)
                with build.when(moves):
                    for i, value in enumerate(own):
                        strip[pitch * i + (entry & ROW_MASK)] = value
                with build.when(~moves):
                    rest.value -= 1
                    entries[rest.value] = entry
                    for i, value in enumerate(own):
                        values[count * i + rest.value] = value
            for slot, field in enumerate((tag, used.value, rest.value)):
                headers[start // crowded * 3 + slot] = field
            used.value += pitch * vectors
    return build.finish()


@cached
def tile_kernel(machine: Machine, expansion: Expansion, dtype: Precision, index_bytes: int) -> Kernel:
    """Computes `n` queries against a panel of `m` rows. It rounds exactly as `SparseProducer.values` does."""
    build, lanes = Builder(machine, "sparse_tile"), machine.vector_bytes // F64.size
    printer = Printer(Program(machine, expansion.graph, 1), build.pointer())
    (starts, entries, b_vectors), (b_stored, bits, crowded) = build.pointers(I32, I64, F64), build.integers(3)
    (strips, headers, b_scalars), m = build.pointers(F64, I64, F64), build.integer()
    ends, features, a_vectors, a_scalars, sums = build.pointers(I64, integers(8 * index_bytes), F64, F64, F64)
    out, n = build.pointer(F32 if dtype == "float32" else F64), build.integer()
    a, b, a_stored, pitch = expansion.a, expansion.b, ends[n], m.rounded_up(LINE)
    accumulators = [sums + (pitch + SPARE) * place for place in range(len(expansion.cross_terms))]
    # Terms are queued with their rows, as a loop over each short bucket would mostly be mispredicted.
    queued, rows = build.variable(0), build.stack(I64, QUEUE + lanes)
    queues = [build.stack(F64, QUEUE + lanes) for _ in accumulators]

    def drain() -> None:
        unrolled = queued.value & -4
        for start, stop, count in ((0, unrolled, 4), (unrolled, queued.value, 1)):
            with build.loop(start, stop, count) as first:
                for step in range(count):
                    for running, queue in zip(accumulators, queues, strict=True):
                        running[rows[first + step]] += queue[first + step]
        queued.value = build.index(0)

    def bucket_of(own: Value) -> Pointer:
        return starts + _hash(features[own.at_most(a_stored - 1)]).logical_shift_right(64 - bits)

    def add_feature(own: Value) -> None:
        """Adds the terms that one stored value of a query has with the rows of the panel."""
        bucket_of(own + 2 * AHEAD).prefetch()
        later = bucket_of(own + AHEAD)[0].to(I64)
        for array in (entries, b_vectors):
            (array + later).prefetch()
        known = {row_vector("a", i): a_vectors[a_stored * i + own] for i in range(len(a.vectors))}
        bucket, tag = bucket_of(own), _hash(features[own]) << ROW_BITS
        start, stop = build.variable(bucket[0].to(I64)), bucket[1].to(I64)

        def terms(source: Pointer, stride: Value) -> list[Value]:
            known.update({row_vector("b", i): source.load(stride * i, lanes) for i in range(len(b.vectors))})
            return printer(expansion.cross_terms, known)

        with build.when(stop - start.value >= crowded):
            header = headers + start.value // crowded * 3
            strip, start.value = strips + header[1], header[2]
            with build.when(header[0].equals(tag)):
                # Queued terms go first, so that each pair's terms are added in the order of its features.
                drain()
                with build.loop(0, m, lanes) as row:
                    present = strip.load(row, lanes).bits().differs(ABSENT)
                    for running, term in zip(accumulators, terms(strip + row, pitch), strict=True):
                        before = running.load(row, lanes)
                        running.store(row, present.select(before + term, before))
        with build.loop(start.value, stop.at_least(start.value + 1), lanes) as other:
            # The terms of other features in the bucket are sent to the spare accumulators.
            row = entries.load(other, lanes) ^ tag
            rows.store(queued.value, (row & ~ROW_MASK).equals(0).select(row, (row & SPARE - 1) + m))
            for queue, term in zip(queues, terms(b_vectors + other, b_stored), strict=True):
                queue.store(queued.value, term.splat(lanes))
            queued.value += (stop - other).at_most(lanes)
            with build.when(queued.value >= QUEUE, rarely=True):
                drain()

    with build.loop(0, n) as query:
        with build.loop(ends[query], ends[query + 1]) as own:
            add_feature(own)
        drain()
        known = {row_scalar("a", i): a_scalars[n * i + query].splat(lanes) for i in range(len(a.scalars))}
        for row, mask in build.vectors(0, m, lanes):
            for i in range(len(b.scalars)):
                known[row_scalar("b", i)] = b_scalars.load(m * i + row, lanes, mask)
            for place, running in enumerate(accumulators):
                known[accumulator(place)] = running.load(row, lanes, mask)
                running.store(row, build.constant(0, F64, lanes), mask)
            out.store(m * query + row, printer([expansion.value], known)[0].to(out.kind), mask)
    return build.finish()
