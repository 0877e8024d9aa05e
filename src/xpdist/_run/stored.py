"""The calls that return every value: matrices, condensed matrices and paired rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from xpdist._base.arrays import ITEM_BYTES, Array, Namespace, contiguous, device_of
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._engines.pairs import Extent, PairKind, Pairs, Shape
from xpdist._engines.reductions.base import Block
from xpdist._engines.reductions.store import STORE, Store
from xpdist._inputs.rows import Rows
from xpdist._run.arguments import leading_shape
from xpdist._run.batches import cut_batches, from_batches, own_batches
from xpdist._run.bound import BoundMeasure
from xpdist._run.call import Advance, Call
from xpdist._run.driver import Driver
from xpdist._run.output import flat_output
from xpdist._run.segments import Segment
from xpdist._run.staging import Staged, sent

# The two numbers of a listed pair take this many bytes, with the arrays from which they are made.
BYTES_A_LISTED_PAIR = 32


def matrix_driver(call: Call, kind: PairKind, operands: Sequence[Rows]) -> Driver:
    return Driver(call, kind, operands[:1], [Segment(operands[-1], keep=False)], leading_shape(operands))


def matrix(call: Call, kind: PairKind, operands: Sequence[Rows], out: Array | None = None) -> Array:
    driver = matrix_driver(call, kind, operands)
    (batches, n, m), lead = driver.extent, driver.lead
    each = (n, m) if kind == "all" else (n * (n - 1) // 2,)
    if out is None and (size := driver.count * ITEM_BYTES[call.dtype]) > ALWAYS_FITS:
        way_out = "Use knn() or within(), or a memory map as out=."
        check_fits(call.xp, call.device, size, f"A result of shape {lead + each}", way_out)
    flat = None if out is None else flat_output(call, out, lead + each, (batches, *each), operands)

    def work(advance: Advance) -> Array:
        if out is not None and driver.bind(advance).job.tracked:
            raise ValueError("out cannot be used when a tensor requires a gradient; leave it out")
        return driver.reduce(STORE if flat is None else Store(flat), advance)

    values = call.run(driver.count, work)
    if out is None:
        return from_batches(call.xp, values, lead)
    if flat is None:
        out[...] = from_batches(call.xp, values, lead)
    return out


def paired(call: Call, x: Rows, y: Rows, shape: Shape) -> Array:
    """The values of rows whose axes but the last broadcast to `shape`."""
    driver, xp = Driver(call, "all", [x], [Segment(y, keep=False)], ()), call.xp
    driver.count = count = math.prod(shape)
    driver.extent = Extent(1, count, 1)

    def listed(bound: BoundMeasure, left: Rows, right: Rows, block: Shape) -> Pairs:
        a, b = bound.encode(left), bound.encode(right)
        numbers = None if a.shape == b.shape else (_row_numbers(xp, a, block), _row_numbers(xp, b, block))
        if a.ndim > 2 or b.ndim > 2:
            a, b = (xp.reshape(rows, (math.prod(rows.shape[:-1]), rows.shape[-1])) for rows in (a, b))
        return Pairs("listed", a, b, numbers=numbers)

    def work(advance: Advance) -> Array:
        bound, whole = driver.bind(advance), shape or (1,)

        def scratch(block: Shape) -> int:
            encoding = max(own_batches(rows.shape[:-1], block) * bound.row_bytes(rows) for rows in (x, y))
            return max(encoding, (x.shape != y.shape) * math.prod(block) * BYTES_A_LISTED_PAIR)

        if not bound.remote and ((bound.ready and x.shape == y.shape) or scratch(whole) <= bound.block_bytes):
            return bound.reduce(listed(bound, x, y, whole), STORE)

        def blocks() -> Iterator[Staged]:
            for some in cut_batches(whole, scratch, bound.block_bytes):
                left, right = (rows.in_batches(some.index[:-1]) for rows in (x, y))
                left, right = (
                    rows if rows.count == 1 else rows.window(some.index[-1]) for rows in (left, right)
                )
                yield Staged(
                    Block(slice(0, 1), some.flat, slice(0, 1)), bound, listed(bound, left, right, some.shape)
                )

        staged = sent(bound.job, blocks()) if bound.remote else blocks()
        parts = ((block, bound.reduce(pairs, STORE)[None, :, None]) for block, _, pairs in staged)
        return STORE.merge(driver.whole._replace(symmetric=False), parts)

    values = call.run(count, work)
    return values if values.shape == shape else xp.reshape(values, shape)


def _row_numbers(xp: Namespace, rows: Array, block: Shape) -> Array:
    own = xp.arange(math.prod(rows.shape[:-1]), dtype=xp.int64, device=device_of(rows))
    return contiguous(xp.reshape(xp.broadcast_to(xp.reshape(own, rows.shape[:-1]), block), (-1,)))
